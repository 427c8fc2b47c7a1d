"""Checkpoints without the weights that stay frozen"""

import sys
import zlib
from pathlib import Path
from typing import Any

import torch
from torch import nn

from parts.training.members import parameters_by_name
from runtime.checkpoints.run_checkpoints import Checkpoints
from runtime.core.names import State


def checksum(weight: Any) -> int:
    whole = weight.full_tensor() if hasattr(weight, "full_tensor") else weight  # FSDP's
    return zlib.crc32(whole.detach().cpu().flatten().view(torch.uint8).numpy().data)


def frozen_checksums(model: nn.Module) -> dict[str, int]:
    weights = model.state_dict()
    return {
        name: checksum(weights[name])
        for name, parameter in parameters_by_name(model).items()
        if not (parameter.requires_grad or nn.parameter.is_lazy(parameter))
        if name in weights
    }


def put_frozen_back(model: nn.Module, checkpoint: State, path: str | Path) -> None:
    """The model's own weights take their place, if they are the same as then."""
    own = model.state_dict()
    frozen = checkpoint.pop("frozen", {})
    if other := [n for n, c in frozen.items() if n not in own or checksum(own[n]) != c]:
        sys.exit(
            f"{path} was trained on other frozen weights: {len(other)} differ, such as "
            f"{other[0]}. Give the same `model`, `load_from` and --seed as then."
        )
    checkpoint.get("state_dict", {}).update({name: own[name] for name in frozen})


class TrainableCheckpoints(Checkpoints):
    """They hold a checksum in the place of each weight that is as it was at the start."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.frozen = frozen_checksums(self.model)

    def collect(self) -> State:
        checkpoint = super().collect()
        weights = checkpoint["state_dict"]
        checkpoint["frozen"] = {}
        for name, expected in self.frozen.items():
            if checksum(weights[name]) == expected:  # A momentum teacher's does change.
                checkpoint["frozen"][name] = expected
                del weights[name]
        return checkpoint

    def restore(self, saved: State, path: Path) -> None:
        put_frozen_back(self.model, saved, path)
        super().restore(saved, path)
