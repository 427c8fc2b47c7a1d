"""The code that made a run, kept in its work folder."""

import json
import zlib
from contextlib import suppress

from runtime.core.names import SOURCE, State, log
from runtime.slots import args
from runtime.storage.files import write_file
from runtime.storage.repository import git


def record_source(iteration: int) -> None:
    path = args.work_dir / "train.py"
    if path.exists() and path.read_bytes() != SOURCE:
        earlier = path.with_name(f"train.until_iter_{iteration}.py")
        while earlier.exists():
            earlier = earlier.with_suffix(".again.py")
        path.rename(earlier)
        log.warning(f"The script has changed. What {path} held is now {earlier}.")
    write_file(path.name, lambda file: file.write(SOURCE))


def keep_diff() -> str:
    """Writes what is not committed, as `git apply` takes it. Returns the file's name."""
    diff = git("diff-index", "--patch", "--binary", "HEAD")
    name = f"uncommitted_{zlib.crc32(diff):08x}.diff"
    write_file(name, lambda file: file.write(diff))
    return name


def warn_of_other_code(earlier: bytes, start: State) -> None:
    with suppress(ValueError, KeyError, TypeError):  # A damaged record stops no run.
        for key in ("commit", "torch"):
            if (was := json.loads(earlier)[key]) != start[key]:
                now = f"and goes on under {start[key]}"
                log.warning(f"WARNING: The run was under {key} {was}, {now}.")
