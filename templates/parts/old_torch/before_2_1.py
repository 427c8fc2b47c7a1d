"""In a script for torch before 2.1, these replace the definitions of the same names."""

from collections.abc import Callable
from typing import Any

from torch import Tensor


def as_tv_tensors(image: Any, target: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """This torchvision has no types for what moves with an image."""
    return image, target


def with_its_mask(image: Tensor, mask: Tensor) -> tuple[Any, Any]:
    return image, mask


def on_gradient(parameter: Tensor, action: Callable[[Tensor], None]) -> None:
    parameter.register_hook(action)
