"""Rules for the step: from a batch to a loss, and on to the update."""

from collections.abc import Iterator

from specgen.checks.rules.rule import Problems, conflict, exclusive, idle, rule
from specgen.checks.traits import Traits
from specgen.language.diagnostics import Problem
from specgen.language.nodes import Node


@rule
def losses_are_used(spec: Node, traits: Traits) -> Problems:
    if not traits.uses_forward and (traits.trains or spec["data.test"]):
        reason = (
            "where each optimizer has its own `loss`"
            if traits.trains
            else "in a test without the kind `loss`"
        )
        yield from idle(
            spec, "loss" if traits.detects or traits.trains else "forward loss", reason
        )
        if traits.trains:
            yield from idle(spec, "forward", reason)
    elif traits.uses_forward and traits.forward != "supervised":
        yield from idle(spec, "loss", "unless `forward` is `supervised`")


@rule
def selection_is_used(spec: Node, traits: Traits) -> Problems:
    in_step = traits.uses_forward and traits.forward == "supervised"
    calls_model = (traits.predicts or traits.exports) and not spec["eval.predict"]
    if not (in_step or calls_model):
        yield from idle(
            spec,
            "select",
            "where neither the step nor the evaluation calls `model(inputs)`",
        )
    elif spec["select.targets"] and not spec["select.inputs"]:
        yield Problem(
            "`select.targets` needs `select.inputs` beside it",
            spec["select.targets"].where,
        )
    elif (
        spec["select.inputs"]
        and not spec["select.targets"]
        and (in_step or spec["eval.type"])
    ):
        yield Problem(
            "`select.inputs` needs `select.targets` beside it",
            spec["select.inputs"].where,
        )


@rule
def one_precision(spec: Node, traits: Traits) -> Problems:
    if traits.fp16 and spec["bf16"].value:
        yield exclusive("fp16", "bf16", spec["bf16"], spec["fp16"])
    if traits.trains and not traits.fp16:
        yield from idle(spec, "fp16.loss_scale", "while `fp16` is off")


def around_the_update(spec: Node, traits: Traits) -> Iterator[tuple[str, Node]]:
    """The settings for which the script has to run the backward pass and the update."""
    if traits.fp16:
        yield "fp16", spec["fp16"]
    if traits.accumulates:
        yield "accumulate", spec["accumulate"]
    for owner in traits.update_owners:
        if owner["grad_clip"]:
            yield "grad_clip", owner["grad_clip"]


@rule
def the_model_can_step_by_itself(spec: Node, traits: Traits) -> Problems:
    if not (traits.trains and (traits.several_optimizers or traits.steps_itself)):
        return
    if traits.steps_itself:
        refused = list(around_the_update(spec, traits))
        refused += [("every", n["every"]) for n in traits.optimizers if n["every"]]
        if traits.mode in ("dp", "fsdp"):
            refused.append((f"dist: {traits.mode}", spec["dist.mode"]))
        hint = (
            "give each entry of `optimizers` a `loss`, and the script does the stepping"
            if traits.several_optimizers
            else "under `forward: mmengine`, the script does the stepping"
        )
        for key, node in refused:
            message = f"a model that steps by itself cannot have `{key}`"
            yield conflict(message, node, spec["forward"], hint)
    elif traits.passes_optimizer:
        message = (
            f"under `{traits.forward}`, either all optimizers have a `loss` or none"
        )
        yield conflict(message, spec["optimizers"], spec["forward"])


@rule
def lbfgs_can_run_its_passes(spec: Node, traits: Traits) -> Problems:
    if not (traits.trains and traits.needs_closure):
        return
    optimizer = spec["optimizers"] or spec["optimizer"]
    refused = list(around_the_update(spec, traits))
    if traits.several_optimizers:
        refused.append(("optimizers", optimizer))
    if traits.sharded:
        refused.append(("dist: fsdp", spec["dist.mode"]))
    if optimizer["paramwise"]:
        refused.append(("paramwise", optimizer["paramwise"]))
    for key, node in refused:
        message = f"LBFGS runs its own passes, so it cannot have `{key}`"
        yield conflict(message, node, optimizer)
