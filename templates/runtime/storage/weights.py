"""The buffers of the model, and the state of the loss, which differ between ranks."""

from typing import Any

from torch import nn

from parts.base.devices import to_cpu
from runtime.core.buffers import buffers_of
from runtime.core.names import State
from runtime.core.world import gather_on_main, world


def differing_buffers(model: nn.Module) -> list[State]:
    """For each rank, the buffers in which it differs from rank 0."""
    ranks = gather_on_main(buffers_of(model))
    return [
        {k: v for k, v in own.items() if not v.to_dense().equal(ranks[0][k].to_dense())}
        for own in ranks
    ]


def loss_state(loss: Any) -> list[State]:
    """What a loss that is a module keeps, such as running class counts, by rank."""
    own = loss.state_dict() if isinstance(loss, nn.Module) else {}
    return gather_on_main(to_cpu(own))


def restore_loss(loss: Any, checkpoint: State, settings: State) -> None:
    """A loss that the spec has changed keeps its new values."""
    ranks = checkpoint.get("loss", [{}])
    own = ranks[world.rank % len(ranks)]
    if own and checkpoint["run"]["settings"]["loss"] == settings["loss"]:
        loss.load_state_dict(own)
