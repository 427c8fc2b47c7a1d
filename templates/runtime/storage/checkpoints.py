"""Checkpoint files in the work folder."""

import os
import pickle
import shutil
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from parts.files.unpickling import load_plain, refused_name
from runtime.core.names import State
from runtime.slots import args, has, spec
from runtime.storage.files import write_file


def read_checkpoint(path: str | Path, **options: Any) -> State:
    try:
        path = Path(path).expanduser()
        if has.meta_init:
            options["mmap"] = True  # The file may be larger than the memory.
        if has.safe_loading:
            return dict(torch.load(path, "cpu", weights_only=True, **options))
        else:
            return dict(load_plain(path, **options))
    except Exception as error:  # noqa: BLE001 - a damaged file can raise anything
        unsafe = refused_name(error)
        hint = (
            "Weights beside such objects load with --load-from; a whole model does not."
        )
        cause = f"loading it would run {unsafe}. {hint}" if unsafe else repr(error)
        sys.exit(f"Cannot read {path}: {cause}")


def write_checkpoint(name: str | Path, checkpoint: State) -> None:
    """Refuses what `read_checkpoint` would refuse, while the run can still be mended."""

    def write(file: Any) -> None:
        torch.save(checkpoint, file)
        file.flush()
        try:
            if has.safe_loading:
                torch.load(file.name, "cpu", weights_only=True, mmap=True)
            else:
                load_plain(file.name)
        except pickle.UnpicklingError as error:
            unsafe = refused_name(error) or "an object"
            sys.exit(f"{name} would not load safely, since it holds {unsafe}.")

    write_file(name, write)


def sync_folder() -> None:
    """New names must outlast a power cut too."""
    with suppress(OSError):  # Not every system opens or syncs a folder.
        descriptor = os.open(args.work_dir, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def link_latest(name: str) -> None:
    (link := args.work_dir / ".latest.tmp").unlink(missing_ok=True)
    try:
        link.symlink_to(name)
        link.replace(args.work_dir / "latest.pth")
    except OSError:  # This file system has no links.
        with (args.work_dir / name).open("rb") as source:
            write_file("latest.pth", lambda file: shutil.copyfileobj(source, file))


def store(name: str, checkpoint: State) -> None:
    write_checkpoint(name, checkpoint)
    if has.unnumbered_saves:
        if name in ("best.pth", "latest.pth"):
            return
    link_latest(name)
    sync_folder()
    if has.keep:
        for outdated in checkpoint["run"]["files"][: -max(spec.keep, 0)]:
            if outdated != "latest.pth":  # A run may have started from that file.
                (args.work_dir / outdated).unlink(missing_ok=True)
