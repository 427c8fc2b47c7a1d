"""The log files of a run, which go back with it when it resumes."""

import json
import re
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch

from runtime.core.names import State
from runtime.core.world import world
from runtime.slots import args


def rewind_logs(sizes: State) -> None:
    """Drop the records that came after a checkpoint, since they are about to repeat."""
    names = ("train.log", "train.log.json", "eval.log")
    paths = list(filter(Path.exists, map(args.work_dir.joinpath, names)))
    if not sizes and any(b'{"mode"' in path.read_bytes() for path in paths):
        aside = tempfile.mkdtemp(prefix="replaced_", dir=args.work_dir)
        for path in paths:  # No checkpoint here leads up to them.
            shutil.copy(path, aside)
    for path in paths:
        with path.open("r+b") as file:
            size = file.seek(min(sizes.get(path.name, 0), path.stat().st_size))
            later = file.read() if path.name == "train.log" else b""  # Warnings stay.
            file.truncate(file.seek(size))
            file.write(re.sub(rb"(?m)^\S+ \S+ (train|val) .*\n", b"", later))
    if not any(path.stat().st_size for path in args.work_dir.glob("train.log.json")):
        append_json({"torch": str(torch.__version__), "world_size": world.size})


def append_json(record: State) -> None:
    try:
        with (args.work_dir / "train.log.json").open("a") as file:
            print(json.dumps(record, default=float), file=file)
    except OSError as error:
        sys.exit(f"Cannot write {args.work_dir / 'train.log.json'}: {error}")


def describe(values: State) -> str:

    def show(value: Any) -> str:
        if isinstance(value, dict):
            return f"({describe(value)})"
        return f"{value:.4g}" if isinstance(value, float) else str(value)

    return "  ".join(f"{k} {show(v)}" for k, v in values.items() if v is not None)


def headline(metrics: State) -> State:
    """Names with a `/` are cells of a table."""
    return {name: value for name, value in metrics.items() if "/" not in name}
