"""The log files of a run, which go back with it when it resumes."""

import json
import re
from collections.abc import Mapping
from pathlib import Path

import torch

from runtime.files import append_line
from runtime.world import world

LOG_FILES = ("train.log", "train.log.json", "eval.log")


def logs_in(folder: Path) -> list[Path]:
    return [folder / name for name in LOG_FILES if (folder / name).exists()]


def rewind_logs(folder: Path, sizes: Mapping[str, int]) -> None:
    """Drop the records that came after a checkpoint, since they are about to repeat."""
    for path in logs_in(folder):
        with path.open("r+b") as file:
            size = file.seek(min(sizes.get(path.name, 0), path.stat().st_size))
            later = file.read() if path.name == "train.log" else b""  # Warnings stay.
            file.seek(size)
            file.write(re.sub(rb"(?m)^\S+ \S+ (train|val) .*\n", b"", later))
            file.truncate()
    path = folder / "train.log.json"
    if not path.exists() or not path.stat().st_size:
        header = {"torch": str(torch.__version__), "world_size": world.size}
        append_line(path, json.dumps(header))
