"""Rules between keys, which the schema cannot express."""

from specgen.diagnostics import Problem
from specgen.nodes import Node
from specgen.rules import devices, evaluation, structure, training
from specgen.traits import Traits

RULES = [*structure.RULES, *training.RULES, *devices.RULES, *evaluation.RULES]


def check_rules(spec: Node, broken: set[str]) -> list[Problem]:
    """A rule is skipped if a key that it reads has a mistake of its own."""
    traits = Traits(spec)
    usable = [rule for rule in RULES if not broken & rule.reads]
    return [problem for rule in usable for problem in rule.check(spec, traits)]
