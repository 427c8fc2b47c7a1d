"""The `precise_bn` hook: measuring BatchNorm's statistics again."""

from dataclasses import dataclass

from specgen.basis.code import Code
from specgen.basis.rule import Problems, conflict, rule
from specgen.basis.traits import Traits
from specgen.language.nodes import Node


@rule
def statistics_can_be_measured(spec: Node, traits: Traits) -> Problems:
    obstacles = {
        "iters": spec["iters"].exists,
        "optimizers": traits.several_optimizers,
        "forward": traits.steps_itself,
        "dist.mode": traits.mode in ("dp", "fsdp"),
        "data.split": spec["data.split"].exists,
        "data.reseed": spec["data.reseed"].exists,
    }
    for hook in traits.hooks("precise_bn"):
        for key in filter(obstacles.get, obstacles):
            yield conflict(f"`precise_bn` cannot go with this `{key}`", hook, spec[key])


@dataclass(frozen=True)
class PreciseBn:
    samples: str
    interval: str


def plan_precise_bn(has: Traits, code: Code) -> PreciseBn | None:
    for hook in has.hooks("precise_bn"):
        return PreciseBn(
            samples=code.hook_option(hook, "precise_bn", "samples"),
            interval=code.hook_option(hook, "precise_bn", "interval"),
        )
    return None
