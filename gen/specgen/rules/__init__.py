"""Rules between keys, which the schema cannot express."""

from contextlib import suppress

from specgen.diagnostics import Problem
from specgen.nodes import Node, Unreliable
from specgen.rules import (  # noqa: F401  Importing a module registers its rules.
    devices,
    evaluation,
    hooks,
    openmmlab,
    optimizers,
    schedules,
    slurm,
    step,
    structure,
)
from specgen.rules.rule import RULES
from specgen.traits import Traits


def check_rules(spec: Node) -> list[Problem]:
    """A rule ends where it comes upon a value that has a mistake of its own."""
    traits = Traits(spec)
    problems: list[Problem] = []
    for check in RULES:
        with suppress(Unreliable):
            problems += check(spec, traits)
    return problems
