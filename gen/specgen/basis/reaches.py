"""How far into a run its warm-ups, milestones and frozen stretches reach."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from specgen.basis.traits import Traits, unit_of
from specgen.language.nodes import Node


@dataclass(frozen=True)
class Reach:
    key: str
    node: Node
    unit: str  # `epochs` or `iters`
    length: Node  # of the run in that unit, where the spec gives it

    @property
    def needs_run(self) -> bool:
        """Whether the data or a flag decides if it is reached."""
        return not self.length or bool(self.node.variables() or self.length.variables())

    @property
    def count(self) -> int:
        return max((int(item.value) for item in self.node), default=0)


def schedules_in_use(traits: Traits) -> Iterator[tuple[str, Node]]:
    for key in ("lr_schedule", "momentum_schedule"):
        named = traits.spec["optimizers"].items()
        yield from ((f"optimizers.{name}.{key}", node[key]) for name, node in named)
        if not named or not all(node[key] for _, node in named):
            yield key, traits.spec[key]


def reaches(traits: Traits) -> Iterator[Reach]:
    for number, rule in enumerate(traits.freeze_rules if traits.trains else (), 1):
        if (until := rule["until"]) and (traits.by_epoch or unit_of(until) == "iters"):
            count = until.holding(int(re.split(r"\D", str(until.value))[0]))
            unit = unit_of(until)
            yield Reach(f"freeze.{number}.until", count, unit, traits.spec[unit])
    if not traits.trains:
        return
    for key, node in schedules_in_use(traits):
        if node.is_call or not node["policy"]:
            continue
        if node["warmup"]:
            unit = "epochs" if node["warmup_by_epoch"].value else "iters"
            if unit == "iters" or traits.by_epoch:
                yield Reach(
                    f"{key}.warmup_iters",
                    node["warmup_iters"],
                    unit,
                    traits.spec[unit],
                )
        if node["policy"].value == "step":
            by_epoch = traits.by_epoch and node["by_epoch"].value is not False
            unit = "epochs" if by_epoch else "iters"
            yield Reach(f"{key}.step", node["step"], unit, traits.spec[unit])
