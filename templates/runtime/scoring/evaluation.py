"""Calling the model on evaluation data, so that training stays as it was."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from parts.base.devices import to_cpu
from parts.training.buffers import buffers_of, left_as_it_was, set_buffers
from runtime.core.world import from_main, world


@contextmanager
def evaluation_mode(model: nn.Module) -> Iterator[None]:
    """No gradients in the block. After it, modes and buffers are as they were."""
    with left_as_it_was(model), torch.no_grad():
        if world.size > 1:  # A checkpoint holds those of rank 0.
            set_buffers(model, from_main(to_cpu(buffers_of(model))))
        model.eval()
        yield


@contextmanager
def loss_in_eval(loss: Any) -> Iterator[None]:
    module = loss if isinstance(loss, nn.Module) else nn.Module()
    with left_as_it_was(module):
        module.eval()
        yield
