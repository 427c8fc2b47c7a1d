"""Rules between keys, which the schema cannot express."""

from contextlib import suppress

from specgen.basis.rule import RULES
from specgen.basis.traits import Traits

# Importing a module registers its rules.
from specgen.checks.rules import forms, structure, versions  # noqa: F401
from specgen.features import (  # noqa: F401
    balance,
    datasets,
    devices,
    ema,
    export,
    fsdp,
    further_sets,
    holdout,
    hooks,
    hub_detectors,
    losses,
    openmmlab,
    optimizers,
    precise_bn,
    recomputing,
    secrets,
    slurm,
    step,
    streams,
    weighing,
)
from specgen.features.evaluation import rules as evaluation_rules  # noqa: F401
from specgen.features.schedules import rules as schedule_rules  # noqa: F401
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
