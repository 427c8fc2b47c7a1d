"""What a rule is, and the complaints that many rules share."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from specgen.diagnostics import Problem
from specgen.nodes import Node
from specgen.traits import Traits

Problems = Iterator[Problem]
Check = Callable[[Node, Traits], Problems]
LENGTH = "epochs iters"
STEP = f"{LENGTH} forward optimizer optimizers"


@dataclass(frozen=True)
class Rule:
    check: Check
    reads: frozenset[str]


def rule(rules: list[Rule], reads: str) -> Callable[[Check], Check]:
    """Add a check to `rules`, with the top-level keys that it relies on."""

    def register(check: Check) -> Check:
        rules.append(Rule(check, frozenset(reads.split())))
        return check

    return register


def idle(section: Node, keys: str, reason: str, prefix: str = "") -> Problems:
    """Complain of keys that have no effect, unless they were inherited."""
    for key in keys.split():
        node = section[key]
        if node.written and not node.inherited:
            yield Problem(
                f"`{prefix}{key}` has no effect {reason}", node.where, "remove it"
            )


def conflict(
    message: str, first: Node, second: Node, hint: str | None = None
) -> Problem:
    if first.inherited and not second.inherited and second.where:
        first, second = second, first
    return Problem(
        message,
        first.where or second.where,
        hint,
        second.where if first.where else None,
    )
