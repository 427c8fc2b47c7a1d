"""Which runs are one setting of one experiment, and differ only in their seeds or folds."""

import json
import os
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from specgen.runs.differences import with_differences
from specgen.runs.settings import BUILT_IN, CODE_KEYS, Run

T = TypeVar("T")


def split(items: Iterable[T], key: Callable[[T], Hashable]) -> list[list[T]]:
    parts: dict[Hashable, list[T]] = {}
    for item in items:
        parts.setdefault(key(item), []).append(item)
    return list(parts.values())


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
    """The same bytes; or a script that was rendered again for one folder of runs."""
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
    if len({str(run.repetition) for run in runs}) < len(runs):
        parts = split(runs, lambda r: (r.path.parent, *map(r.code, CODE_KEYS)))
    for part in parts:
        in_order = sorted(part, key=lambda run: str(run.starts[-1].get("time")))
        latest = {str(run.repetition): run for run in in_order}
        pairs = [(run, latest[str(run.repetition)]) for run in part]
        repeats = [(run, later) for run, later in pairs if run is not later]
        kept = sorted(latest.values(), key=lambda run: sort_key(run.repetition))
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
    for up in ("..", "."):  # The parent folder, where that is enough.
        uses = Counter((group.name, as_key(group.values)) for group in groups)
        groups = [
            (
                replace(g, name=os.path.normpath(g.runs[0].path / up))
                if uses[g.name, as_key(g.values)] > 1
                else g
            )
            for g in groups
        ]
    return groups


def group_runs(runs: Sequence[Run]) -> list[Group]:
    """In the order of their names and values. A run without a record stays alone."""
    runs = with_differences(runs)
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
