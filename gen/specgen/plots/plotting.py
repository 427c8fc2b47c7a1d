"""Choosing what to show of several runs."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path

from specgen.language.diagnostics import Problem, SpecError, did_you_mean, listing
from specgen.output.discover import AnyPath, Paths, as_paths
from specgen.plots.bands import curves_of, runs_below
from specgen.plots.figures import draw
from specgen.plots.logs import Series, read_run

MOST_LOSSES = 6
MOST_METRICS = 6
NOT_METRICS = ("lr", "momentum", "time", "data_time", "memory")
Key = tuple[str, str]  # the mode and the name


@dataclass(frozen=True)
class Plot:
    """The titles of the panels, those that `keys` could add, and runs without a line."""

    shown: list[str]
    others: list[str]
    empty: list[Path]
    warnings: list[str] = field(default_factory=list)  # about the runs of a sweep


def labels_of(runs: list[Path]) -> list[str]:
    """The shortest ends of the paths that tell the runs apart."""
    paths = [Path(os.path.abspath(run)) for run in runs]
    parts = [(p.parent if p.name == "train.log.json" else p).parts for p in paths]
    for length in range(1, max(map(len, parts), default=1) + 1):
        labels = [str(Path(*each[-length:])) for each in parts]
        if len(set(labels)) == len(set(parts)):
            break
    return labels


def urgency(log: Iterable[Key]) -> dict[Key, tuple[int, int]]:
    """A run's first metric, its total loss, its other metrics, then the loss's terms."""
    scores = [k for k in log if k[0] == "val" and k[1].split(".")[0] not in NOT_METRICS]
    losses = [key for key in scores if "loss" in key[1].partition("/")[0]]
    metrics = [key for key in scores if key not in losses]
    metrics = [key for key in metrics if "/" not in key[1]] or metrics  # not per class
    ranks = {key: (2 if place else 0, place) for place, key in enumerate(metrics)}
    for place, key in enumerate(losses):
        ranks[key] = (1, 0) if key[1] == "loss" else (3, place)
    return ranks


def usual(keys: list[Key], logs: Sequence[Iterable[Key]]) -> list[Key]:
    """The losses with their total first, the learning rates, and each run's first metrics."""
    train = [key for key in keys if key[0] == "train"]
    losses = sorted((k for k in train if "loss" in k[1]), key=lambda k: k[1] != "loss")
    rates = [key for key in train if key[1].split(".")[0] == "lr"]
    ranked = sorted(
        (p for log in logs for p in urgency(log).items()), key=lambda p: p[1]
    )
    scores = list(dict(ranked))[:MOST_METRICS]
    return losses[:MOST_LOSSES] + rates + sorted(scores, key=lambda k: "loss" in k[1])


def title(key: Key) -> str:
    return key[1] if key[0] == "train" else " ".join(key)


def plot(runs: Paths, output: AnyPath, *, keys: Sequence[str] = ()) -> Plot:
    """Draw work folders or JSON logs into one image. `keys` are names or patterns.

    A folder above work folders gives a curve for each setting, with a band over seeds.
    """
    paths = as_paths(runs)
    sweeps = {path: runs_below(path) for path in paths}
    singles = [path for path in paths if not sweeps[path]]
    logs = [read_run(path) for path in singles]
    labels = labels_of(singles)
    empty = [path for path, log in zip(singles, logs, strict=True) if not log]
    folders = {os.path.realpath(f.path): f for found in sweeps.values() for f in found}
    curves = curves_of(list(folders.values()))
    logs = [*logs, *curves.means.values()]
    labels = [*labels, *curves.means]
    panels: dict[Key, dict[str, Series]] = {}
    for label, log in zip(labels, logs, strict=True):
        for (mode, name), points in log.items():
            if mode == "train" or name.split(".")[0] not in NOT_METRICS:
                panels.setdefault((mode, name), {})[label] = points
    chosen = [] if keys else usual(list(panels), logs)
    if panels:
        for pattern in keys:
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
            Problem(
                f"no loss, learning rate or metric is logged in {listing(paths)} yet"
            )
        )
    shown = {title(key): panels[key] for key in chosen}
    bands = {
        title(key): {
            label: own[key] for label, own in curves.spreads.items() if key in own
        }
        for key in chosen
    }
    draw(shown, list(dict.fromkeys(labels)), Path(output), bands)
    others = [title(key) for key in panels if key not in chosen]
    return Plot(list(shown), others, empty + curves.empty, curves.warnings)
