"""Rules for the built-in hooks."""

from specgen.checks.rules.rule import Problems, conflict, rule
from specgen.checks.traits import Traits
from specgen.language.diagnostics import Problem
from specgen.language.nodes import Node


@rule
def hooks_are_single(_: Node, traits: Traits) -> Problems:
    for kind in ("ema", "early_stopping", "profiler", "set_epoch"):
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
