"""What a rule is, and the complaints that many rules share."""

from collections.abc import Callable, Iterator

from specgen.basis.traits import Traits
from specgen.language.diagnostics import Problem
from specgen.language.nodes import Node

Problems = Iterator[Problem]
Check = Callable[[Node, Traits], Problems]
RULES: list[Check] = []


def rule(check: Check) -> Check:
    RULES.append(check)
    return check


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


def exclusive(first_key: str, second_key: str, here: Node, there: Node) -> Problem:
    return conflict(f"`{first_key}` and `{second_key}` exclude each other", here, there)
