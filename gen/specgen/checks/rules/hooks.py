"""Rules for the built-in hooks."""

from specgen.checks.rules.rule import Problems, conflict, idle, rule
from specgen.checks.traits import Traits, looks_like_stream
from specgen.language.diagnostics import Problem
from specgen.language.nodes import Node


@rule
def hooks_are_single(_: Node, traits: Traits) -> Problems:
    for kind in ("ema", "early_stopping", "profiler", "precise_bn", "set_epoch"):
        for extra in traits.hooks(kind)[1:]:
            yield conflict(
                f"a spec can have one `{kind}` hook", extra, traits.hooks(kind)[0]
            )


@rule
def visuals_have_outputs(_: Node, traits: Traits) -> Problems:
    if traits.forward == "supervised" and not traits.takes_turns:
        for name in (name for hook in traits.hooks("visual") for name in hook["names"]):
            if name.value not in ("inputs", "output", "targets"):
                yield Problem(
                    f"a supervised step has no output `{name.value}`",
                    name.place,
                    "it has `inputs`, `output` and `targets`",
                )


@rule
def the_average_has_one_start(_: Node, traits: Traits) -> Problems:
    for hook in traits.hooks("ema"):
        if hook["ramp"]:
            yield from idle(hook, "warm_up", "beside `ramp`")
        else:
            yield from idle(hook, "gamma", "without `ramp`")


@rule
def statistics_can_be_measured(spec: Node, traits: Traits) -> Problems:
    is_stream = any(map(looks_like_stream, spec["data.train"]))
    obstacles = {
        "iters": spec["iters"].exists,
        "optimizers": traits.several_optimizers,
        "forward": traits.steps_itself,
        "dist.mode": traits.mode in ("dp", "fsdp"),
        "data.train": is_stream,
        "data.split": spec["data.split"].exists,
        "data.reseed": spec["data.reseed"].exists,
    }
    for hook in traits.hooks("precise_bn"):
        for key in filter(obstacles.get, obstacles):
            yield conflict(f"`precise_bn` cannot go with this `{key}`", hook, spec[key])
