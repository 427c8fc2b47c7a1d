"""Finding work folders, and reading how their runs were started and how they stand."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Any

from specgen.language.diagnostics import Problem, SpecError
from specgen.output.discover import Paths, as_paths
from specgen.runs.plain_logs import last_record, mapping_in, plain_starts

RUN_OUTPUT = "sweep.out"  # what a run has printed under `specgen sweep`
LOG = "train.log.json"
OF_TRAINING = frozenset({"train.log", LOG})
MARKS = OF_TRAINING | {RUN_OUTPUT, "runs.jsonl", "status.json", "metrics.json"}
# Each has a folder of this name in the work folder.
OTHER_JOBS = ("test", "export", "export_logs")
Start = dict[str, Any]  # a line of runs.jsonl


def content(path: str) -> bytes:
    """Empty where there is no such file."""
    try:
        with open(path, "rb") as file:
            return file.read()
    except (FileNotFoundError, NotADirectoryError):
        return b""
    except OSError as error:
        raise SpecError(Problem(f"cannot read `{path}`: {error.strerror}")) from None


@dataclass(frozen=True)
class WorkFolder:
    path: Path
    is_test: bool = False

    def read(self, name: str) -> bytes:
        return content(os.path.join(self.path, name))

    def changed(self, name: str) -> float:
        """When the file was last written. It is 0 where there is none."""
        try:
            return os.path.getmtime(os.path.join(self.path, name))
        except OSError:
            return 0

    @cached_property
    def plain_ending(self) -> dict[str, Any]:
        """The last line of the log, where a plain script has trained here."""
        return last_record(self.path / LOG)

    def all_starts(self) -> Iterator[Start]:
        if self.plain_ending:
            return plain_starts(self.read(LOG), self.changed(LOG))
        starts = [mapping_in(line) for line in self.read("runs.jsonl").splitlines()]
        if self.has_plain_test and (flags := mapping_in(self.read("flags.json"))):
            flags.pop("fresh", None)
            by_sweep = starts[-1] if starts else {}
            starts = [by_sweep | {"flags": flags}]
        return iter(starts)

    @cached_property
    def starts(self) -> list[Start]:
        """Those that have made the run what it is, oldest first."""
        starts: list[Start] = []
        for start in self.all_starts():
            if isinstance(start.get("flags"), dict) and not start.get("finished"):
                # What a start trained is lost if a later one begins no further on.
                begin = start.get("iteration", 0)
                starts = [s for s in starts if s.get("iteration", 0) < begin] + [start]
        return starts

    @cached_property
    def modules(self) -> dict[str, list[int]]:
        """For each of the user's modules, a checksum of its bytes and one of its code."""
        if self.plain_ending:
            return dict(self.plain_ending.get("modules", {}))
        return mapping_in(self.read("modules.json"))

    @cached_property
    def state(self) -> str | None:
        """`running` is also what a killed run leaves."""
        if self.plain_ending.get("mode") == "finished" or self.has_plain_test:
            return "finished"
        # Where a plain run has failed, `specgen sweep` writes the status file.
        if self.plain_ending and self.changed("status.json") < self.changed(LOG):
            return "running"
        state = mapping_in(self.read("status.json")).get("state")
        return state if isinstance(state, str) else None

    @cached_property
    def has_plain_test(self) -> bool:
        """A plain script's test writes its flags as it ends, and no status file."""
        return self.is_test and self.changed("flags.json") > self.changed("status.json")

    @property
    def test(self) -> "WorkFolder":
        return WorkFolder(self.path / "test", is_test=True)

    @cached_property
    def has_trained(self) -> bool:
        """Whether a training was started here, and not a test alone."""
        return bool(self.state or self.starts) or not self.test.state

    @property
    def has_trained_since_its_test(self) -> bool:
        if self.test.has_plain_test:
            return self.changed("latest.pth") > self.test.changed("metrics.json")
        try:
            trained, tested = (
                datetime.strptime(job.starts[-1]["time"], "%Y-%m-%dT%H:%M:%S%z")
                for job in (self, self.test)
            )
        except (LookupError, TypeError, ValueError):  # One has no record of it.
            return False
        return trained > tested


def below(folder: str, visited: set[tuple[int, int]]) -> Iterator[str]:
    """Links are followed, and each folder counts once."""
    try:
        identity = os.stat(folder)
        entries = list(os.scandir(folder))
    except OSError as error:
        raise SpecError(Problem(f"cannot read `{folder}`: {error.strerror}")) from None
    if (identity.st_dev, identity.st_ino) in visited:
        return
    visited.add((identity.st_dev, identity.st_ino))
    is_run = any(entry.name in MARKS for entry in entries)
    inner = []
    for entry in entries:
        if entry.name.startswith(".") or not entry.is_dir():
            continue
        if entry.name in OTHER_JOBS and is_job(entry.path):
            is_run |= entry.name == "test"
        elif not entry.name.startswith("replaced_"):  # what a run has set aside
            inner.append(entry.path)
    if is_run:
        yield folder
    for path in sorted(inner):
        yield from below(path, visited)


def is_job(folder: str) -> bool:
    """Whether a test or an export has written here. An experiment may have the name."""
    held = {name for name in MARKS if os.path.exists(os.path.join(folder, name))}
    return bool(held) and not held & (OF_TRAINING | {RUN_OUTPUT})


def find_work_folders(paths: Paths) -> list[WorkFolder]:
    """Those at and below the paths."""
    found: dict[str, WorkFolder] = {}
    for path in as_paths(paths):
        if not path.is_dir():
            raise SpecError(Problem(f"`{path}` is not a folder"))
        is_test = path.name == "test" and is_job(str(path))
        folders = [str(path.parent)] if is_test else list(below(str(path), set()))
        if not folders:
            hint = "name a work folder, or a folder above some, such as `work_dirs`"
            raise SpecError(Problem(f"there is no run below `{path}`", help=hint))
        for folder in folders:
            found.setdefault(os.path.realpath(folder), WorkFolder(Path(folder)))
    return list(found.values())
