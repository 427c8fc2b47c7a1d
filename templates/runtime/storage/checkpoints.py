"""Checkpoint files in the work folder."""

import os
import re
import sys
from pathlib import Path
from typing import Any

import torch
from torch.serialization import get_unsafe_globals_in_checkpoint

from runtime.core.names import State
from runtime.slots import args, has, spec
from runtime.storage.files import write_file


def read_checkpoint(path: str | Path, **options: Any) -> State:
    try:
        path = Path(path).expanduser()
        return dict(torch.load(path, "cpu", weights_only=True, **options))
    except Exception as error:  # noqa: BLE001 - a damaged file can raise anything
        if has.full:
            unsafe = re.search(r"Unsupported global: GLOBAL (\S+)", str(error))
            hint = "Weights beside such objects load with --load-from; a whole model does not."
            cause = (
                f"loading it would run {unsafe[1]}. {hint}" if unsafe else repr(error)
            )
            sys.exit(f"Cannot read {path}: {cause}")
        else:
            cause = type(error).__name__
            sys.exit(f"Cannot read {path}: {cause}. `script: full` may get further.")


def write_checkpoint(name: str | Path, checkpoint: State) -> None:
    """Refuses what `read_checkpoint` would refuse, while the run can still be mended."""

    def write(file: Any) -> None:
        torch.save(checkpoint, file)
        file.flush()
        if unsafe := get_unsafe_globals_in_checkpoint(file.name):
            sys.exit(f"{name} would not load safely, since it holds {unsafe}.")

    write_file(name, write)


def sync_folder() -> None:
    """New names must outlast a power cut too."""
    descriptor = os.open(args.work_dir, os.O_RDONLY)
    os.fsync(descriptor)
    os.close(descriptor)


def link_latest(name: str) -> None:
    (args.work_dir / ".latest.tmp").unlink(missing_ok=True)
    (args.work_dir / ".latest.tmp").symlink_to(name)
    (args.work_dir / ".latest.tmp").replace(args.work_dir / "latest.pth")


def store(name: str, checkpoint: State) -> None:
    if has.checks_saves:
        write_checkpoint(name, checkpoint)
    else:
        write_file(name, lambda file: torch.save(checkpoint, file))
    if has.unnumbered_saves:
        if name in ("best.pth", "latest.pth"):
            return
    link_latest(name)
    if has.syncs_folder:
        sync_folder()
    if has.keep:
        for outdated in checkpoint["run"]["files"][: -max(spec.keep, 0)]:
            (args.work_dir / outdated).unlink(missing_ok=True)
