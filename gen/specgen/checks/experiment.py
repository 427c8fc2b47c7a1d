"""From a file to a checked spec: load, merge, put in vars, validate."""

import os
from dataclasses import dataclass
from pathlib import Path

from specgen.checks.rules import check_rules
from specgen.checks.sweeps import Values, check_sweep
from specgen.checks.validation import validate
from specgen.language.diagnostics import Problem, SpecError
from specgen.language.inherit import ReadText, inherit
from specgen.language.nodes import MISTAKE, Node
from specgen.language.schema import Spec
from specgen.language.sources import read_text
from specgen.language.variables import apply_variables


@dataclass(frozen=True)
class Experiment:
    """A valid spec, with everything inherited and all defaults filled in."""

    path: Path
    spec: Node
    files: tuple[Path, ...]  # the spec's bases, then the spec, as real paths
    sweep: tuple[Values, ...] = ()  # the values that `sweep` sets in each run

    @property
    def name(self) -> str:
        return str(self.spec["name"].value)


def load_experiment(
    path: str | os.PathLike[str], read: ReadText = read_text
) -> Experiment:
    """Raises one SpecError with all the mistakes that can be told apart."""
    path = Path(path)
    problems: list[Problem] = []
    try:
        merged, files = inherit(path, problems, read)
    except SpecError as error:
        raise SpecError(*problems, *error.problems) from None
    if not merged["name"]:
        merged = merged.holding(merged.value | {"name": Node(path.stem)})
    found_before = len(problems)
    spec = apply_variables(merged, problems)
    has_bad_vars = len(problems) > found_before
    spec = validate(spec, problems)
    if has_bad_vars:
        spec = spec.holding(spec.value | {"vars": MISTAKE})
    if spec is not MISTAKE:
        spec = Spec(**vars(spec))
    problems += check_rules(spec)
    # A run is the spec with other values, so the spec has to be right first.
    runs = check_sweep(spec, problems) if not problems and spec["sweep"] else []
    if problems:
        raise SpecError(*problems)
    return Experiment(path, spec, tuple(files), tuple(runs))
