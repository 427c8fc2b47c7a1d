"""Writing files, so that a kill or a full disk leaves the old ones whole."""

import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from runtime.core.world import world


def write_file(path: Path, write: Callable[[Any], object]) -> None:
    """The file takes its name only once all of it is on the disk."""
    unfinished = path.with_name(f".unfinished{world.rank}{path.suffix}.tmp")
    try:
        with unfinished.open("wb") as file:
            write(file)
            file.flush()
            os.fsync(file.fileno())
        unfinished.replace(path)
    except OSError as error:
        sys.exit(f"Cannot write {path}: {error}")
    except RuntimeError as error:  # torch wraps the disk's error.
        sys.exit(f"Cannot write {path}: {error.__context__ or error}")
    finally:
        unfinished.unlink(missing_ok=True)


def write_bytes(path: Path, content: bytes) -> None:
    write_file(path, lambda file: file.write(content))
