"""The `ema` hook: a moving average of the weights."""

from dataclasses import dataclass

from specgen.basis.code import Code
from specgen.basis.rule import Problems, idle, rule
from specgen.basis.traits import Traits
from specgen.language.nodes import Node


@rule
def the_average_has_one_start(_: Node, traits: Traits) -> Problems:
    for hook in traits.hooks("ema"):
        if hook["ramp"]:
            yield from idle(hook, "warm_up", "beside `ramp`")
        else:
            yield from idle(hook, "gamma", "without `ramp`")


@dataclass(frozen=True)
class Ema:
    rate: str  # the weight of the new value, after so many `updates`
    is_spaced: bool  # whether that may be 0
    averages_buffers: bool


def curve_and_options(hook: Node) -> tuple[str, list[str]]:
    if not any(hook[name].written for name in ("momentum", "warm_up", "ramp")):
        return "quickly_falling_rate", ["momentum"]
    if not hook["ramp"]:
        return "warmed_rate", ["momentum", "warm_up"]
    is_exponential = hook["ramp"].value == "exp"
    return "fading_rate" if is_exponential else "falling_rate", ["momentum", "gamma"]


def plan_ema(has: Traits, code: Code) -> Ema | None:
    if not has.hooks("ema"):
        return None
    (hook,) = has.hooks("ema")
    curve, names = curve_and_options(hook)
    options = [code.hook_option(hook, "ema", name) for name in names]
    rate = f"{curve}({', '.join(options)}, updates)"
    spacing = [name for name in ("interval", "copies") if hook[name].written]
    if spacing:
        given = [f"{name}={code.hook_option(hook, 'ema', name)}" for name in spacing]
        curve = f"partial({curve}, {', '.join(options)})"
        rate = f"spaced_rate({curve}, updates, {', '.join(given)})"
    return Ema(rate, bool(spacing), bool(hook["buffers"].value))
