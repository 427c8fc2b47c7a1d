"""Checkpoint files in a work folder."""

import os
import re
import shutil
import tempfile
from pathlib import Path

import torch
from torch.serialization import get_unsafe_globals_in_checkpoint

from runtime.aliases import State
from runtime.devices import to_cpu
from runtime.errors import Refusal, RunError, log
from runtime.files import replacing
from runtime.log_files import logs_in
from runtime.world import world


def read_checkpoint(path: Path, mmap: bool = False) -> State:
    try:
        file = os.path.expanduser(path)
        return dict(torch.load(file, "cpu", weights_only=True, mmap=mmap))
    except Exception as error:
        unsafe = re.search(r"Unsupported global: GLOBAL (\S+)", str(error))
        hint = "If mmcv wrote it, name it under `load_from` in the spec."
        cause = f"loading it would run {unsafe[1]}. {hint}" if unsafe else repr(error)
        raise Refusal(f"Cannot read {path}: {cause}") from error


def write_checkpoint(path: Path, checkpoint: State) -> None:
    with replacing(path) as file:
        torch.save(checkpoint, file)
        file.flush()
        if unsafe := get_unsafe_globals_in_checkpoint(file.name):
            raise RunError(f"{path} would not load safely, since it holds {unsafe}.")


class Checkpoints:
    """The checkpoints of a folder. An old one goes only after a new one is safe."""

    suffix = ".pth"

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def numbered(self, unit: str) -> list[Path]:
        """The newest comes first."""
        pattern = re.compile(rf"{unit}_\d+(\.pth|\{self.suffix})")
        paths = [path for path in self.folder.iterdir() if pattern.fullmatch(path.name)]
        return sorted(paths, key=lambda path: -int(path.stem.split("_")[1]))

    def real_files(self, *stems: str) -> list[Path]:
        """Those of these checkpoints that are files, and not links."""
        paths = [self.folder / f"{stem}.pth" for stem in stems]
        return [path for path in paths if path.is_file() and not path.is_symlink()]

    def peek(self, path: Path) -> State:
        return read_checkpoint(path, mmap=True)

    def read(self, path: Path) -> State:
        return read_checkpoint(path)

    def first_whole(self, paths: list[Path]) -> tuple[Path, State] | None:
        for path in paths:
            try:
                return path, self.peek(path)
            except Refusal as error:
                log.warning(f"{error}\nLooking for an earlier checkpoint.")
        return None

    def newest(self) -> tuple[Path, State] | None:
        if self.suffix == ".pth" and (shards := next(self.folder.glob("*.dcp"), None)):
            raise Refusal(f"{shards} needs `dist: fsdp`. Give another --work-dir.")
        series = [*map(self.numbered, ("epoch", "iter")), self.real_files("latest")]
        whole = [found for found in map(self.first_whole, series) if found]
        if any(series) and not whole:
            raise Refusal(f"No checkpoint in {self.folder} can be read.")
        whole.sort(key=lambda found: -found[1].get("meta", {}).get("iter", 0))
        return whole[0] if whole else None

    def write(self, path: Path, checkpoint: State, outdated: list[str]) -> None:
        world.on_main(lambda: self.store(path, to_cpu(checkpoint), outdated))

    def store(self, path: Path, checkpoint: State, outdated: list[str]) -> None:
        write_checkpoint(path, checkpoint)
        if path.name != "best.pth":
            self.mark_latest(path)
        for name in outdated:
            (self.folder / name).unlink(missing_ok=True)

    def mark_latest(self, path: Path) -> None:
        if path.name != "latest.pth":
            link = self.folder / ".latest.tmp"
            link.unlink(missing_ok=True)
            link.symlink_to(path.name)
            link.replace(self.folder / "latest.pth")
        descriptor = os.open(self.folder, os.O_RDONLY)
        os.fsync(descriptor)  # The new name must outlast a power cut too.
        os.close(descriptor)

    def set_aside(self, keep: list[str], iteration: int) -> None:
        """Move away what a run that starts at `iteration` would write over."""
        numbered = self.numbered("epoch") + self.numbered("iter")
        paths = [path for path in numbered if path.name not in keep]
        for path in self.real_files("best", "latest"):
            if path.name in keep:
                continue
            if not keep or self.peek(path)["meta"]["iter"] > iteration:
                paths.append(path)
        if paths:
            aside = Path(tempfile.mkdtemp(prefix="replaced_", dir=self.folder))
            for path in logs_in(self.folder):
                shutil.copy(path, aside)
            for path in paths:
                path.rename(aside / path.name)
            log.warning(f"The checkpoints that this run replaces are now in {aside}.")


def refuse_used_folder(checkpoints: Checkpoints) -> None:
    folder = checkpoints.folder
    if world.on_main(
        lambda: any(p.suffix in (".pth", ".dcp") for p in folder.iterdir())
    ):
        raise Refusal(
            f"{folder} holds checkpoints, and the spec says `resume: never`. "
            "Give another --work-dir, or --resume-from one of them."
        )
