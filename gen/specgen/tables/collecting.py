"""One row for each setting, with the mean and the spread over its seeds."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path

from specgen.basis.metric_names import direction
from specgen.language.diagnostics import Problem, SpecError, did_you_mean, listing
from specgen.output.discover import Paths, as_paths
from specgen.runs.folders import WorkFolder, find_work_folders
from specgen.runs.grouping import Group, differing, group_runs, sort_key
from specgen.runs.labels import (
    doubts_about,
    doubts_about_tests,
    labels_of,
    unequal_repetitions,
    unshown_differences,
)
from specgen.runs.settings import Run, vars_of
from specgen.tables.evaluations import (
    Scores,
    best_scores,
    last_scores,
    logged_scores,
    watched_metric,
)
from specgen.tables.formats import FORMATS
from specgen.tables.table import LeftOut, Row, Score, Table

EVALUATIONS = ("last", "best", "test")
RULES = ("greater", "less")
STATES = {"running": "running, or killed", None: "has not begun, or was killed early"}
RULE_HINT = "give `--rule greater` or `--rule less`, or name another metric first"


class Results(Table):
    def text(self, format: str = "table") -> str:
        """As `table`, `markdown`, `csv`, `latex` or `json`."""
        if format not in FORMATS:
            raise ValueError(f"`format` must be one of {listing(FORMATS)}")
        return FORMATS[format](self)


def why_unusable(run: Run) -> str | None:
    if not (run.tested or run.folder.has_trained):
        return "only tested; see `--evaluation test`"
    if run.folder.has_trained and run.folder.state != "finished":
        return STATES.get(run.folder.state, run.folder.state)
    if run.tested and run.job.state != "finished":
        return "its test has not finished" if run.job.state else "not tested"
    if not run.tested and run.starts and run.starts[-1]["flags"].get("no_validate"):
        return "last started with `--no-validate`"  # Its scores may be from midway.
    return None


def chosen_metrics(wanted: Sequence[str], found: Iterable[Scores]) -> list[str]:
    """By default all but those per class, which have a `/`."""
    names = list(dict.fromkeys(name for scores in found for name in scores))
    chosen = [] if wanted else [name for name in names if "/" not in name] or names
    for pattern in wanted:
        matches = [name for name in names if fnmatchcase(name, pattern)]
        if names and not (matches or pattern in names):
            hint = did_you_mean(pattern, names) or f"they have {listing(names[:30])}"
            raise SpecError(Problem(f"no finished run has `{pattern}`", help=hint))
        chosen += [pattern] if pattern in names else matches
    return list(dict.fromkeys(chosen))


def averaged_vars(over: Sequence[str], folders: list[WorkFolder]) -> tuple[str, ...]:
    jobs = (job for folder in folders for job in (folder, folder.test) if over)
    known = sorted({name for job in jobs for s in job.starts for name in vars_of(s)})
    names = [name.replace("-", "_") for name in over if name != "seed"]
    for name in names:
        if name not in known:
            hint = did_you_mean(name, known) or f"they have {listing(known) or 'none'}"
            raise SpecError(Problem(f"no run has a var `{name}`", help=hint))
    return tuple(dict.fromkeys(names))


def summarized(values: list[float]) -> Score:
    count = len(values)
    if not all(map(math.isfinite, values)):
        return Score(sum(values), math.nan if count > 1 else None)
    # Measured from the first, equal values have a spread of exactly 0.
    mean = values[0] + math.fsum(value - values[0] for value in values) / count
    spread = math.hypot(*(value - mean for value in values))
    return Score(mean, spread / math.sqrt(count - 1) if count > 1 else None)


def row_of(
    group: Group, scores: dict[Path, Scores], columns: list[str], metrics: list[str]
) -> Row:
    """A metric that some of its runs lack has no mean."""
    own = [scores[run.path] for run in group.runs]
    return Row(
        group.name,
        {name: group.values[name] for name in columns if name in group.values},
        {
            name: summarized([each[name] for each in own])
            for name in metrics
            if all(name in each for each in own)
        },
        [run.path for run in group.runs],
        [run.seed for run in group.runs],
    )


def rank(row: Row, metric: str, rule: str | None) -> float:
    """The better, the lower. A row without a finite score comes last."""
    mean = row.scores[metric].mean if metric in row.scores else math.nan
    if not math.isfinite(mean):
        return math.inf
    return mean if rule == "less" else -mean


def with_best_marked(rows: list[Row], metric: str, rule: str) -> list[Row]:
    best = min(rank(row, metric, rule) for row in rows)
    return [replace(r, is_best=rank(r, metric, rule) == best < math.inf) for r in rows]


def in_order(table: Results, name: str) -> list[Row]:
    if name in table.metrics:
        rule = table.rule if name == table.metrics[0] else direction(name)
        return sorted(table.rows, key=lambda row: rank(row, name, rule))
    if name in table.columns:
        return sorted(table.rows, key=lambda r: sort_key(r.values.get(name)))
    if name == "experiment":
        return sorted(table.rows, key=lambda row: row.experiment)
    hint = f"it has {listing([*table.columns, *table.metrics])}"
    raise SpecError(Problem(f"the table has no `{name}` to sort by", help=hint))


def results(
    folders: Paths,
    *,
    metrics: Sequence[str] = (),
    evaluation: str | None = None,
    rule: str | None = None,
    sort: str | None = None,
    over: Sequence[str] = (),
) -> Results:
    """The finished runs at and below `folders`. `metrics` are names or patterns.

    `evaluation` is `last`, `best` or `test`; by default the last, or the test where
    nothing else is named or has run. `rule` says whether the first metric is better
    when `greater` or `less`, where its name does not tell. `over` has the vars to
    average over, as over the seed.
    """
    if evaluation not in (None, *EVALUATIONS) or rule not in (None, *RULES):
        raise ValueError(f"`evaluation` is one of {EVALUATIONS}, and `rule` of {RULES}")
    paths = as_paths(folders)
    found = find_work_folders(paths)
    names_tests = {folder.test.path for folder in found}.issuperset(paths)
    is_testing = names_tests or not any(folder.has_trained for folder in found)
    evaluation = evaluation or ("test" if is_testing else "last")
    averaged = averaged_vars([over] if isinstance(over, str) else over, found)
    runs = [Run(folder, evaluation == "test", over=averaged) for folder in found]
    reasons = {run.path: reason for run in runs if (reason := why_unusable(run))}
    runs = [run for run in runs if run.path not in reasons]

    scores = {run.path: last_scores(run.job) for run in runs}
    logs = {r.path: logged_scores(r.job) for r in runs if evaluation == "best"}
    logged = (each for log in logs.values() for each in log)
    wanted = [metrics] if isinstance(metrics, str) else metrics
    names = chosen_metrics(wanted, [*scores.values(), *logged])
    watched, own_rule = (runs and watched_metric(runs[0].folder)) or (None, None)
    if not wanted:
        names.sort(key=lambda name: name != watched)
    if names and not rule:
        rule = own_rule if names[0] == watched else direction(names[0])
    if logs and names:
        if not rule:
            message = f"the name `{names[0]}` does not tell which evaluation is best"
            raise SpecError(Problem(message, help=RULE_HINT))
        scores = {path: best_scores(log, names[0], rule) for path, log in logs.items()}
    for path, own in scores.items():
        if own.keys().isdisjoint(names):
            reasons[path] = f"has no `{names[0]}`" if names else "has no scores"

    groups = group_runs([run for run in runs if run.path not in reasons])
    columns = differing(groups)
    warnings = [*unshown_differences(groups), *doubts_about_tests(groups)]
    if averaged:
        warnings += unequal_repetitions(groups)
    rows = [row_of(group, scores, columns, names) for group in groups]
    for group, row, label in zip(groups, rows, labels_of(groups), strict=True):
        reasons |= {a.path: f"the same run as `{b.path}`" for a, b in group.repeats}
        warnings += doubts_about(group, label)
        held = {name for path in row.runs for name in scores[path]}
        if partial := [name for name in names if name in held - row.scores.keys()]:
            warnings.append(f"only some runs of `{label}` have {listing(partial)}")
    if len(rows) > 1 and rule:
        rows = with_best_marked(rows, names[0], rule)
    elif len(rows) > 1:
        warnings.append(f"the name `{names[0]}` tells no best row: {RULE_HINT}")
    left_out = [LeftOut(f.path, reasons[f.path]) for f in found if f.path in reasons]
    table = Results(
        rows, columns, names, evaluation, rule, left_out, warnings, averaged
    )
    return replace(table, rows=in_order(table, sort)) if sort and rows else table
