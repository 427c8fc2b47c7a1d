"""Taking a copy of a model's buffers, and putting one back."""

from torch import nn

from runtime.core.names import State


def buffers_of(model: nn.Module) -> State:
    """A copy of those that a checkpoint holds, such as BatchNorm's statistics."""
    state = model.state_dict()
    named = model.named_buffers(remove_duplicate=False)
    return {
        name: buffer.to("cpu", copy=True) for name, buffer in named if name in state
    }


def set_buffers(model: nn.Module, values: State) -> None:
    for name, value in values.items():
        buffer = model.get_buffer(name)
        if buffer.shape == value.shape:
            buffer.detach().copy_(value)
        else:  # such as a table that grows with the inputs
            buffer.data = value.to(buffer.device, copy=True)
