"""Writing into the work folder, so that a kill or a full disk leaves old files whole."""

import json
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from runtime.core.world import on_main, world
from runtime.slots import args


def write_file(name: str | Path, write: Callable[[Any], object]) -> None:
    """The file takes its name only once all of it is on the disk."""
    path = args.work_dir / name
    unfinished = path.with_name(f".unfinished{world.rank}{path.suffix}.tmp")
    try:
        with unfinished.open("wb") as file:
            write(file)
            file.flush()
            os.fsync(file.fileno())
        unfinished.replace(path)
    except BaseException as error:
        unfinished.unlink(missing_ok=True)
        if isinstance(error, (OSError, RuntimeError)):  # torch wraps the disk's.
            cause = error.__context__ if isinstance(error, RuntimeError) else None
            sys.exit(f"Cannot write {path}: {cause or error}")
        raise


def write_json(name: str, value: Any) -> None:
    text = f"{json.dumps(value, default=float)}\n"
    on_main(lambda: write_file(name, lambda file: file.write(text.encode())))
