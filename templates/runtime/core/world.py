"""The processes of a run, and what they do together besides training."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch import distributed as dist

from runtime.core.names import log


class World:
    """The processes of this run, and the device of this one."""

    rank = 0
    size = 1
    device = torch.device("cpu")
    group: Any = None  # It works on the CPU, and waits longer than a step would.

    def gather(self, value: Any) -> list[Any]:
        """Every rank's `value`, on every rank."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, self.group)
        return values


world = World()


def on_main(action: Callable[[], Any]) -> Any:
    """Run `action` on rank 0. Every rank gets its result, or stops with its error."""
    if world.size == 1:
        return action()
    outcome = None
    if world.rank == 0:
        try:
            outcome = action()
        except Exception as error:
            log.exception("Rank 0 failed:")
            outcome = SystemExit(repr(error))
        except BaseException as stop:  # noqa: BLE001 - The other ranks are waiting.
            outcome = stop
    outcome = world.gather(outcome)[0]
    if isinstance(outcome, BaseException):
        raise outcome
    return outcome


def on_any_rank(flag: bool) -> bool:
    """One small collective, where `gather` takes two and a pickle."""
    if world.size == 1:
        return flag
    flags = torch.tensor(int(flag))
    dist.all_reduce(flags, group=world.group)
    return bool(flags)


def gather_on_main(value: Any) -> list[Any]:
    """Every rank's `value` on rank 0, and an empty list elsewhere."""
    values = [value] * world.size if world.rank == 0 else []
    if world.size > 1:
        dist.gather_object(value, values or None, dst=0, group=world.group)
    return values


def from_main(value: Any) -> Any:
    """Rank 0's `value`, on every rank."""
    values = [value]
    if world.size > 1:
        dist.broadcast_object_list(values, src=0, group=world.group)
    return values[0]


def of_this_rank(by_rank: list[Any]) -> Any:
    """The list may have been saved by another number of processes."""
    return by_rank[world.rank % len(by_rank)]


def copy_from_main(tensors: Iterable[Tensor]) -> None:
    if world.size > 1:
        world.gather(None)  # Latecomers are awaited under the longer timeout.
        for tensor in tensors:
            shared = tensor.detach().contiguous()
            dist.broadcast(shared, src=0, group=world.group if shared.is_cpu else None)
            tensor.data.copy_(shared)
