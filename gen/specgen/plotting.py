"""Choosing what to show of several runs."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

from specgen.diagnostics import Problem, SpecError, did_you_mean, listing
from specgen.discover import AnyPath, Paths, as_paths
from specgen.figures import draw
from specgen.logs import Series, read_run

MOST_LOSSES = 6
MOST_METRICS = 6
NOT_METRICS = ("lr", "momentum", "time", "data_time", "memory")


@dataclass(frozen=True)
class Plot:
    """The titles of the panels, those that `keys` could add, and runs without a line."""

    shown: list[str]
    others: list[str]
    empty: list[Path]


def labels_of(runs: list[Path]) -> list[str]:
    """The shortest ends of the paths that tell the runs apart."""
    paths = [Path(os.path.abspath(run)) for run in runs]
    parts = [(p.parent if p.name == "train.log.json" else p).parts for p in paths]
    for length in range(1, max(map(len, parts)) + 1):
        labels = [str(Path(*each[-length:])) for each in parts]
        if len(set(labels)) == len(set(parts)):
            break
    return labels


def usual(keys: list[tuple[str, str]]) -> list[tuple[str, str]]:
    """The losses with their total first, the rates, and the first metrics."""
    train = [key for key in keys if key[0] == "train"]
    losses = sorted((k for k in train if "loss" in k[1]), key=lambda k: k[1] != "loss")
    rates = [key for key in train if key[1].split(".")[0] == "lr"]
    scores = [key for key in keys if key[0] == "val"]
    metrics = [key for key in scores if "/" not in key[1]] or scores  # not per class
    return losses[:MOST_LOSSES] + rates + metrics[:MOST_METRICS]


def title(key: tuple[str, str]) -> str:
    return key[1] if key[0] == "train" else " ".join(key)


def plot(runs: Paths, output: AnyPath, *, keys: Sequence[str] = ()) -> Plot:
    """Draw work folders or JSON logs into one picture. `keys` are names or patterns."""
    paths = as_paths(runs)
    logs, labels = [read_run(path) for path in paths], labels_of(paths)
    panels: dict[tuple[str, str], dict[str, Series]] = {}
    for label, log in zip(labels, logs, strict=True):
        for (mode, name), points in log.items():
            if mode == "train" or name.split(".")[0] not in NOT_METRICS:
                panels.setdefault((mode, name), {})[label] = points
    chosen = [] if keys else usual(list(panels))
    for pattern in keys if panels else ():
        found = [
            k
            for k in panels
            if pattern in (k[1], title(k)) or fnmatchcase(k[1], pattern)
        ]
        if not found:
            names = dict.fromkeys(name for _, name in panels)
            hint = did_you_mean(pattern, names) or f"they hold {listing(names)}"
            raise SpecError(Problem(f"the logs hold no `{pattern}`", help=hint))
        chosen += found
    if not chosen:
        raise SpecError(
            Problem(f"no loss, rate or metric is logged in {listing(paths)} yet")
        )
    shown = {title(key): panels[key] for key in chosen}
    draw(shown, list(dict.fromkeys(labels)), Path(output))
    empty = [path for path, log in zip(paths, logs, strict=True) if not log]
    return Plot(list(shown), [title(k) for k in panels if k not in chosen], empty)
