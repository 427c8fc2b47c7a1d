"""Calling the model on held-out data, so that training stays as it was."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import nn

from runtime.core.buffers import buffers_of, set_buffers
from runtime.core.world import from_main
from runtime.slots import has, spec


@contextmanager
def evaluation_mode(model: nn.Module) -> Iterator[None]:
    """No gradients in the block. After it, modes and buffers are as they were."""
    modes, own = {part: part.training for part in model.modules()}, buffers_of(model)
    if has.shares_buffers:
        # What is scored is what a checkpoint holds: the buffers of rank 0.
        shared = from_main(own)
        set_buffers(
            model, (own if model is spec.loss else shared) if has.own_loss else shared
        )
    try:
        with torch.no_grad():
            model.eval()
            yield
    finally:
        model.train(modes[model])
        for part, training in modes.items():
            part.training = training
        set_buffers(model, own)


def loss_in_eval(loss: Any) -> AbstractContextManager[None]:
    return evaluation_mode(loss) if isinstance(loss, nn.Module) else nullcontext()
