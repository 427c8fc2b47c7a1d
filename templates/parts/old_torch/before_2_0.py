"""In a script for torch before 2.0, these replace the definitions of the same names."""

from typing import Any

from torch import Tensor, nn


def members_by_name(model: nn.Module, kind: str) -> dict[str, Any]:
    """The parameters or the buffers, under each of their names."""
    members = {}
    for prefix, module in model.named_modules(remove_duplicate=False):
        for name, member in getattr(module, f"_{kind}").items():
            if member is not None:
                members[f"{prefix}.{name}".lstrip(".")] = member
    return members


def parameters_by_name(model: nn.Module) -> dict[str, nn.Parameter]:
    return members_by_name(model, "parameters")


def buffers_of(model: nn.Module) -> dict[str, Tensor]:
    """A copy of those that a checkpoint holds, such as BatchNorm's statistics."""
    saved = model.state_dict()
    named = members_by_name(model, "buffers").items()
    return {
        k: v.clone() for k, v in named if k in saved and not nn.parameter.is_lazy(v)
    }


def lerp_each(starts: list[Tensor], ends: list[Tensor], weight: float) -> None:
    for start, end in zip(starts, ends, strict=True):
        start.lerp_(end, weight)
