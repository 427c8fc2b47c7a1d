"""The state of the loss"""

from collections.abc import Sequence
from typing import Any

from torch import nn

from parts.base.devices import to_cpu
from parts.base.warning import warn_once
from parts.training.optimizers import trainable
from runtime.core.names import State
from runtime.core.world import gather_on_main, of_this_rank


class LossState:
    """What a loss that is a module keeps, such as running class counts, by rank."""

    def __init__(self, loss: Any, keys: Sequence[str] = ()) -> None:
        self.module = loss if isinstance(loss, nn.Module) else nn.Module()
        self.parameters = self.module.parameters
        self.keys = ["loss", *keys]

    def is_outdated_by(self, key: str) -> bool:
        """A loss that the spec has changed keeps its new values."""
        return key in self.keys

    def state_dict(self) -> list[State]:
        return gather_on_main(to_cpu(self.module.state_dict()))

    def load_state_dict(self, ranks: list[State]) -> None:
        if own := of_this_rank(ranks):
            self.module.load_state_dict(own)


def warn_of_loss_parameters(loss: Any) -> None:
    if isinstance(loss, nn.Module) and trainable(loss):
        warn_once("The parameters of `loss` do not train: see `include_loss`.")
