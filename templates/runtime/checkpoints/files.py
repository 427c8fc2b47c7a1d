"""The checkpoint files in the work folder."""

import os
import pickle
import re
import shutil
import sys
import zlib
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch

from parts.base.devices import to_cpu
from parts.files.unpickling import load_safely, refused_name
from runtime.checkpoints.reading import explain_unreadable, read_checkpoint
from runtime.core.names import State, log
from runtime.core.world import on_main
from runtime.folder.files import write_file
from runtime.folder.work_folder import WorkFolder


def write_checkpoint(path: Path, checkpoint: State) -> None:
    """Refuses what could not be read again, while the run can still be mended."""

    def write(file: Any) -> None:
        torch.save(checkpoint, file)
        file.flush()
        try:
            load_safely(file.name, mmap=True)
        except pickle.UnpicklingError as error:
            unsafe = refused_name(error) or "an object"
            sys.exit(f"{path.name} would not load safely, since it holds {unsafe}.")

    write_file(path, write)


def sync_folder(path: Path) -> None:
    """New names must outlast a power cut too."""
    with suppress(OSError):  # Not every system opens or syncs a folder.
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


class CheckpointFiles:
    """Writes and finds a run's checkpoints. It keeps the newest `keep`, or all for 0."""

    suffix = ".pth"

    def __init__(self, folder: WorkFolder, keep: int = 0) -> None:
        self.folder = folder
        self.keep = max(keep, 0)

    def store(self, name: str, checkpoint: State, is_last: bool) -> None:
        """All ranks call this together."""
        on_main(lambda: self.write(name, to_cpu(checkpoint)))

    def finish(self) -> None:
        """Wait until all that was stored is on the disk, as it is here at once."""

    def write(self, name: str, checkpoint: State) -> None:
        write_checkpoint(self.folder.own(name), checkpoint)
        if name in ("best.pth", "latest.pth"):
            return
        self.link_latest(name)
        sync_folder(self.folder.path)
        for outdated in checkpoint["run"]["files"][: -self.keep]:
            if outdated != "latest.pth":  # A run may have started from that file.
                self.folder.own(outdated).unlink(missing_ok=True)

    def link_latest(self, name: str) -> None:
        latest = self.folder.own("latest.pth")
        link = latest.with_name(".latest.tmp")
        link.unlink(missing_ok=True)
        try:
            link.symlink_to(name)
            link.replace(latest)
        except OSError:  # This file system has no links.
            with latest.with_name(name).open("rb") as source:
                write_file(latest, lambda file: shutil.copyfileobj(source, file))

    def read(self, path: Path) -> State:
        return read_checkpoint(path)

    def adopt(self, checkpoint: State) -> State:
        """Make one that was converted from another format ready to load."""
        return checkpoint

    def peek(self, path: Path) -> State:
        """A checkpoint whose tensors stay on the disk. A damaged one raises."""
        if path.is_dir():
            sys.exit(f"{path} needs `dist: fsdp`. Give another --work-dir.")
        return dict(load_safely(path, mmap=True))

    def checksum(self, path: Path) -> str:
        return f"content {zlib.crc32(np.memmap(path, mode='r').data)}"

    def numbered(self, unit: str) -> list[Path]:
        """Those that are named after epochs or iterations, the newest first."""
        pattern = re.compile(rf"{unit}_\d+\.(pth|dcp)")
        paths = [p for p in self.folder.path.iterdir() if pattern.fullmatch(p.name)]
        return sorted(paths, key=lambda path: -int(path.stem.split("_")[1]))

    def unnumbered(self, *stems: str) -> list[Path]:
        """Those of these checkpoints that are files, and not links."""
        paths = [self.folder.path / f"{stem}.pth" for stem in stems]
        return [path for path in paths if path.is_file() and not path.is_symlink()]

    def iteration_of(self, path: Path) -> int | None:
        """None for a damaged checkpoint."""
        try:
            return int(self.peek(path).get("meta", {}).get("iter", 0))
        except Exception as error:  # noqa: BLE001 - A damaged file can raise anything.
            log.warning(explain_unreadable(path, error))
            return None

    def newest(self) -> Path | None:
        """A damaged checkpoint gives way to the one before it."""
        series = [
            self.numbered("epoch"),
            self.numbered("iter"),
            self.unnumbered("latest"),
        ]
        iterations = {}
        for paths in series:
            for path in paths:
                iteration = self.iteration_of(path)
                if iteration is not None:
                    iterations[path] = iteration
                    break
        if any(series) and not iterations:
            sys.exit(f"No checkpoint in {self.folder.path} can be read.")
        return max(iterations, key=iterations.__getitem__, default=None)

    def set_aside(self, keep: list[str], iteration: int) -> None:
        """Move away what a run that starts at `iteration` would write over."""
        paths = self.numbered("epoch") + self.numbered("iter")
        for path in self.unnumbered("best", "latest"):
            if not keep or (self.iteration_of(path) or 0) > iteration:
                paths.append(path)
        paths = [path for path in paths if path.name not in keep]
        if not paths:
            return
        aside = self.folder.make_room()
        for path in self.folder.path.glob("*.log*"):
            shutil.copy(path, aside)
        for path in paths:
            path.rename(aside / path.name)
        latest = self.folder.path / "latest.pth"
        if latest.is_symlink() and not latest.exists():  # Its file has just been moved.
            latest.unlink()
            if keep:
                self.link_latest(keep[-1])
        log.warning(f"The checkpoints that this run replaces are now in {aside}.")


def refuse_used_folder(folder: Path) -> None:
    if any(path.suffix in (".pth", ".dcp") for path in folder.iterdir()):
        sys.exit(
            f"{folder} holds checkpoints, and the spec says `resume: never`. "
            "Give another --work-dir, or --fresh, or --resume-from one of them."
        )
