"""`data.val_sets`: validation sets beside `data.val`, each under its name."""

import re

from specgen.basis.code import Builder, Code
from specgen.basis.literals import literal
from specgen.basis.metric_names import direction
from specgen.basis.rule import Problems, conflict, rule
from specgen.basis.switches import Switches
from specgen.basis.traits import Traits
from specgen.features.datasets import datasets_call
from specgen.language.diagnostics import Problem
from specgen.language.nodes import Node


def plan_further_sets(has: Switches, code: Code) -> None:
    """Each set is built from the run's seed, as `data.val` is."""
    node = has.spec["data.val_sets"]
    entries = [
        f"{literal(name)}: seeded(lambda: {datasets_call(own, 'val', has, code)}),"
        for name, own in node.items()
    ]
    expression = f"{{{' '.join(entries)}}}"
    code.builder(Builder("build_val_sets", "data.val_sets", expression, "Any"), node)


def output_dir(has: Switches) -> str:
    """Where `evaluate` writes its files."""
    return "output_dir" if has.further_sets else "args.work_dir"


@rule
def further_sets_are_scored(spec: Node, traits: Traits) -> Problems:
    node = spec["data.val_sets"]
    if node and traits.trains and not traits.evaluates:
        message = "`data.val_sets` needs `data.val` and an `eval.type` beside it"
        yield conflict(message, node, spec["eval"])
    for name, own in node.items():
        if not re.fullmatch(r"[^\W\d][\w-]{0,99}", name):
            hint = "use letters, digits, `_` and `-`, and begin with a letter"
            yield Problem(f"`{name}` cannot be the name of a set", own.where, hint)
        elif direction(name):
            message = f"the set `{name}` would be taken for a metric in `{name}.loss`"
            yield Problem(message, own.where, "give it another name")
