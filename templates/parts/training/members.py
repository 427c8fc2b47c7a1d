"""Calls that old versions of torch lack."""

import torch
from torch import Tensor, nn


def parameters_by_name(model: nn.Module) -> dict[str, nn.Parameter]:
    """A shared parameter is there under each of its names."""
    return dict(model.named_parameters(remove_duplicate=False))


def lerp_each(starts: list[Tensor], ends: list[Tensor], weight: float) -> None:
    torch._foreach_lerp_(starts, ends, weight)
