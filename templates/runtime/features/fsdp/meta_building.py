"""`dist.meta_init`: a sharded model that is never whole in a host's memory."""

import ctypes
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from runtime.core.randomness import seed_everything
from runtime.core.world import world
from runtime.features.fsdp.sharding import shard_like

PARTS = 31  # A prime, so that the large modules of repeated blocks spread evenly.


def build_part(build: Callable[[], Any], seed: int, part: int = -1) -> Any:
    """The model, with the parameters of all but one part of its modules on `meta`."""
    numbers: dict[nn.Module, int] = {}

    def place(module: nn.Module, _name: str, parameter: Any) -> None:
        is_wanted = numbers.setdefault(module, len(numbers)) % PARTS == part
        if not (is_wanted or hasattr(parameter, "is_placed")):
            hollow = nn.Parameter(parameter.to("meta"), parameter.requires_grad)
            vars(hollow).update(vars(parameter))
            torch.utils.swap_tensors(parameter, hollow)  # Tied weights stay tied.
        parameter.is_placed = True

    seed_everything(seed)
    torch.manual_seed(seed * PARTS + part)  # No two parts draw alike.
    with register_module_parameter_registration_hook(place):
        return build()


@torch.no_grad()
def fill_shards(root: nn.Module, build: Callable[[], Any], seed: int) -> None:
    """Build the model once for each part, and keep this rank's share of its weights."""
    buffers = dict(root.named_buffers())
    root.to_empty(device=world.device)
    for name, buffer in root.named_buffers():
        buffer.copy_(buffers[name])
    empty = dict(root.get_submodule("model").named_parameters())
    for part in range(PARTS):
        if not empty:
            return
        for name, weight in build_part(build, seed, part).named_parameters():
            if name in empty and not weight.is_meta:
                own = empty.pop(name)
                own.copy_(shard_like(own, weight.detach()))
        if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
            trim(0)  # glibc would keep the freed parts, until they add up to the model.
    if empty:
        cause = f"{next(iter(empty))} is computed from another module's weights"
        sys.exit(f"`dist.meta_init` cannot build this model: {cause}.")
