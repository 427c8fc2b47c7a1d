"""Activation checkpointing: a layer's activations are computed again for its gradients."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import wraps
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint as recomputed


def layers_of(model: nn.Module, classes: Sequence[str]) -> list[nn.Module]:
    """The modules of the named classes, inner ones first."""
    names = [name.rpartition(".")[2] for name in classes]
    present = {type(module).__name__ for module in model.modules()}
    if missing := sorted(set(names) - present):
        sys.exit(f"The model has no module of class {missing}, only {sorted(present)}.")
    layers = [module for module in model.modules() if type(module).__name__ in names]
    return layers[::-1]


def copied_buffers(layer: nn.Module) -> dict[nn.Module, dict[str, Tensor]]:
    return {
        module: {name: b.clone() for name, b in module.named_buffers(recurse=False)}
        for module in layer.modules()
    }


@contextmanager
def standing_in(buffers: dict[nn.Module, dict[str, Tensor]]) -> Iterator[None]:
    """In the block, the modules have copies of these buffers in place of their own."""
    live = {module: dict(module._buffers) for module in buffers}
    for module, own in buffers.items():
        module._buffers.update({name: buffer.clone() for name, buffer in own.items()})
    try:
        yield
    finally:
        for module, saved in live.items():
            module._buffers.update(saved)


def recomputing(forward: Callable[..., Any]) -> Callable[..., Any]:
    """The second pass sees the buffers that the first one saw, and changes none."""

    @wraps(forward)
    def checkpointed(layer: nn.Module, *inputs: Any, **options: Any) -> Any:
        if not torch.is_grad_enabled():
            return forward(layer, *inputs, **options)
        before = copied_buffers(layer)
        has_run = False

        def run(*given: Any) -> Any:
            if not has_run:
                return forward(layer, *given, **options)
            with standing_in(before):
                return forward(layer, *given, **options)

        outputs = recomputed(run, *inputs, use_reentrant=False)
        has_run = True
        return outputs

    return checkpointed


def recompute_activations(model: nn.Module, classes: Sequence[str]) -> None:
    for layer in layers_of(model, classes):
        # A subclass, since DataParallel's copies would share an attribute's layer.
        kind = type(layer)
        members = {"forward": recomputing(kind.forward), "__module__": kind.__module__}
        layer.__class__ = type(kind.__name__, (kind,), members)
    for module in model.modules():
        config: Any = getattr(module, "config", None)
        if getattr(config, "use_cache", False):  # Hugging Face's would fill twice.
            config.use_cache = False
