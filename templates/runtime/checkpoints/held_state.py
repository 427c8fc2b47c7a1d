"""State that no entry of a script's `state` accounts for."""

import sys
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor, nn

from parts.base.devices import to_cpu
from parts.training.buffers import buffers_of
from runtime.core.names import State
from runtime.core.world import gather_on_main, on_main
from runtime.step.optimizers import groups_of


def differing_buffers(model: nn.Module) -> list[State]:
    """For each rank, the buffers in which it differs from rank 0."""
    ranks = gather_on_main(to_cpu(buffers_of(model)))
    return [
        {k: v for k, v in own.items() if not v.to_dense().equal(ranks[0][k].to_dense())}
        for own in ranks
    ]


def tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, Mapping):
        yield from tensors_in(list(value.values()))
    elif isinstance(value, (list, tuple)):
        for item in value:
            yield from tensors_in(item)


def parameters_outside(state: State, model: nn.Module) -> list[Tensor]:
    """Those that the optimizer trains, and that are in no module of `state`."""
    modules = [model, *(part for part in state.values() if hasattr(part, "parameters"))]
    held = {id(parameter) for module in modules for parameter in module.parameters()}
    groups = groups_of(state["optimizer"].optimizer)
    trained = [p for group in groups for p in group["params"] if p.requires_grad]
    return [parameter for parameter in trained if id(parameter) not in held]


def require_all_saved(state: State, model: nn.Module) -> None:
    """A resume would reset a trained parameter that no entry of `state` saves."""
    outside = parameters_outside(state, model)
    if not outside:
        return
    others = [
        part for name, part in state.items() if name not in ("state_dict", "optimizer")
    ]
    saved = list(tensors_in([part.state_dict() for part in others]))

    def compare() -> None:
        for parameter in outside:
            value = parameter.detach().cpu()
            alike = [t.cpu().to(value.dtype) for t in saved if t.shape == value.shape]
            if not any(map(value.equal, alike)):
                sys.exit(
                    f"The optimizer trains a parameter of shape {list(value.shape)} that "
                    "no checkpoint would hold. Add its module to `state` in train()."
                )

    on_main(compare)
