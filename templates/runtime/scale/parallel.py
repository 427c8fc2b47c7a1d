"""Training one model on several processes."""

import sys
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from importlib import import_module
from typing import Any

import torch
from torch import Tensor, nn
from torch import distributed as dist
from torch.nn.parallel import DistributedDataParallel

from runtime.core.names import log
from runtime.core.world import world
from runtime.slots import args, has, spec
from runtime.step.optimizers import trainable


class Apply(nn.Module):
    """Runs `function(model, ...)` as a forward pass, where a wrapper can see it."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return function(self.model, *arguments)


def distribute(model: nn.Module) -> nn.Module:
    """Give every rank the weights of rank 0, and average gradients from here on."""
    if world.size == 1:
        return model
    world.gather(None)  # Slow starters are awaited under the longer timeout.
    if has.unused_parameters_set:
        unused = spec.find_unused_parameters
        parallel = DistributedDataParallel(model, find_unused_parameters=unused)
    else:
        parallel = DistributedDataParallel(model)
    parallel.broadcast_buffers = spec.broadcast_buffers  # after their first copy
    if has.changes_training:
        vars(parallel)["trained"] = [p.requires_grad for p in model.parameters()]
    if world.size > 2:
        # DDP regroups gradients after its first pass, which reorders sums of three or
        # more. A throwaway pass makes a resumed run add up as an unbroken one does.
        empty_pass(parallel, [p for p in model.parameters() if p.requires_grad])
        model.zero_grad()
    return parallel


def empty_pass(parallel: Any, parameters: list[nn.Parameter]) -> None:
    """A pass that adds 0 to the gradients of `parameters`, and needs no batch."""
    model, parallel.module = parallel.module, nn.Module()
    parallel.module.forward = lambda _: sum(0 * p.sum() for p in parameters)
    if has.broadcast_set:
        parallel.require_forward_param_sync = False  # It broadcasts no buffers either.
    parallel(None).backward()
    parallel.module = model


def reopen_window(parallel: nn.Module) -> None:
    """Tell DDP that a resumed run stands inside an accumulation window.

    Or it would broadcast buffers again, and not average a restored gradient whose
    parameter now goes unused.
    """
    pending = [
        p for p in parallel.parameters() if p.grad is not None and p.requires_grad
    ]
    if pending and isinstance(parallel, DistributedDataParallel):
        with parallel.no_sync():
            empty_pass(parallel, pending)


def follow_freezing(parallel: Any) -> Any:
    """DDP averages just the parameters that trained when it was made, so make it anew."""
    if world.size == 1:
        return parallel
    parameters = list(parallel.parameters())
    if parallel.trained == [p.requires_grad for p in parameters]:
        return parallel
    pending = [parameter.grad for parameter in parameters]
    parallel.zero_grad()
    buffers = [(buffer, buffer.clone()) for buffer in parallel.buffers()]
    parallel = distribute(parallel.module)
    for buffer, own in buffers:  # Wrapping has copied those of rank 0.
        buffer.data.copy_(own)
    for parameter, gradient in zip(parameters, pending, strict=True):
        parameter.grad = gradient
    if has.reopens_window:
        reopen_window(parallel)
    return parallel


def gradient_sync(model: nn.Module, wanted: bool) -> AbstractContextManager[Any]:
    if wanted or not isinstance(model, DistributedDataParallel):
        return nullcontext()
    return model.no_sync()


def synchronize_batch_norm(model: nn.Module) -> nn.Module:
    if world.device.type == "cuda":
        convert: Any = nn.SyncBatchNorm.convert_sync_batchnorm
        plain = (nn.BatchNorm2d.forward, nn.SyncBatchNorm.forward)
        for name, module in model.named_modules():
            is_norm = isinstance(module, nn.modules.batchnorm._BatchNorm)
            if is_norm and (forward := type(module).forward) not in plain:
                if not forward.__module__.startswith("timm."):
                    sys.exit(f"`sync_bn` would drop the `forward` that {name} has.")
                convert = import_module("timm.layers").convert_sync_batchnorm
        return convert(model)  # type: ignore[no-any-return]
    if world.size > 1:
        log.warning(
            "WARNING: `sync_bn` needs GPUs. Each rank keeps its own statistics."
        )
    return model


def average_gradients(parameters: Iterable[Tensor]) -> None:
    """Average over the ranks, for updates that DDP's one pass per step cannot follow."""
    parameters = list(parameters)
    if world.size == 1:
        return
    present = torch.tensor([p.grad is not None for p in parameters], dtype=torch.int)
    dist.all_reduce(present, group=world.group)
    gradients = []
    for parameter, ranks in zip(parameters, present.tolist(), strict=True):
        if ranks:
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
            gradients.append(parameter.grad)
    if gradients:
        flat = torch.cat([gradient.flatten() for gradient in gradients]) / world.size
        dist.all_reduce(flat)
        means = flat.split([gradient.numel() for gradient in gradients])
        for gradient, mean in zip(gradients, means, strict=True):
            gradient.copy_(mean.view_as(gradient))


def average_after_each_backward(model: nn.Module) -> None:
    """Keep the ranks in step under a model that calls backward and steps by itself."""
    parameters = (
        [p for p in model.parameters() if p.is_floating_point() or p.requires_grad]
        if has.may_unfreeze
        else trainable(model)
    )
    queued: list[bool] = []

    def average() -> None:
        queued.clear()
        average_gradients(parameters)

    def on_gradient(_: Tensor) -> None:
        if not queued:
            queued.append(True)
            torch.autograd.Variable._execution_engine.queue_callback(average)

    if world.size > 1:
        for parameter in parameters:
            if has.may_unfreeze:
                trains = parameter.requires_grad  # Only then can it take a hook.
                parameter.requires_grad_().register_post_accumulate_grad_hook(
                    on_gradient
                )
                parameter.requires_grad_(trains)
            else:
                parameter.register_post_accumulate_grad_hook(on_gradient)


def check_process_count(planned: int) -> None:
    if world.size != planned and not args.test if has.tests else world.size != planned:
        actual, wanted = spec.batch_size * world.size, spec.batch_size * planned
        log.warning(
            f"WARNING: `gpus` asks for {planned} processes, but {world.size} started. "
            f"The global batch is {actual}, not {wanted}."
        )
