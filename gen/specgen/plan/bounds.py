"""The schema's bounds, for the flags that stand where a value would."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from specgen.basis.literals import literal
from specgen.language.nodes import Node, Variable
from specgen.language.schema import Schema, resolve

# Each keyword's comparison, and its words.
LIMITS = {
    "minimum": (">=", "at least"),
    "exclusiveMinimum": (">", "above"),
    "maximum": ("<=", "at most"),
    "exclusiveMaximum": ("<", "below"),
}


@dataclass(frozen=True)
class Bound:
    broken: str
    message: str


def demands(subject: str, rules: Schema) -> Iterator[tuple[str, str]]:
    """Conditions that must hold, so that NaN fails them, each with its words."""
    for keyword, (sign, words) in LIMITS.items():
        if keyword in rules:
            yield f"{subject} {sign} {rules[keyword]}", f"{words} {rules[keyword]}"
    if choices := [choice for choice in rules.get("enum", ()) if choice is not None]:
        yield f"{subject} in {literal(choices)}", f"one of {', '.join(map(str, choices))}"


def demands_on(flag: str, node: Node, default: Node) -> Iterator[tuple[str, str]]:
    rules = node.rules
    if not node.is_variable:  # Only a count with its unit has bounds among such texts.
        if (
            re.fullmatch(r"[\d.]+ ?(epoch|iter|minute)\w*", str(node.value))
            and "pattern" in rules
        ):
            bound = (
                {"minimum": 0} if rules.get("minimum") == 0 else {"exclusiveMinimum": 0}
            )
            yield from demands(flag, bound)
    elif isinstance(default.value, list):
        for condition, words in demands(
            "item", resolve(rules.get("items", {}), Node(0))
        ):
            yield f"all({condition} for item in {flag})", f"{words} throughout"
        for keyword, sign, words in (
            ("minItems", ">=", "least"),
            ("maxItems", "<=", "most"),
        ):
            if keyword in rules:
                yield f"len({flag}) {sign} {rules[keyword]}", f"at {words} {rules[keyword]} values"
    elif isinstance(default.value, (int, float)) or "enum" in rules:
        yield from demands(flag, rules)


def plan_bounds(spec: Node) -> list[Bound]:
    by_flag: dict[str, dict[str, str]] = {}
    for node in spec.walk():
        if node is spec["checkpoint.keep"]:  # As in mmcv, 0 or less keeps all.
            continue
        names = [part.name for part in node.parts if isinstance(part, Variable)]
        if node.rules and len(names) == 1:
            found = demands_on(f"args.{names[0]}", node, spec["vars"][names[0]])
            by_flag.setdefault(names[0], {}).update(found)
    return [
        Bound(
            f"not ({' and '.join(own)})",
            literal(f"--{name.replace('_', '-')} must be {' and '.join(own.values())}"),
        )
        for name, own in sorted(by_flag.items())
        if own
    ]
