"""Which command and code made a run."""

import json
import platform
import sys
import time
import zlib

import torch

from runtime.core.names import SOURCE
from runtime.core.world import world
from runtime.guards.source import keep_diff, warn_of_other_code
from runtime.slots import args, has
from runtime.storage.files import write_file
from runtime.storage.repository import git


def record_start(iteration: int = 0, finished: bool = False) -> None:
    """Adds a line to runs.jsonl."""
    commit = git("rev-parse", "HEAD").decode().strip() or None
    start = {
        "command": sys.argv,
        "flags": vars(args),
        "commit": commit,
        "dirty": commit and bool(git("status", "--porcelain", "--untracked-files=no")),
        "script": f"{zlib.crc32(SOURCE):08x}",
        "python": platform.python_version(),
        "torch": torch.__version__,
        "host": platform.node(),
        "world_size": world.size,
        "time": time.strftime("%Y-%m-%dT%H:%M:%S%z"),
        "iteration": iteration,
        "finished": finished,
    }
    path = args.work_dir / "runs.jsonl"
    lines = path.read_bytes().splitlines() if path.exists() else []
    start["diff"] = keep_diff() if start["dirty"] else None
    if has.trains:
        if lines and iteration and not finished:
            warn_of_other_code(lines[-1], start)
    lines += [json.dumps(start, default=str).encode(), b""]
    write_file(path.name, lambda file: file.write(b"\n".join(lines)))
