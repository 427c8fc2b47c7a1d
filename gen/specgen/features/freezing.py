"""Which parameters stay as they are, and for how long."""

from dataclasses import dataclass, field

from specgen.basis.code import Code
from specgen.basis.switches import Switches
from specgen.language.nodes import Node


@dataclass(frozen=True)
class Lasting:
    patterns: str
    in_eval: bool = False


@dataclass(frozen=True)
class Freezing:
    lasting: list[Lasting] = field(default_factory=list)
    passing: list[str] = field(default_factory=list)  # the rules of a Freezer


def plan_freezing(has: Switches, code: Code) -> Freezing:
    node = has.spec["freeze"]
    freezing = Freezing()
    if not has.freeze:
        return freezing
    if not has.freeze_rules:
        return Freezing([Lasting(code.value("freeze"))])
    if plain := [item for item in node if not item.items()]:
        freezing.lasting.append(Lasting(code.value("freeze", node=Node(plain))))
    for number, rule in enumerate(has.freeze_rules, 1):
        key = f"freeze.{number}"
        in_eval = rule["eval"].value
        stem = "FROZEN" if number == 1 else f"FROZEN_{number}"
        patterns = code.value(f"{key}.names", stem, rule["names"])
        code.note(f"{key}.eval", rule["eval"])
        if not rule["until"]:
            freezing.lasting.append(Lasting(patterns, in_eval))
            continue
        until = code.interval(f"{key}.until", f"{stem}_UNTIL", rule["until"])
        code.note(f"{key}.unit", Node(until.unit))
        counter = '"epoch"' if until.unit == "epochs" else '"iteration"'
        mode = ", in_eval=True" if in_eval else ""
        freezing.passing.append(f"Frozen({patterns}, {counter}, {until.count}{mode})")
    return freezing
