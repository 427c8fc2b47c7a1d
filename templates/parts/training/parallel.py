"""Training one model on several processes, where DDP alone does not do."""

import sys
from collections.abc import Callable, Iterable, Sequence
from importlib import import_module
from typing import Any

import torch
from torch import Tensor, nn
from torch import distributed as dist
from torch.nn.functional import embedding


class Apply(nn.Module):
    """Runs `function(model, ...)` as a forward pass, where a wrapper can see it."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return function(self.model, *arguments)


def with_synchronized_norms(model: nn.Module) -> nn.Module:
    """torch's conversion would drop what a subclass of BatchNorm adds to `forward`."""
    convert: Any = nn.SyncBatchNorm.convert_sync_batchnorm
    plain = (nn.BatchNorm2d.forward, nn.SyncBatchNorm.forward)
    for name, module in model.named_modules():
        forward = type(module).forward
        if isinstance(module, nn.modules.batchnorm._BatchNorm) and forward not in plain:
            if not forward.__module__.startswith("timm."):
                sys.exit(f"`sync_bn` would drop the `forward` that {name} has.")
            convert = import_module("timm.layers").convert_sync_batchnorm
    converted: nn.Module = convert(model)
    return converted


def average_used_gradients(parameters: Sequence[Tensor], users: Sequence[int]) -> None:
    """`users` counts, for each parameter, the ranks on which it has a gradient."""
    gradients = []
    for parameter, count in zip(parameters, users, strict=True):
        if count:
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
            gradients.append(parameter.grad)
    if gradients:
        flat = torch.cat([gradient.flatten() for gradient in gradients])
        flat /= dist.get_world_size()
        dist.all_reduce(flat)
        means = flat.split([gradient.numel() for gradient in gradients])
        for gradient, mean in zip(gradients, means, strict=True):
            gradient.copy_(mean.view_as(gradient))


def on_gradient(parameter: Tensor, action: Callable[[Tensor], None]) -> None:
    parameter.register_post_accumulate_grad_hook(action)


def after_each_backward(model: nn.Module, action: Callable[[Any], None]) -> None:
    """Call `action` with the model's parameters, once a backward pass has ended."""
    parameters = [
        p for p in model.parameters() if p.is_floating_point() or p.requires_grad
    ]
    is_queued = False

    def finish() -> None:
        nonlocal is_queued
        is_queued = False
        action(parameters)

    def queue(_: Tensor) -> None:
        nonlocal is_queued
        if not is_queued:
            is_queued = True
            torch.autograd.Variable._execution_engine.queue_callback(finish)

    for parameter in parameters:
        trains = parameter.requires_grad
        parameter.requires_grad_()  # A frozen one takes no hook, but may train later.
        on_gradient(parameter, queue)
        parameter.requires_grad_(trains)


def no_loss(model: nn.Module, parameters: Iterable[Tensor]) -> Any:
    """0, as a function of `parameters`. A sparse embedding gets a sparse gradient."""
    tables = (nn.Embedding, nn.EmbeddingBag)
    sparse = {m.weight for m in model.modules() if isinstance(m, tables) and m.sparse}
    total: Any = 0
    for parameter in parameters:
        if parameter in sparse:
            first_row = parameter.new_zeros(1, dtype=torch.long)
            parameter = embedding(first_row, parameter, sparse=True)
        total = total + 0 * parameter.sum()
    return total
