"""Writing files so that a kill or a full disk leaves the old ones whole."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from runtime.errors import RunError
from runtime.world import world


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the name `path` only once all of it is on the disk."""
    unfinished = path.with_name(f".unfinished{world.rank}{path.suffix}.tmp")
    try:
        with unfinished.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        unfinished.replace(path)
    except (OSError, RuntimeError) as error:  # torch wraps the disk's own error.
        cause = error.__context__ if isinstance(error, RuntimeError) else None
        raise RunError(f"Cannot write {path}: {cause or error}") from error
    finally:
        unfinished.unlink(missing_ok=True)


def write_json(path: Path, value: Any) -> None:
    with replacing(path) as file:
        file.write(json.dumps(value).encode() + b"\n")


def append_line(path: Path, line: str) -> None:
    try:
        with path.open("a", encoding="utf-8") as file:
            print(line, file=file)
    except OSError as error:
        raise RunError(f"Cannot write {path}: {error}") from error


def write_status(folder: Path, state: str) -> None:
    world.on_main(lambda: write_json(folder / "status.json", {"state": state}))
