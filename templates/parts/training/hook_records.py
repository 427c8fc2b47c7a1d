"""The numbers and images that a user's hooks log."""

import math
import re
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.nn.functional import pad

LOG_FIELDS = (
    "mode",
    "epoch",
    "iter",
    "step",
    "lr",
    "momentum",
    "loss",
    "num_samples",
    "grad_norm",
    "time",
    "data_time",
    "memory",
    "skipped",
)


def logged_image(image: Any) -> Any:
    """A PIL image. A tensor has its channels first, and a batch becomes a grid."""
    if hasattr(image, "save"):
        return image.copy()
    if isinstance(image, np.ndarray) and image.ndim > 2:
        image = np.moveaxis(image, -1, -3)
    pixels = torch.as_tensor(image).detach().cpu()
    if pixels.dtype != torch.uint8:
        pixels = (255 * pixels.float().clamp(0, 1)).round().byte()
    batch = pixels[(None,) * (4 - pixels.dim())]
    if pixels.dim() not in (2, 3, 4) or batch.shape[1] not in (1, 3, 4):
        raise ValueError(f"Expected 1, 3 or 4 channels first, but got {pixels.shape}.")
    if len(batch) > 1:
        batch = pad(batch, (1, 1, 1, 1), value=128)
    columns = math.ceil(math.sqrt(len(batch)))
    rows = [torch.cat(row.unbind(), -1) for row in batch.split(columns)]
    rows[-1] = pad(rows[-1], (0, rows[0].shape[-1] - rows[-1].shape[-1]), value=128)
    grid = torch.cat(rows, -2).permute(1, 2, 0).squeeze(2)
    return import_module("PIL.Image").fromarray(grid.numpy())


class HookRecords:
    """Numbers from within a step join its losses. Others get a line of their own."""

    def __init__(self, work_dir: Path, rank: int) -> None:
        self.work_dir = work_dir
        self.rank = rank
        self.is_in_step = False
        self.of_step: dict[str, Any] = {}
        self.numbers: dict[str, float] = {}
        self.images: dict[str, Any] = {}

    def log(self, /, **values: Any) -> None:
        for name, value in values.items():
            is_single = math.prod(getattr(value, "shape", ())) == 1
            if not (is_single and hasattr(value, "__float__")):
                raise ValueError(
                    f"runner.log takes numbers, but `{name}` is {value!r}."
                )
            if name in LOG_FIELDS:
                raise ValueError(f"The log has `{name}` already. Choose another name.")
            if self.is_in_step:  # A tensor is read later, so that no step waits.
                is_tensor = torch.is_tensor(value)
                self.of_step[name] = (
                    value.detach().clone() if is_tensor else float(value)
                )
            else:
                self.numbers[name] = float(value)

    def log_image(self, name: str, image: Any) -> None:
        if self.rank == 0:
            self.images[re.sub(r"[^\w-]", "_", name)] = logged_image(image)

    def take_from_step(self) -> dict[str, Any]:
        values = self.of_step
        self.of_step = {}
        return values

    def forget(self) -> None:
        self.numbers = {}
        self.images = {}

    def flush(self, step: int, write: Callable[[str, dict[str, Any]], None]) -> None:
        if self.numbers:
            write("hook", self.numbers)
        for name, image in self.images.items():
            file = self.work_dir / "visuals" / name / f"iter_{step}.png"
            file.parent.mkdir(parents=True, exist_ok=True)
            image.save(file)
            write("image", {"name": name, "file": f"visuals/{name}/{file.name}"})
        self.forget()
