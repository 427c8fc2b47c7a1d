"""What interrupts training, and when: evaluations and `val` phases."""

from dataclasses import dataclass

from specgen.checks.traits import Traits
from specgen.language.nodes import Node
from specgen.plan.code import Code
from specgen.plan.hooks import watcher
from specgen.plan.intervals import due, section_interval


@dataclass(frozen=True)
class Validation:
    evaluation_due: str
    best: str  # the metric and the rule of `best.pth`
    workflow: str
    comes_first: bool  # before any training


def start_count(start: Node) -> str:
    """`eval.start` without its unit, which is that of `eval.every`."""
    return str(start.value).split()[0]


def evaluation_due(traits: Traits, code: Code) -> str:
    every, start = section_interval("eval", traits, code), traits.spec["eval.start"]
    if not start:
        return due(every)
    counted = Node(f"{start_count(start)} {every.unit}", parts=start.parts)
    return due(every, code.interval("eval.start", "EVAL_START", counted).count)


def plan_validation(traits: Traits, code: Code) -> Validation:
    spec, condition, best, comes_first = traits.spec, "", "", False
    if traits.evaluates:
        condition = evaluation_due(traits, code)
        comes_first = start_count(spec["eval.start"]) == "0"
        if metric := spec["eval.save_best"]:
            best = watcher(
                "eval.save_best", "BEST", spec["eval"], [metric], traits, code
            )
    if not traits.val_phases:
        return Validation(condition, best, "", comes_first)
    opens_with_val = spec["workflow"].plain()[0][0] == "val"
    workflow = code.value("workflow")
    return Validation(condition, best, workflow, comes_first or opens_with_val)
