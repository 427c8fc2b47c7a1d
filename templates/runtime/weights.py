"""The state of the model and of the loss in a checkpoint."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from runtime.aliases import State
from runtime.devices import to_cpu
from runtime.errors import Refusal, RunError
from runtime.world import gather_on_main, world


def saved_buffers(model: nn.Module) -> dict[str, Tensor]:
    state = model.state_dict()
    return {name: buffer for name, buffer in model.named_buffers() if name in state}


@dataclass
class Weights:
    """The model's state. Each rank also has buffers, such as BatchNorm's, of its own."""

    model: nn.Module

    def save(self) -> State:
        named = self.model.named_parameters()
        bad = [name for name, p in named if p.requires_grad and not p.isfinite().all()]
        if bad := max(world.gather(bad)):
            raise RunError(f"Not saving: an update has made {bad[0]} non-finite.")
        ranks = gather_on_main(to_cpu(saved_buffers(self.model)))
        differing = [
            {k: v for k, v in own.items() if not torch.equal(v, ranks[0][k])}
            for own in ranks
        ]
        return {"state_dict": self.model.state_dict(), "rank_buffers": differing}

    def restore(self, checkpoint: State) -> None:
        state, ranks = checkpoint["state_dict"], checkpoint.get("rank_buffers") or [{}]
        state.update(ranks[world.rank % len(ranks)])
        try:
            self.model.load_state_dict(state)
        except RuntimeError as error:
            raise Refusal(f"The checkpoint does not fit this model. {error}") from None


@dataclass
class LossState:
    """What a loss that is a module keeps, such as running class counts, by rank."""

    loss: Any
    call: str  # A loss that the spec has changed keeps its new values.

    def save(self) -> State:
        own = self.loss.state_dict() if isinstance(self.loss, nn.Module) else {}
        return {"loss": gather_on_main(to_cpu(own))}

    def restore(self, checkpoint: State) -> None:
        ranks = checkpoint.get("loss", [{}])
        own = ranks[world.rank % len(ranks)]
        if own and checkpoint["run"]["settings"]["loss"] == self.call:
            self.loss.load_state_dict(own)
