"""From a batch to its losses, in training and on held-out data."""

from dataclasses import dataclass

from specgen.plan.code import Builder, Code
from specgen.plan.switches import Switches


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
    criterion: str
    reader: str
    held_out_losses: str
    held_out_call: str
    held_out_weight: str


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
    call = f"{model}({'**' * has.named_inputs}{inputs})"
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


def scaled(has: Switches, loss: str, turns: str) -> str:
    """What `backward` is called on. `turns` counts the passes of one update."""
    share = f"{loss} / {turns}" if has.accumulates else loss
    if has.fp16:
        return f"scaler.scale({share})"
    return f"({share})" if has.accumulates else share


def forward_calls(has: Switches, code: Code) -> tuple[str, str, str]:
    """The model's output, what reads the losses in it, and the losses on held-out data."""
    if not has.uses_forward:
        return "", "", ""
    if has.supervised:
        return model_output(has, code), "", "scalars(compute_losses(model, batch))"
    if has.forward == "function":
        function = code.function("forward", "batch_processor")
        held_out = f"step_losses({function}(model, batch, False))"
        return f"{function}(model, batch, True)", "step_losses", held_out
    output, reader, held_out = {
        "loss_dict": (
            "call_with_batch(model, batch)",
            "sum_losses",
            "held_out_outputs(model, batch)",
        ),
        "transformers": (
            "detector_losses(model, batch)",
            "sum_losses",
            "detector_losses(model, batch)",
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
    if has.spec["loss._partial_"].value and has.spec["loss.ignore_index"]:
        return 'build_loss().keywords["ignore_index"]'
    return 'getattr(build_loss(), "ignore_index", -100)' if has.own_loss else "-100"


def held_out_weight(has: Switches, code: Code) -> str:
    if not has.spec["select.inputs"]:
        return f"counted_samples(batch[1], indices, {ignored_label(has)})"
    if not has.spec["select.targets"]:
        return "len(indices)"
    targets = f"batch[{code.value('select.targets')}]"
    return f"counted_samples({targets}, indices, {ignored_label(has)})"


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
    return "closure" if has.needs_closure else "turns" if has.takes_turns else "plain"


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
    return Step(
        kind=step_kind(has),
        batch="inputs, targets" if has.inlines_loss else "batch",
        transformed=transformed_batch(has, code, has.inlines_loss),
        losses=losses,
        scaled_loss=scaled(has, 'losses["loss"]', "window"),
        closure=", ".join(
            filter(None, [f"partial({function}, {arguments}", has.half_type])
        ),
        accumulate=code.value("accumulate") if has.accumulates else "",
        grad_norm="whole(grad_norm)" if has.sharded else "grad_norm",
        logged=("scalars(losses)" if has.keeps_outputs else "losses")
        + " | runner.additions()" * has.user_hooks,
        optimizers="optimizers" if has.several_optimizers else "optimizer",
        optimizer_parameter=", optimizer: Any" if has.passes_optimizer else "",
        inputs_and_targets=inputs_and_targets(has, code, False) if unpacks else "",
        output=output,
        criterion="criterion" if has.own_loss else "cross_entropy",
        reader=reader,
        held_out_losses=held_out_losses,
        held_out_weight=held_out_weight(has, code) if unpacks else "len(indices)",
        held_out_call=in_evaluation(has, held_out, passed),
    )
