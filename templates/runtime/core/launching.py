"""Choosing the device, and meeting the other processes."""

import os
import sys
import time
from collections.abc import Callable, Sequence
from datetime import timedelta

import torch
from torch import distributed as dist

from runtime.core.world import world

Meeting = tuple[dist.Store, int, int]  # with this process's rank, and their number


def choose_device(wish: str, gpus: Sequence[int] = (), mps: bool = True) -> None:
    """`gpus` has the ids of the GPUs to use, where that is not all of them."""
    found = "cuda" if torch.cuda.is_available() else "cpu"
    if mps and torch.backends.mps.is_available():
        found = "mps"
    world.device = torch.device(found if wish == "auto" else wish)
    if world.device.type not in ("cpu", found):
        sys.exit(f"No {wish} device was found. Try --device cpu.")
    if world.device.type == "cuda":
        count = torch.cuda.device_count()
        ids = gpus or range(count)
        index = int(os.getenv("LOCAL_RANK", "0"))
        if index >= len(ids) or max(ids) >= count:
            sys.exit(f"Too few GPUs for process {index}. Try --device cpu.")
        torch.cuda.set_device(ids[index])


def require_one_process() -> None:
    if int(os.getenv("WORLD_SIZE", "1")) > 1:
        sys.exit("This script is one process. For several, set `dist: ddp`.")


def meet_on_one_node(timeout: timedelta) -> Meeting:
    store, rank, size = next(dist.rendezvous("env://", timeout=timeout))
    # A group must not find the addresses of a dead one, or of an earlier call's.
    attempt = os.getenv("TORCHELASTIC_RESTART_COUNT", "")
    call = store.add(f"{attempt} calls of {rank}", 1)
    return dist.PrefixStore(f"{attempt} {call}", store), rank, size


def join_processes(
    timeout: float,
    wait_timeout: float,
    backend: str = "",
    meet: Callable[[timedelta], Meeting] = meet_on_one_node,
) -> None:
    """A step may take `timeout` seconds; a start, a score or a save `wait_timeout`."""
    if "RANK" not in os.environ:
        return
    if world.device.type == "mps":
        sys.exit("mps serves one process: drop torchrun, or give --device cpu.")
    patience = timedelta(seconds=wait_timeout)
    store, world.rank, world.size = meet(patience)
    dist.init_process_group(
        backend or ("nccl" if world.device.type == "cuda" else "gloo"),
        timeout=timedelta(seconds=timeout),
        world_size=world.size,
        rank=world.rank,
        store=store,
    )
    world.group = dist.new_group(backend="gloo", timeout=patience)


def leave_processes(error_type: object = None, *_: object) -> None:
    """After an error the other ranks may never come, and the process ends anyway."""
    if dist.is_initialized() and (world.size == 1 or not error_type):
        world.gather(None)
        time.sleep(0.05)  # torch 2.4 deadlocks if gloo is still tidying up.
        dist.destroy_process_group()
        world.group = None  # Its threads must end before Python does.
