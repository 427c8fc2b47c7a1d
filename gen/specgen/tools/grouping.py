"""Which runs are one setting of one experiment, and differ in their seeds alone."""

import json
import os
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path, PurePath
from typing import Any, TypeVar

from specgen.tools.work_folders import Start, WorkFolder

T = TypeVar("T")
# Flags that say where or what a start runs. Those that name a file are settled apart.
NO_SETTINGS = frozenset(
    {"work_dir", "seed", "device", "smoke", "no_validate", "export"}
    | {"resume_from", "load_from", "test"}
)
PROCESSES = "world_size"
# What no var of the user's stands for, and what a run without it has.
BUILT_IN = {"load_from": None, "resume_from": None, "test": None, PROCESSES: 1}
CODE_KEYS = {"script": "script", "commit": "commit", "diff": "uncommitted changes"}


def split(items: Iterable[T], key: Callable[[T], Hashable]) -> list[list[T]]:
    parts: dict[Hashable, list[T]] = {}
    for item in items:
        parts.setdefault(key(item), []).append(item)
    return list(parts.values())


def vars_of(start: Start) -> dict[str, Any]:
    return {k: v for k, v in start["flags"].items() if k not in NO_SETTINGS}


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

    @property
    def path(self) -> Path:
        return self.folder.path

    @property
    def job(self) -> WorkFolder:
        return self.folder.test if self.tested else self.folder

    @cached_property
    def starts(self) -> list[Start]:
        """A test of a trained run need not have been given the run's flags."""
        return (self.folder if self.folder.has_trained else self.job).starts

    @property
    def seed(self) -> Any:
        return self.starts[-1]["flags"].get("seed") if self.starts else None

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
        for start in self.job.starts[-1:] if self.tested else ():
            if file := start["flags"].get("test"):
                is_own = is_own_file(start, "test")
                values["test"] = os.path.basename(file) if is_own else file
        return values | vars_of(last)

    def code(self, key: str) -> frozenset[str]:
        """What its starts had for one of `CODE_KEYS`. A lean script keeps no diff."""
        return frozenset(
            str(start.get(key) or (key == "diff" and bool(start.get("dirty"))))
            for start in self.starts
        )


@dataclass(frozen=True)
class Group:
    """Runs that may be averaged. `repeats` have the seed of a later one of them."""

    name: str
    runs: list[Run]
    repeats: list[tuple[Run, Run]] = field(default_factory=list)

    @property
    def values(self) -> dict[str, Any]:
        return self.runs[0].values


def is_same_script(first: Run, second: Run) -> bool:
    """The same bytes; or a script that was rendered anew for one folder of runs."""
    if first.starts[-1].get("script") == second.starts[-1].get("script"):
        return True
    short, long = sorted((first.script.parts, second.script.parts), key=len)
    is_named = len(short) > 1 or first.script.name != "train.py"
    is_beside = first.path.absolute().parent == second.path.absolute().parent
    return is_named and is_beside and long[-len(short) :] == short


def by_experiment(runs: list[Run]) -> list[list[Run]]:
    found: list[list[Run]] = []
    for same in split(runs, lambda run: str(run.starts[-1].get("script"))):
        for earlier in found:
            if all(is_same_script(run, earlier[0]) for run in same):
                earlier += same
                break
        else:
            found.append(same)
    return found


def seed_by_seed(runs: list[Run]) -> Iterator[Group]:
    """A seed that comes twice shows two sets of runs, or else a run that was repeated."""
    parts = [runs]
    if len({run.seed for run in runs}) < len(runs):
        parts = split(runs, lambda r: (r.path.parent, *map(r.code, CODE_KEYS)))
    for part in parts:
        in_order = sorted(part, key=lambda run: str(run.starts[-1].get("time")))
        latest = {run.seed: run for run in in_order}
        repeats = [(r, latest[r.seed]) for r in part if r is not latest[r.seed]]
        kept = sorted(latest.values(), key=lambda run: sort_key(run.seed))
        yield Group(kept[0].experiment, kept, repeats)


def sort_key(value: Any) -> tuple[int, Any]:
    """Orders values of any mix of types, numbers by their size."""
    if isinstance(value, list):
        return 3, [sort_key(item) for item in value]
    if isinstance(value, (int, float)):
        return 1, value
    return (0, 0) if value is None else (2, str(value))


def as_key(values: dict[str, Any]) -> str:
    return json.dumps(values, sort_keys=True)


def told_apart(groups: list[Group]) -> list[Group]:
    """Those that would look alike are named after their folders."""
    for renamed in (
        lambda group: str(group.runs[0].path.parent),
        lambda group: str(group.runs[0].path),
    ):
        uses = Counter((group.name, as_key(group.values)) for group in groups)
        groups = [
            replace(g, name=renamed(g)) if uses[g.name, as_key(g.values)] > 1 else g
            for g in groups
        ]
    return groups


def group_runs(runs: Sequence[Run]) -> list[Group]:
    """In the order of their names and values. A run without a record stays alone."""
    groups = [Group(str(run.path), [run]) for run in runs if not run.starts]
    recorded = (run for run in runs if run.starts)
    for setting in split(recorded, lambda run: as_key(run.values)):
        for experiment in by_experiment(setting):
            groups += seed_by_seed(experiment)
    groups = told_apart(groups)
    names = differing(groups)
    return sorted(
        groups, key=lambda g: (g.name, [sort_key(g.values.get(n)) for n in names])
    )


def differing(groups: Sequence[Group]) -> list[str]:
    """The names that have more than one value among the groups that have them."""
    seen: dict[str, set[str]] = {}
    for group in groups:
        for name, value in group.values.items():
            seen.setdefault(name, set()).add(json.dumps(value))
    recorded = [group for group in groups if group.values]
    for same in split(recorded, lambda group: group.name):
        # A var that only some runs of an experiment had tells them apart too.
        names = [group.values.keys() for group in same]
        for name in set().union(*names):
            seen[name] |= {"" for own in names if name not in own}
    found = [name for name, values in seen.items() if len(values) > 1]
    return sorted(found, key=lambda name: (name in BUILT_IN, name))


def value_text(value: Any) -> str:
    """Text is quoted only where it could not be read otherwise."""
    is_text = isinstance(value, str)
    if is_text and value and value.isprintable() and value == value.strip():
        return str(value)
    text = json.dumps(value, ensure_ascii=False)
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def labels_of(groups: Sequence[Group]) -> list[str]:
    """For each group, what tells it from the others."""
    names, has_several = differing(groups), len({g.name for g in groups}) > 1
    return [
        ", ".join(
            [value_text(group.name)] * has_several
            + [f"{n}={value_text(group.values[n])}" for n in names if n in group.values]
        )
        or value_text(group.name)
        for group in groups
    ]


def doubts_about(group: Group, label: str) -> Iterator[str]:
    """What speaks against reading the group as one setting with several seeds."""
    changed = [
        words
        for key, words in CODE_KEYS.items()
        if len({run.code(key) for run in group.runs}) > 1
    ]
    if changed:
        yield f"the runs of `{label}` differ in code: {', '.join(changed)}"
    for run in group.runs if not changed else ():
        if changed := [w for key, w in CODE_KEYS.items() if len(run.code(key)) > 1]:
            yield f"the code changed between the starts of `{label}`: {', '.join(changed)}"
            break
    for run in (run for run in group.runs if len(run.starts) > 1):
        earlier = [vars_of(start) for start in run.starts[:-1]]
        for name, value in vars_of(run.starts[-1]).items():
            if others := [
                own[name] for own in earlier if own.get(name, value) != value
            ]:
                was, now = value_text(others[-1]), value_text(value)
                yield f"`{run.path}` was started with {name}={was}, and later with {now}"
