"""The runs below a folder as curves: one for each setting, with a band over its seeds."""

from dataclasses import dataclass, field
from pathlib import Path

from specgen.plots.logs import Series, read_run
from specgen.runs.folders import WorkFolder, below
from specgen.runs.grouping import Group, group_runs
from specgen.runs.labels import doubts_about, labels_of
from specgen.runs.settings import Run
from specgen.tables.collecting import summarized

Log = dict[tuple[str, str], Series]  # by mode and name


@dataclass
class Curves:
    """By label: the means, and the sample standard deviations where there are any."""

    means: dict[str, Log] = field(default_factory=dict)
    spreads: dict[str, Log] = field(default_factory=dict)
    empty: list[Path] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def runs_below(path: Path) -> list[WorkFolder]:
    """Empty for a single run."""
    folders = [Path(each) for each in below(str(path), set())] if path.is_dir() else []
    return [] if folders == [path] else list(map(WorkFolder, folders))


def averaged(logs: list[Log]) -> tuple[Log, Log]:
    """Where all the runs have a value, so that no curve jumps as one of them ends."""
    means: Log = {}
    spreads: Log = {}
    for key, first in logs[0].items():
        for step in first:
            if all(step in log.get(key, ()) for log in logs):
                score = summarized([log[key][step] for log in logs])
                means.setdefault(key, {})[step] = score.mean
                if score.std is not None:
                    spreads.setdefault(key, {})[step] = score.std
    return means, spreads


def furthest(group: Group) -> list[Run]:
    """Its finished runs; without any, those that may still; and failed ones last."""
    finished = [run for run in group.runs if run.folder.state == "finished"]
    going = [run for run in group.runs if run.folder.state != "failed"]
    return finished or going or group.runs


def curves_of(folders: list[WorkFolder]) -> Curves:
    logs = {
        folder.path: read_run(folder.path)
        for folder in folders
        if (folder.path / "train.log.json").exists()
    }
    curves = Curves(empty=[f.path for f in folders if not logs.get(f.path)])
    groups = group_runs([Run(folder) for folder in folders if logs.get(folder.path)])
    for group, label in zip(groups, labels_of(groups), strict=True):
        runs = furthest(group)
        curves.warnings += doubts_about(Group(group.name, runs), label)
        curves.warnings += [
            f"left out `{run.path}`: {run.folder.state or 'unfinished'}"
            for run in group.runs
            if run not in runs
        ]
        curves.warnings += [
            f"left out `{run.path}`: the same run as `{later.path}`"
            for run, later in group.repeats
        ]
        has_failed = runs[0].folder.state == "failed"
        label += f" (n={len(runs)}, failed)" if has_failed else f" (n={len(runs)})"
        curves.means[label], curves.spreads[label] = averaged(
            [logs[run.path] for run in runs]
        )
    return curves
