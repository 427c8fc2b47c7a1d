"""From a batch to its losses, in training and on evaluation data."""

from collections.abc import Iterator
from dataclasses import dataclass

from specgen.basis.code import Builder, Code
from specgen.basis.literals import only_if
from specgen.basis.rule import Problems, conflict, exclusive, idle, rule
from specgen.basis.switches import Switches
from specgen.basis.traits import Traits
from specgen.features.hub_detectors import with_normalization
from specgen.features.losses import named_losses
from specgen.features.weighing import Weighing, plan_weighing
from specgen.language.diagnostics import Problem
from specgen.language.nodes import Node


@dataclass(frozen=True)
class Step:
    kind: str  # the template in `step/`
    batch: str  # what the loop calls it
    transformed: str
    losses: str
    scaled_loss: str
    closure: str
    accumulate: str
    grad_norm: str
    logged: str
    optimizers: str
    # The parts of `compute_losses` and `validation_losses`:
    optimizer_parameter: str
    inputs_and_targets: str
    output: str
    supervised_losses: str
    reader: str
    held_out_losses: str
    held_out_call: str
    weighing: Weighing


def inputs_and_targets(has: Switches, code: Code, may_lack_targets: bool) -> str:
    if not has.spec["select.inputs"]:
        return "split_batch(batch)" if may_lack_targets else "batch"
    keys = code.value("select.inputs")
    inputs = (
        f"{{key: batch[key] for key in {keys}}}"
        if has.named_inputs
        else f"batch[{keys}]"
    )
    if not has.spec["select.targets"]:
        return f"{inputs}, None"
    key = code.value("select.targets")
    return (
        f"{inputs}, batch.get({key})" if may_lack_targets else f"{inputs}, batch[{key}]"
    )


def model_output(
    has: Switches, code: Code, inputs: str = "inputs", model: str = "model"
) -> str:
    call = f"{model}(**{inputs})" if has.named_inputs else f"{model}({inputs})"
    return (
        f"{call}[{code.value('select.output')}]" if has.spec["select.output"] else call
    )


def in_training(has: Switches, function: str, arguments: str) -> str:
    """A call of `function(model, ...)` that the wrapper around the model, if any, sees."""
    if has.applies_functions:
        return f"parallel({function}, {arguments})"
    return f"{function}({'parallel' if has.wraps_model else 'model'}, {arguments})"


def in_evaluation(has: Switches, function: str, arguments: str) -> str:
    """Outside training, only a sharded model is called through its wrapper."""
    if has.sharded:
        return f"model({function}, {arguments})"
    return f"{function}(model, {arguments})"


def scaled(has: Switches, loss: str, turns: str, has_factor: bool = False) -> str:
    """What `backward` is called on. `turns` counts the passes of one update."""
    share = f"{loss} * factor" if has_factor else loss
    if has.accumulates:
        share += f" / {turns}"
    if has.fp16:
        return f"scaler.scale({share})"
    return share if share == loss else f"({share})"


def forward_calls(has: Switches, code: Code) -> tuple[str, str, str]:
    """The model's output, what reads the losses in it, and the losses on evaluation data."""
    if not has.uses_forward:
        return "", "", ""
    if has.supervised:
        return model_output(has, code), "", "scalars(compute_losses(model, batch))"
    if has.forward == "function":
        function = code.function("forward", "batch_processor")
        held_out = f"step_losses({function}(model, batch, False))"
        return f"{function}(model, batch, True)", "step_losses", held_out
    detector = f"{with_normalization('detector_losses', has)}(model, batch)"
    output, reader, held_out = {
        "loss_dict": (
            "call_with_batch(model, batch)",
            "sum_losses",
            "held_out_outputs(model, batch)",
        ),
        "transformers": (
            detector,
            "sum_losses",
            detector,
        ),
        "mmengine": (
            "mmengine_losses(model, batch)",
            "sum_losses",
            "mmengine_losses(model, batch)",
        ),
        "mmengine_step": (
            "model.train_step(batch, wrapped(optimizer))",
            "scalars",
            "sum_losses(mmengine_losses(model, batch))",
        ),
        "train_step": (
            "model.train_step(batch, optimizer)",
            "step_losses",
            "model.val_step(batch, optimizer)",
        ),
    }[has.forward]
    return output, reader, f"{reader}({held_out})"


def ignored_label(has: Switches) -> str:
    return "ignored_by(build_loss())" if has.own_loss else "-100"


def transform_call(has: Switches, code: Code) -> str:
    key = "data.batch_transform"
    if not (has.trains and (node := has.spec[key])):
        return ""
    if node["_ref_"]:
        return code.function(key, "batch_transform")
    # It may be a module with tensors of its own.
    name = "build_batch_transform"
    builder = Builder(name, key, code.call(node), "Any", cached=True, moved="transform")
    return f"{code.builder(builder, node)}()"


def transformed_batch(has: Switches, code: Code, is_unpacked: bool) -> str:
    if not (transform := transform_call(has, code)):
        return ""
    if is_unpacked:
        return f"{transform}(inputs, targets)"
    return f"transformed({transform}, batch)"


def step_kind(has: Switches) -> str:
    if has.steps_itself:
        return "by_itself"
    if has.needs_closure:
        return "closure"
    return "turns" if has.takes_turns else "plain"


def plan_step(has: Switches, code: Code) -> Step:
    passed = "batch, optimizer" if has.passes_optimizer else "batch"
    losses = in_training(has, "compute_losses", passed)
    function, _, arguments = losses.partition("(")
    if has.inlines_loss:
        model = "parallel" if has.wraps_model else "model"
        losses = f'{{"loss": cross_entropy({model}(inputs), targets)}}'
    output, reader, held_out_losses = forward_calls(has, code)
    held_out = "validation_losses" if has.computes_val_loss else "compute_losses"
    unpacks = has.uses_forward and has.supervised
    logged = "scalars(losses)" if has.keeps_outputs else "losses"
    weighing = plan_weighing(has, code, has.inlines_loss)
    if weighing.labels:
        logged = f"with_void_as_zero({logged}, {weighing.labels}{weighing.ignored})"
    if has.user_hooks:
        logged += " | runner.take_additions()"
    return Step(
        kind=step_kind(has),
        batch="inputs, targets" if has.inlines_loss else "batch",
        transformed=transformed_batch(has, code, has.inlines_loss),
        losses=losses,
        scaled_loss=scaled(has, 'losses["loss"]', "window", bool(weighing.shares)),
        closure=", ".join(
            filter(None, [f"partial({function}, {arguments}", has.half_type])
        ),
        accumulate=code.value("accumulate") if has.accumulates else "",
        grad_norm="whole(grad_norm)" if has.sharded else "grad_norm",
        logged=logged,
        optimizers="optimizers" if has.several_optimizers else "optimizer",
        optimizer_parameter=", optimizer: Any" if has.passes_optimizer else "",
        inputs_and_targets=inputs_and_targets(has, code, False) if unpacks else "",
        output=output,
        supervised_losses=only_if(
            unpacks, named_losses(has, code, "output" if has.visuals else output)
        ),
        reader=reader,
        held_out_losses=held_out_losses,
        weighing=weighing,
        held_out_call=in_evaluation(has, held_out, passed),
    )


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
