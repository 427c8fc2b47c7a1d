"""What a run was: its script, its seed, its settings and its code."""

import os
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path, PurePath
from typing import Any

from specgen.runs.folders import Start, WorkFolder
from specgen.runs.spec_settings import Settings, spec_settings

# Flags that say where or what a start runs. Those that name a file are settled apart.
NO_SETTINGS = frozenset(
    {"work_dir", "seed", "device", "smoke", "no_validate", "export", "fresh"}
    | {"resume_from", "load_from", "test"}
)
PROCESSES = "world_size"
# What no var of the user's stands for, and what a run without it has.
BUILT_IN = {"load_from": None, "resume_from": None, "test": None, PROCESSES: 1}
CODE_KEYS = {"script": "script", "commit": "commit", "diff": "uncommitted changes"}


def vars_of(start: Start) -> dict[str, Any]:
    flags = {k: v for k, v in start["flags"].items() if k not in NO_SETTINGS}
    if flags.get("overfit") is None:  # Any other value is that of a var.
        flags.pop("overfit", None)
    return flags


def settings_of(start: Start) -> dict[str, Any]:
    """What stays the same from the first start of an ordinary run to its last."""
    own = {"seed": start["flags"].get("seed"), PROCESSES: start.get(PROCESSES, 1)}
    return vars_of(start) | own


def is_own_file(start: Start, flag: str) -> bool:
    """Whether the flag names a checkpoint in the run's work folder."""
    home = os.path.normpath(str(start["flags"].get("work_dir")))
    parent = os.path.normpath(os.path.dirname(str(start["flags"][flag])))
    ends = [f"/{path}" for path in (parent, home, home.removesuffix("/test"))]
    return any(ends[0].endswith(end) or end.endswith(ends[0]) for end in ends[1:])


@dataclass(frozen=True)
class Run:
    """A work folder, as its training tells of it and, with `tested`, its test."""

    folder: WorkFolder
    tested: bool = False
    differences: dict[str, Any] = field(default_factory=dict, compare=False)
    over: tuple[str, ...] = ()  # the vars that are averaged over, as the seed is

    @property
    def path(self) -> Path:
        return self.folder.path

    @property
    def job(self) -> WorkFolder:
        return self.folder.test if self.tested else self.folder

    @cached_property
    def starts(self) -> list[Start]:
        """A test of the folder's own checkpoint belongs to the run that trained it."""
        tests = self.job.starts[-1:] if self.tested else []
        is_foreign = any(
            t["flags"].get("test") and not is_own_file(t, "test") for t in tests
        )
        is_own = self.folder.has_trained and not is_foreign
        return (self.folder if is_own else self.job).starts

    @property
    def seed(self) -> Any:
        return self.starts[-1]["flags"].get("seed") if self.starts else None

    @property
    def averaged_values(self) -> list[Any]:
        flags = self.starts[-1]["flags"] if self.starts else {}
        return [flags.get(name) for name in self.over]

    @property
    def repetition(self) -> list[Any]:
        """What tells this run from the others that it is averaged with."""
        return [*self.averaged_values, self.seed]

    @cached_property
    def script(self) -> PurePath:
        command = self.starts[-1].get("command") or [""]
        return PurePath(os.path.normpath(command[0]))

    @property
    def experiment(self) -> str:
        """The name that `render` gave the script's folder."""
        is_rendered = self.script.name == "train.py"
        name = self.script.parent.name if is_rendered else self.script.stem
        return name.strip(".") or str(self.path.parent)

    @cached_property
    def values(self) -> dict[str, Any]:
        if not self.starts:
            return {}
        last = self.starts[-1]
        values = BUILT_IN | {PROCESSES: last.get(PROCESSES, 1)}
        for start in self.starts:  # Where the weights came from holds from then on.
            flags = start["flags"]
            if flags.get("load_from"):
                values["load_from"] = flags["load_from"]
            if flags.get("resume_from") and not is_own_file(start, "resume_from"):
                values["resume_from"] = flags["resume_from"]
        if self.tested:
            for start in self.job.starts[-1:]:
                if file := start["flags"].get("test"):
                    is_own = is_own_file(start, "test")
                    values["test"] = os.path.basename(file) if is_own else file
        values = self.differences | values | vars_of(last)
        return {name: value for name, value in values.items() if name not in self.over}

    @property
    def is_plain(self) -> bool:
        return bool(self.folder.plain_ending)

    @cached_property
    def spec_settings(self) -> Settings:
        return spec_settings(self.starts[-1]) if self.starts else {}

    def code(self, key: str) -> frozenset[str]:
        """What its starts had for one of `CODE_KEYS`. Not every start has a diff."""
        return frozenset(
            str(start.get(key) or (key == "diff" and bool(start.get("dirty"))))
            for start in self.starts
        )
