"""From the paths on a command line to experiments."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from specgen.diagnostics import Problem, SpecError
from specgen.experiment import Experiment, load_experiment


def specs_below(folder: Path, output: Path | None) -> Iterator[Path]:
    for parent, folders, files in os.walk(folder):
        visible = [name for name in sorted(folders) if name[0] not in "_."]
        folders[:] = [
            name for name in visible if Path(parent, name).resolve() != output
        ]
        for name in sorted(files):
            if name[0] not in "_." and name.lower().endswith((".yaml", ".yml")):
                yield Path(parent, name)


def load_experiments(
    paths: Iterable[Path], output: Path | None = None
) -> list[Experiment]:
    """A folder stands for the specs below it. Raises the mistakes of all at once."""
    problems, files = [], {}
    for path in paths:
        found = (
            list(specs_below(path, output and output.resolve()))
            if path.is_dir()
            else [path]
        )
        if not found:
            problems.append(Problem(f"there is no spec below `{path}`"))
        files |= {os.path.realpath(file): file for file in found}
    experiments = []
    for file in files.values():
        try:
            experiments.append(load_experiment(file))
        except SpecError as error:
            problems += error.problems
    if problems:
        raise SpecError(*problems)
    return experiments
