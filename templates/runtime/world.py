"""The processes of a run."""

import os
from collections.abc import Callable, Iterable
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor
from torch import distributed as dist

from runtime.aliases import CPU, T
from runtime.errors import RunError, log


def connect_store(timeout: timedelta) -> dist.Store:
    store, _, _ = next(dist.rendezvous("env://", timeout=timeout))
    # A restarted group must not find the addresses that the dead one left.
    return dist.PrefixStore(os.getenv("TORCHELASTIC_RESTART_COUNT", "0"), store)


class World:
    """The processes of this run, and what they do together besides training."""

    rank = 0
    size = 1
    device = CPU
    group: Any = None

    def join(
        self,
        device: torch.device,
        timeout: float,
        wait_timeout: float,
        backend: str | None = None,
        connect: Callable[[timedelta], dist.Store] = connect_store,
    ) -> None:
        self.device = device
        if "RANK" not in os.environ:
            return
        self.rank, self.size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        patience = timedelta(seconds=wait_timeout)
        dist.init_process_group(
            backend or dist.get_default_backend_for_device(device),
            store=connect(patience),
            rank=self.rank,
            world_size=self.size,
            timeout=timedelta(seconds=timeout),
        )
        # Waiting for one rank to score or save must not trip the training timeout.
        self.group = dist.new_group(backend="gloo", timeout=patience)

    def leave(self) -> None:
        if self.group:
            self.gather(None)
            dist.destroy_process_group()
            self.group = None  # Its threads end now; at exit they could abort Python.

    def gather(self, value: T) -> list[T]:
        """Every rank's `value`, on every rank."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, self.group)
        return values

    def on_main(self, action: Callable[[], T]) -> T:
        """Run `action` on rank 0, and give all ranks its result or its failure."""
        result: Any = None
        try:
            result = action() if self.rank == 0 else None
        except RunError as error:
            result = error
        except Exception as error:
            log.exception("Rank 0 failed:")
            result = RunError(repr(error))
        result = self.gather(result)[0]
        if isinstance(result, RunError):
            raise result
        return result  # type: ignore[no-any-return]


world = World()


def gather_on_main(value: T) -> list[T]:
    """Every rank's `value` on rank 0, and an empty list elsewhere."""
    values = [value] * world.size if world.rank == 0 else []
    if world.size > 1:
        dist.gather_object(value, values or None, dst=0, group=world.group)
    return values


def copy_from_main(tensors: Iterable[Tensor]) -> None:
    if world.size > 1:
        world.gather(None)  # Latecomers are awaited under the longer timeout.
        for tensor in tensors:
            shared = tensor.detach().contiguous()
            dist.broadcast(shared, src=0, group=world.group if shared.is_cpu else None)
            tensor.data.copy_(shared)
