"""Spectral norm keeps singular vectors in buffers, and they fit one set of weights."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrizations import _SpectralNorm
from torch.nn.utils.spectral_norm import SpectralNorm


def spectral_norms(model: nn.Module) -> Iterator[tuple[str, str, str, int]]:
    """The names of each one's weight and two vectors, and the axis of its outputs."""
    for name, module in model.named_modules():
        if isinstance(module, _SpectralNorm) and hasattr(module, "_u"):
            weight = f"{name.rpartition('.')[0]}.original"
            yield weight, f"{name}._u", f"{name}._v", module.dim
        for hook in module._forward_pre_hooks.values():
            if isinstance(hook, SpectralNorm):
                stem = f"{name}.{hook.name}".lstrip(".")
                yield f"{stem}_orig", f"{stem}_u", f"{stem}_v", hook.dim


def vector_names(model: nn.Module) -> list[str]:
    return [name for _, *names, _ in spectral_norms(model) for name in names]


@torch.no_grad()
def fitted_vectors(model: nn.Module, weights: Mapping[str, Any]) -> dict[str, Tensor]:
    """Those buffers for other `weights`, by power iteration from the model's own."""
    vectors: dict[str, Tensor] = {}
    for weight, left_name, right_name, axis in spectral_norms(model):
        if weight in weights:
            left = model.get_buffer(left_name)
            matrix = weights[weight].to(left.dtype).movedim(axis, 0).flatten(1)
            for _ in range(50):
                right = nn.functional.normalize(matrix.T @ left, dim=0)
                left = nn.functional.normalize(matrix @ right, dim=0)
            vectors |= {left_name: left, right_name: right}
    return vectors
