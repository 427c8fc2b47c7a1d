"""Rules between keys, which the schema cannot express."""

from contextlib import suppress

from specgen.checks.rules import (  # noqa: F401  Importing a module registers its rules.
    devices,
    evaluation,
    forms,
    handing_on,
    hooks,
    openmmlab,
    optimizers,
    schedules,
    slurm,
    step,
    structure,
    versions,
)
from specgen.checks.rules.rule import RULES
from specgen.checks.traits import Traits
from specgen.language.diagnostics import Problem
from specgen.language.nodes import Node, Unreliable


def check_rules(spec: Node) -> list[Problem]:
    """A rule ends where it comes upon a value that has a mistake of its own."""
    traits = Traits(spec)
    problems: list[Problem] = []
    for check in RULES:
        with suppress(Unreliable):
            problems += check(spec, traits)
    return problems
