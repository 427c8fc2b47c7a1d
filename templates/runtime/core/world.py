"""The processes of a run, and what they do together besides training."""

import os
import sys
import time
from collections.abc import Callable, Iterable
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor
from torch import distributed as dist

from runtime.core.names import log
from runtime.slots import args, has, spec


class World:
    """The processes of this run, and the device of this one."""

    rank, size, device = 0, 1, torch.device("cpu")
    if has.distributed:
        group: Any = None

    def join(self) -> None:
        found = "cuda" if torch.cuda.is_available() else "cpu"
        if has.mps:
            found = "mps" if torch.backends.mps.is_available() else found
        self.device = torch.device(found if args.device == "auto" else args.device)
        if self.device.type not in ("cpu", found):
            sys.exit(f"No {args.device} device was found. Try --device cpu.")
        if has.distributed:
            if self.device.type == "mps" and "RANK" in os.environ:
                sys.exit("mps serves one process: drop torchrun, or give --device cpu.")
        if self.device.type == "cuda":
            index, count = int(os.getenv("LOCAL_RANK", "0")), torch.cuda.device_count()
            if has.device_ids:
                ids = spec.device_ids
            if (
                index >= len(ids) or max(ids) >= count
                if has.device_ids
                else index >= count
            ):
                sys.exit(f"Too few GPUs for process {index}. Try --device cpu.")
            torch.cuda.set_device(ids[index] if has.device_ids else index)
        if has.distributed:
            if "RANK" in os.environ:
                # A rank that starts, scores or saves is awaited longer than a step.
                patience = timedelta(seconds=spec.wait_timeout)
                if has.multi_node:
                    store, self.rank, self.size = spec.connect_nodes(patience)
                else:
                    store, self.rank, self.size = next(
                        dist.rendezvous("env://", timeout=patience)
                    )
                    # A restarted group must not find the addresses of the dead one.
                    store = dist.PrefixStore(
                        os.getenv("TORCHELASTIC_RESTART_COUNT", ""), store
                    )
                if has.own_backend:
                    backend = spec.backend
                else:
                    backend = "nccl" if self.device.type == "cuda" else "gloo"
                timeout = timedelta(seconds=spec.timeout)
                dist.init_process_group(
                    backend, None, timeout, self.size, self.rank, store
                )
                self.group = dist.new_group(backend="gloo", timeout=patience)
        else:
            if int(os.getenv("WORLD_SIZE", "1")) > 1:
                sys.exit("This script is one process. For several, set `dist: ddp`.")

    def gather(self, value: Any) -> list[Any]:
        """Every rank's `value`, on every rank."""
        values = [value] * self.size
        if has.distributed:
            if self.size > 1:
                dist.all_gather_object(values, value, self.group)
        return values

    if has.distributed:

        def leave(self) -> None:
            if "RANK" in os.environ:
                self.gather(None)
                time.sleep(0.05)  # torch 2.4 deadlocks if gloo is still tidying up.
                dist.destroy_process_group()
                self.group = None  # Its threads must end before Python does.


world = World()


def outcome_of(action: Callable[[], Any]) -> Any:
    """A failure is returned, so that it can be sent to the other ranks."""
    try:
        return action()
    except SystemExit as error:
        return error
    except Exception as error:
        log.exception("Rank 0 failed:")
        return SystemExit(repr(error))


def on_main(action: Callable[[], Any]) -> Any:
    """Run `action` on rank 0, and give every rank the outcome."""
    if not has.distributed:
        return action()
    else:
        outcome = world.gather(outcome_of(action) if world.rank == 0 else None)[0]
        if isinstance(outcome, SystemExit):
            raise outcome
        return outcome


def on_any_rank(flag: bool) -> bool:
    """One small collective, where `gather` takes two and a pickle."""
    if has.distributed:
        if world.size > 1:
            flags = torch.tensor(int(flag))
            dist.all_reduce(flags, group=world.group)
            return bool(flags)
    return flag


def gather_on_main(value: Any) -> list[Any]:
    """Every rank's `value` on rank 0, and an empty list elsewhere."""
    values = [value] * world.size if world.rank == 0 else []
    if has.distributed:
        if world.size > 1:
            dist.gather_object(value, values or None, dst=0, group=world.group)
    return values


def from_main(value: Any) -> Any:
    """Rank 0's `value`, on every rank."""
    values = [value]
    if world.size > 1:
        dist.broadcast_object_list(values, src=0, group=world.group)
    return values[0]


def copy_from_main(tensors: Iterable[Tensor]) -> None:
    if world.size > 1:
        world.gather(None)  # Latecomers are awaited under the longer timeout.
        for tensor in tensors:
            shared = tensor.detach().contiguous()
            dist.broadcast(shared, src=0, group=world.group if shared.is_cpu else None)
            tensor.data.copy_(shared)
