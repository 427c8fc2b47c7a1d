"""`checkpoint.trainable_only`: checkpoints without the weights that stay as they were."""

import sys
import zlib
from pathlib import Path

import torch
from torch import Tensor, nn

from runtime.core.names import State
from runtime.scale.sharding import whole
from runtime.slots import has


def checksum(weight: Tensor) -> int:
    if has.sharded:
        weight = whole(weight)
    return zlib.crc32(weight.detach().cpu().flatten().view(torch.uint8).numpy().data)


def frozen_checksums(model: nn.Module) -> dict[str, int]:
    state, named = model.state_dict(), model.named_parameters(remove_duplicate=False)
    names = [n for n, p in named if not (p.requires_grad or nn.parameter.is_lazy(p))]
    return {name: checksum(state[name]) for name in names if name in state}


def leave_frozen_out(checkpoint: State, frozen: dict[str, int]) -> None:
    """One that has changed all the same, as a momentum teacher's do, stays in."""
    weights = checkpoint["state_dict"]
    checkpoint["frozen"] = {
        n: c for n, c in frozen.items() if checksum(weights[n]) == c
    }
    for name in checkpoint["frozen"]:
        del weights[name]


def put_frozen_back(model: nn.Module, checkpoint: State, path: str | Path) -> None:
    """The model's own weights take their place, if they are the same as then."""
    own, frozen = model.state_dict(), checkpoint.get("frozen", {})
    if other := [n for n, c in frozen.items() if n not in own or checksum(own[n]) != c]:
        sys.exit(
            f"{path} was trained on other frozen weights: {len(other)} differ, such as "
            f"{other[0]}. Give the same `model`, `load_from` and --seed as then."
        )
    checkpoint.get("state_dict", {}).update({name: own[name] for name in frozen})
