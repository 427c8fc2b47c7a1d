"""Holding the work folder, and saying there how the run stands."""

import json
import os
import platform
import re
import sys
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp
from typing import Any

from parts.records.secrets import Secrets
from runtime.core.names import log
from runtime.core.stopping import is_interactive
from runtime.core.world import on_main, world
from runtime.folder.files import write_bytes
from runtime.folder.text_logs import logging_to

RUN_FILES = re.compile(
    r"(latest|best|(epoch|iter)_\d+)\.(pth|dcp)|(train|eval)\.log|train\.log\.json"
    r"|train(\.until_.*)?\.py|(metrics|status|modules)\.json|runs\.jsonl|uncommitted_.*"
    r"|confusion\.(csv|png)|(eval_)?visuals|val_sets|profile|tensorboard|\w+_run_id"
)
# A folder of the user's may have such a name, so each counts only with this file in it.
RUN_FOLDERS = {
    "test": "test.log",
    "export": "exported.json",
    "export_logs": "export.log",
}


def is_run_file(file: str, folder: str) -> bool:
    path = Path(file).expanduser()
    is_there = path.parent.resolve() == Path(folder).expanduser().resolve()
    return is_there and bool(RUN_FILES.fullmatch(path.name))


@contextmanager
def scratch_folder(parent: str | None = None) -> Iterator[Path]:
    """The same one on all ranks."""
    with TemporaryDirectory(prefix="trial_", dir=parent) as scratch:
        yield Path(world.gather(scratch)[0])


class WorkFolder:
    """A folder that this job alone writes into."""

    def __init__(self, path: Path, secrets: Secrets) -> None:
        self.path = path
        self.secrets = secrets
        self.command = sys.argv
        self.cleanup = ExitStack()  # for what must be closed when the job ends
        self.lock_file: int | None = None  # Rank 0 has it.
        self.warnings: list[str] = []  # from before the log was open

    def lock(self) -> None:
        """The system frees the lock when the process dies, and workers never hold it."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            file = os.open(self.path / ".lock", os.O_RDWR | os.O_CREAT, 0o666)
        except OSError as error:
            sys.exit(f"Cannot lock the work folder {self.path}: {error}")
        self.cleanup.callback(os.close, file)
        try:
            os.lockf(file, os.F_TLOCK, 0)
        except (BlockingIOError, PermissionError):
            holder = os.read(file, 200).decode().strip()
            sys.exit(f"A running job is using {self.path}: {holder}. Give --work-dir.")
        except (AttributeError, OSError):
            advice = "Start no second job in it."
            self.warnings.append(f"WARNING: {self.path} has no locks. {advice}")
        self.lock_file = file
        holder = f"process {os.getpid()} on {platform.node()}"
        with suppress(OSError):  # A full disk is named where it matters.
            os.write(file, holder.ljust(200).encode())

    def is_lost(self) -> bool:
        """Whether the folder has been deleted or moved, so that another job may have it."""
        if self.lock_file is None:
            return False
        try:
            return not os.path.samestat(
                os.fstat(self.lock_file), os.stat(self.path / ".lock")
            )
        except OSError:
            return True

    def own(self, name: str = "") -> Path:
        """The path of a file that is about to be written."""
        if self.is_lost():
            sys.exit(f"{self.path} was deleted or moved while this job ran. It stops.")
        return self.path / name

    def write_json(self, name: str, value: Any) -> None:
        text = f"{json.dumps(self.secrets.hidden(value), default=float)}\n"
        on_main(lambda: write_bytes(self.own(name), text.encode()))

    def write_status(self, state: str) -> None:
        self.write_json("status.json", {"state": state})

    def make_room(self) -> Path:
        """A new folder for files that would otherwise be lost."""
        return Path(mkdtemp(prefix="replaced_", dir=self.path))

    def move_run_aside(self) -> None:
        """A launcher that restarts the job repeats its flags, and --fresh with them."""
        restarts = ("TORCHELASTIC_RESTART_COUNT", "SLURM_RESTART_COUNT")
        if any(os.getenv(name, "0") != "0" for name in restarts):
            return
        found = [path for path in self.path.iterdir() if RUN_FILES.fullmatch(path.name)]
        for name, mark in RUN_FOLDERS.items():
            if (self.path / name / mark).exists() or (
                self.path / name / "metrics.json"
            ).exists():
                found.append(self.path / name)
        paths = [path for path in found if path.resolve() != Path(__file__).resolve()]
        if paths:
            aside = self.make_room()
            for path in sorted(paths):
                path.rename(aside / path.name)
            self.warnings.append(f"The old run is now in {aside}.")


def is_on_all_ranks(error: BaseException) -> bool:
    """Where this script gives up with a message, all its ranks do."""
    place = traceback.extract_tb(error.__traceback__)[-1]
    return isinstance(error, SystemExit) and place.filename == __file__


def record_failure(folder: WorkFolder, error: BaseException) -> None:
    if not is_on_all_ranks(error):
        log.error(f"Rank {world.rank} failed:", exc_info=error)
    elif world.rank == 0:
        log.error(f"Error: {error}")
    if "find_unused_parameters" in str(error):
        remedy = "set `dist.find_unused_parameters: true` in the spec, or `freeze`"
        log.error(f"Some parameters got no gradient: {remedy} them.")
    status = folder.path / "status.json"
    with suppress(OSError):
        # A refusal to start leaves the status of the run that the folder holds.
        has_ended = status.exists() and "running" not in status.read_text()
        if not (has_ended and is_on_all_ranks(error)):
            # It is written over in place: the disk may be full, and a kill must not empty it.
            status.touch()
            with status.open("r+") as file:
                print('{"state": "failed"}'.ljust(24), file=file)


@contextmanager
def open_work_folder(
    path: Path,
    log_name: str,
    secrets: Secrets,
    fresh: bool = False,
    level: str = "INFO",
) -> Iterator[WorkFolder]:
    """Lock the folder, and record there how the block ends."""
    folder = WorkFolder(path, secrets)
    with folder.cleanup:
        on_main(folder.lock)
        if fresh:
            on_main(folder.move_run_aside)
        folder.cleanup.enter_context(logging_to(path / log_name, secrets, level))
        for warning in folder.warnings:
            log.warning(warning)
        try:
            yield folder
        except BaseException as error:
            if folder.is_lost():
                raise
            record_failure(folder, error)
            is_told = isinstance(error, Exception) or is_on_all_ranks(error)
            if is_told and not is_interactive():  # There, a debugger may want it.
                sys.exit(1)
            raise
