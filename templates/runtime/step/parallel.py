"""Training one model on several processes."""

from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch import distributed as dist
from torch.nn.parallel import DistributedDataParallel

from parts.training.optimizers import trainable
from parts.training.parallel import (
    after_each_backward,
    average_used_gradients,
    no_loss,
    with_synchronized_norms,
)
from runtime.core.names import log
from runtime.core.world import world


def distribute(
    model: nn.Module,
    broadcast_buffers: bool = False,
    find_unused_parameters: bool = False,
) -> nn.Module:
    """Give every rank the weights of rank 0, and average gradients from here on."""
    if world.size == 1:
        return model
    world.gather(None)  # Slow starters are awaited under the longer timeout.
    on_cpu = world.device.type == "cpu"
    is_exact = on_cpu or torch.are_deterministic_algorithms_enabled()
    # A gradient that lies in DDP's bucket saves memory, but is divided with other rounding.
    parallel = DistributedDataParallel(
        model,
        find_unused_parameters=find_unused_parameters,
        gradient_as_bucket_view=not is_exact,
    )
    parallel.broadcast_buffers = broadcast_buffers  # after their first copy
    vars(parallel)["trained"] = [p.requires_grad for p in model.parameters()]
    if world.size > 2 and is_exact:
        # DDP regroups gradients after its first pass, which reorders sums of three or
        # more. A throwaway pass makes a resumed run add up as an unbroken one does.
        empty_pass(parallel, trainable(model))
        model.zero_grad()
    return parallel


def empty_pass(parallel: Any, parameters: list[nn.Parameter]) -> None:
    """A pass that adds 0 to the gradients of `parameters`, and needs no batch."""
    model = parallel.module
    parallel.module = nn.Module()
    parallel.module.forward = lambda _: no_loss(model, parameters)
    parallel.require_forward_param_sync = False  # It broadcasts no buffers either.
    parallel(None).backward()
    parallel.module = model


def reopen_window(parallel: nn.Module) -> None:
    """Tell DDP that the run stands between two updates.

    Or it would broadcast buffers again, and not average an accumulated gradient whose
    parameter now goes unused.
    """
    if not isinstance(parallel, DistributedDataParallel):
        return
    pending = [p for p in trainable(parallel) if p.grad is not None]
    if pending and (parallel.broadcast_buffers or parallel.find_unused_parameters):
        with parallel.no_sync():
            empty_pass(parallel, pending)


def follow_freezing(parallel: Any, accumulates: bool = False) -> Any:
    """DDP averages just the parameters that trained when it was made, so make it again."""
    if world.size == 1:
        return parallel
    parameters = list(parallel.parameters())
    if parallel.trained == [p.requires_grad for p in parameters]:
        return parallel
    pending = [parameter.grad for parameter in parameters]
    parallel.zero_grad()
    buffers = [(buffer, buffer.clone()) for buffer in parallel.buffers()]
    parallel = distribute(
        parallel.module, parallel.broadcast_buffers, parallel.find_unused_parameters
    )
    for buffer, own in buffers:  # Wrapping has copied those of rank 0.
        buffer.data.copy_(own)
    for parameter, gradient in zip(parameters, pending, strict=True):
        parameter.grad = gradient
    if accumulates:
        reopen_window(parallel)
    return parallel


def gradient_sync(model: nn.Module, wanted: bool) -> AbstractContextManager[Any]:
    if wanted or not isinstance(model, DistributedDataParallel):
        return nullcontext()
    return model.no_sync()


def synchronize_batch_norm(model: nn.Module) -> nn.Module:
    if world.device.type == "cuda":
        return with_synchronized_norms(model)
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
    average_used_gradients(parameters, present.tolist())


def average_after_each_backward(model: nn.Module) -> None:
    """Keep the ranks in step under a model that calls backward and steps by itself."""
    if world.size > 1:
        after_each_backward(model, average_gradients)


def check_process_count(planned: int, batch_size: int) -> None:
    if world.size != planned:
        log.warning(
            f"WARNING: `gpus` asks for {planned} processes, but {world.size} started. "
            f"The global batch is {batch_size * world.size}, not {batch_size * planned}."
        )
