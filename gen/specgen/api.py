"""Rendering, checking and validating, as the package offers them."""

import json
from pathlib import Path
from typing import Any

from specgen.checks.doubts import doubts
from specgen.checks.experiment import load_experiment
from specgen.language.diagnostics import Problem
from specgen.language.schema import schema_text
from specgen.output.batch import render_all, render_spec
from specgen.output.discover import AnyPath, Paths, all_or_errors, attempt, find_specs
from specgen.output.drift import Drift, drift_of, orphans
from specgen.output.folder_update import Outcome
from specgen.output.write import update_output


def render(spec: AnyPath) -> dict[str, str]:
    """The text of `train.py` and any further file, by name. Writes nothing."""
    return render_spec(Path(spec)).files


def render_into(
    specs: Paths,
    output: AnyPath,
    *,
    force: bool = False,
    prune: bool = False,
    merge: bool = False,
    jobs: int = 1,
) -> list[Outcome]:
    """Write `output/<name>/` for each spec: either all of them or none.

    Edits that `edits.patch` records are kept, and with `merge` new ones too. A file
    that is left with conflict markers has the outcome `conflict`.
    """
    rendered = render_all(find_specs(specs, Path(output)), jobs)
    return update_output(rendered, Path(output), force, prune, merge)


def check(specs: Paths, output: AnyPath, *, jobs: int = 1) -> list[Drift]:
    """The files in `output` that are not what the specs render to. Writes nothing."""
    folder = Path(output)
    rendered = render_all(find_specs(specs, folder), jobs)
    groups = [drift_of(each, folder / each.name) for each in rendered]
    return [
        d for group in [*groups, *orphans(rendered, folder).values()] for d in group
    ]


def validate(specs: Paths, *, imports: bool = False) -> list[Path]:
    """The specs that were checked. With `imports`, this imports the user's modules."""
    results = [attempt(load_experiment, file) for file in find_specs(specs)]
    if imports:
        from specgen.review.targets import check_targets

        results = check_targets(results)
    return [experiment.path for experiment in all_or_errors(results)]


def warnings_for(specs: Paths, output: AnyPath | None = None) -> list[Problem]:
    """What valid specs say that their authors probably did not mean."""
    files = find_specs(specs, Path(output) if output else None)
    experiments = all_or_errors(attempt(load_experiment, file) for file in files)
    return list(dict.fromkeys(p for each in experiments for p in doubts(each.spec)))


def json_schema() -> dict[str, Any]:
    """The JSON Schema of a spec."""
    return dict(json.loads(schema_text()))
