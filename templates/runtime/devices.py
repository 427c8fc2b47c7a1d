"""Choosing a device and moving things to it."""

import copy
import os
from collections.abc import Mapping, MutableMapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from runtime.aliases import CPU
from runtime.errors import RunError, log
from runtime.world import world


def pick_device(kind: str, ids: Sequence[int] = ()) -> torch.device:
    found = torch.accelerator.current_accelerator(check_available=True)
    if kind == "cpu" or (kind == "auto" and not found):
        return CPU
    if not found or kind not in ("auto", found.type):
        raise RunError(f"No {kind} device was found. Try --device cpu.")
    index = int(os.getenv("LOCAL_RANK", "0"))
    ids = ids or range(torch.accelerator.device_count())
    if index >= len(ids) or max(ids) >= torch.accelerator.device_count():
        raise RunError(f"This machine has too few GPUs for process {index}.")
    torch.accelerator.set_device_index(ids[index])
    return torch.device(found.type, ids[index])


def warn_without_gpu(kind: str) -> None:
    if kind == "auto" and world.device.type == "cpu":
        log.warning("WARNING: `gpus` is set but NO GPU WAS FOUND. Running on the CPU.")


def warn_of_process_count(planned: int, batch_size: int) -> None:
    if world.size != planned:
        log.warning(
            f"WARNING: `gpus` asks for {planned} processes, but {world.size} started. "
            f"The global batch is {batch_size * world.size}, not {batch_size * planned}."
        )


def to_device(value: Any, device: torch.device) -> Any:
    """Move the tensors in any nesting of lists, tuples and mappings."""
    if isinstance(value, (list, tuple)):
        items = [to_device(item, device) for item in value]
        return getattr(value, "_make", type(value))(items)  # _make: a named tuple
    if isinstance(value, Tensor) and value.device == device:
        return value
    if isinstance(value, (Tensor, nn.Module)):
        return value.to(device, non_blocking=device.type == "cuda")
    if isinstance(value, Mapping):
        moved = copy.copy(value) if isinstance(value, MutableMapping) else {}
        moved.update({key: to_device(item, device) for key, item in value.items()})
        return moved
    return value


def to_cpu(value: Any) -> Any:
    return to_device(value, CPU)
