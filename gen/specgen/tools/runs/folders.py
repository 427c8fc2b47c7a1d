"""Finding work folders, and reading how their runs were started and how they stand."""

import json
import os
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Any

from specgen.language.diagnostics import Problem, SpecError
from specgen.output.discover import Paths, as_paths

RUN_OUTPUT = "sweep.out"  # what a run has printed under `specgen sweep`
OF_TRAINING = frozenset({"train.log", "train.log.json"})
MARKS = OF_TRAINING | {RUN_OUTPUT, "runs.jsonl", "status.json", "metrics.json"}
OTHER_JOBS = ("test", "export")  # Each has a folder of this name in the work folder.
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


def mapping_in(text: bytes) -> dict[str, Any]:
    """Empty where a kill or a full disk has damaged it."""
    try:
        value = json.loads(text)
    except ValueError:
        return {}
    return value if isinstance(value, dict) else {}


@dataclass(frozen=True)
class WorkFolder:
    path: Path

    def read(self, name: str) -> bytes:
        return content(os.path.join(self.path, name))

    @cached_property
    def starts(self) -> list[Start]:
        """Those that have made the run what it is, oldest first."""
        starts: list[Start] = []
        for start in map(mapping_in, self.read("runs.jsonl").splitlines()):
            if isinstance(start.get("flags"), dict) and not start.get("finished"):
                # What a start trained is lost if a later one begins no further on.
                begin = start.get("iteration", 0)
                starts = [s for s in starts if s.get("iteration", 0) < begin] + [start]
        return starts

    @cached_property
    def state(self) -> str | None:
        """`running` is also what a killed run leaves."""
        state = mapping_in(self.read("status.json")).get("state")
        return state if isinstance(state, str) else None

    @property
    def test(self) -> "WorkFolder":
        return WorkFolder(self.path / "test")

    @cached_property
    def has_trained(self) -> bool:
        """Whether a training was started here, and not a test alone."""
        return bool(self.state or self.starts) or not self.test.state

    @property
    def has_trained_since_its_test(self) -> bool:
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
