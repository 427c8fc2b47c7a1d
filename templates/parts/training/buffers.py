"""Taking a copy of a model's buffers, and putting one back."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor, nn


def buffers_of(model: nn.Module) -> dict[str, Tensor]:
    """A copy of those that a checkpoint holds, such as BatchNorm's statistics."""
    saved = model.state_dict()
    named = model.named_buffers(remove_duplicate=False)
    return {
        k: v.clone() for k, v in named if k in saved and not nn.parameter.is_lazy(v)
    }


def set_buffers(model: nn.Module, values: dict[str, Tensor]) -> None:
    for name, value in values.items():
        buffer = model.get_buffer(name)
        if buffer.shape == value.shape:
            buffer.detach().copy_(value)
        else:  # such as a table that grows with the inputs
            buffer.data = value.to(buffer.device, copy=True)


@contextmanager
def left_as_it_was(model: nn.Module) -> Iterator[None]:
    """Restores modes and buffers: a quantizer, for one, learns in eval mode too."""
    modes = {module: module.training for module in model.modules()}
    buffers = buffers_of(model)
    try:
        yield
    finally:
        model.train(modes[model])
        for module, is_training in modes.items():
            module.training = is_training
        set_buffers(model, buffers)
