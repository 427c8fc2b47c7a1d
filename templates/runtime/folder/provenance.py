"""Which command and code made a run."""

import json
import os
import platform
import subprocess
import time
import zlib
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from parts.records.modules import imported_files
from runtime.core.names import SOURCE, State, log
from runtime.core.world import world
from runtime.folder.files import write_bytes
from runtime.folder.work_folder import WorkFolder


def git(*words: str) -> bytes:
    """Empty without git, or outside a repository."""
    command = ["git", "--no-optional-locks", "--literal-pathspecs", *words]
    try:
        return subprocess.check_output(command, stderr=subprocess.DEVNULL)
    except (OSError, subprocess.CalledProcessError):
        return b""


def keep_diff(folder: WorkFolder) -> str | None:
    """Write what is not committed of the imported code, as `git apply` takes it."""
    root = Path(os.fsdecode(git("rev-parse", "--show-toplevel").strip()))
    names = os.fsdecode(git("diff-index", "--name-only", "-z", "HEAD")).split("\0")
    imported = {path.resolve() for path in [Path(__file__), *imported_files()]}
    changed = [
        str(root / name) for name in names if (root / name).resolve() in imported
    ]
    if not changed:
        return None
    diff = git("diff-index", "--patch", "HEAD", "--", *changed)
    if not diff:
        return None
    name = f"uncommitted_{zlib.crc32(diff):08x}.diff"
    write_bytes(folder.own(name), folder.secrets.hidden(diff))
    return name


def warn_of_other_code(earlier: bytes, start: State) -> None:
    with suppress(ValueError, KeyError, TypeError):  # A damaged record stops no run.
        for key in ("commit", "torch"):
            was = json.loads(earlier)[key]
            if was != start[key]:
                now = f"and continues under {start[key]}"
                log.warning(f"WARNING: The run was under {key} {was}, {now}.")


def record_start(
    folder: WorkFolder,
    flags: State,
    iteration: int = 0,
    finished: bool = False,
    **details: Any,
) -> None:
    """Add a line to runs.jsonl."""
    commit = git("rev-parse", "HEAD").decode().strip() or None
    dirty = commit and bool(git("status", "--porcelain", "--untracked-files=no"))
    start = {
        "command": folder.command,
        "flags": folder.secrets.public(flags),
        "commit": commit,
        "dirty": dirty,
        "diff": keep_diff(folder) if dirty else None,
        "script": f"{zlib.crc32(SOURCE):08x}",
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "host": platform.node(),
        "world_size": world.size,
        "time": time.strftime("%Y-%m-%dT%H:%M:%S%z"),
        "iteration": iteration,
        "finished": finished,
    }
    path = folder.own("runs.jsonl")
    lines = path.read_bytes().splitlines() if path.exists() else []
    if lines and iteration and not finished:
        warn_of_other_code(lines[-1], start)
    record = folder.secrets.hidden(start | details)
    lines.append(json.dumps(record, default=str).encode())
    write_bytes(path, b"\n".join(lines) + b"\n")


def keep_source(folder: WorkFolder, iteration: int) -> None:
    path = folder.own("train.py")
    source = folder.secrets.hidden(SOURCE)
    if path.exists() and path.samefile(__file__):
        return
    if path.exists() and path.read_bytes() != source:
        earlier = path.with_name(f"train.until_iter_{iteration}.py")
        while earlier.exists():
            earlier = earlier.with_suffix(".again.py")
        path.rename(earlier)
        log.warning(f"The script has changed. What {path} held is now {earlier}.")
    write_bytes(path, source)
