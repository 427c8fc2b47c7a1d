"""Warm-ups and milestones that may lie past the end, where only the run can tell."""

from dataclasses import dataclass

from specgen.basis.code import Code
from specgen.basis.literals import literal
from specgen.basis.reaches import reaches
from specgen.basis.traits import Traits


@dataclass(frozen=True)
class Limit:
    key: str
    count: str
    length: str


def plan_limits(has: Traits, code: Code) -> list[Limit]:
    """It follows the plans of the schedules and of `freeze`, which name the counts."""
    limits = []
    for reach in reaches(has):
        if reach.needs_run:
            count = code.guarded[reach.key]
            if isinstance(reach.node.value, list):
                count = f"max({count}, default=0)"
            length = "epochs" if reach.unit == "epochs" else "max_iters"
            limits.append(Limit(literal(reach.key), count, f"progress.{length}"))
    return limits
