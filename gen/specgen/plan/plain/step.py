"""From a batch to its losses, and what stands around the model for that."""

from dataclasses import dataclass

from specgen.basis.code import Code
from specgen.features.losses import loss_call, named_losses
from specgen.features.step import (
    forward_calls,
    in_training,
    inputs_and_targets,
    model_output,
    transformed_batch,
)
from specgen.features.weighing import Weighing, plan_weighing
from specgen.plan.plain.shape import Shape


@dataclass(frozen=True)
class Step:
    batch: str  # what the loop calls it
    transformed: str
    wrapper: str
    scaler: str
    scaler_update: str  # the argument that keeps a fixed scale
    optimizers: str
    trained_loss: str  # a tensor or, where the script has named losses, their mapping
    supervised_losses: str  # on evaluation data
    inputs_and_targets: str
    trained_output: str
    # For a model that gives its own losses:
    losses: str
    output: str
    reader: str
    # On evaluation data:
    held_out_losses: str
    weighing: Weighing


def wrapper(has: Shape) -> str:
    module = "Apply(model)" if has.applies_functions else "model"
    return f"distribute({module})" if has.wraps_model else ""


def scaler(has: Shape, code: Code) -> str:
    scale = has.spec["fp16.loss_scale"]
    arguments = ["args.device"] if has.scales_anywhere else []
    if isinstance(scale.value, dict):
        arguments.append(f"**{code.value('fp16.loss_scale', 'LOSS_SCALE')}")
    elif has.fixed_scale:
        arguments.append(f"init_scale={code.value('fp16.loss_scale', 'LOSS_SCALE')}")
    module = "torch.amp" if has.scales_anywhere else "torch.cuda.amp"
    return f"{module}.GradScaler({', '.join(arguments)})"


def plan_step(has: Shape, code: Code) -> Step:
    output, reader, held_out_losses = forward_calls(has, code)
    optimizers = "optimizers" if has.several_optimizers else "optimizer"
    passed = f"batch, {optimizers}" if has.passes_optimizer else "batch"
    is_pair = has.uses_forward and has.supervised
    called = "parallel" if has.wraps_model else "model"
    fixed_scale = has.fp16 and has.fixed_scale
    trained_output = model_output(has, code, model=called) if is_pair else ""
    loss_of = named_losses if has.named_losses else loss_call
    return Step(
        batch="(inputs, targets)" if has.unpacks_batches else "batch",
        transformed=transformed_batch(has, code, has.unpacks_batches),
        wrapper=wrapper(has),
        scaler=scaler(has, code) if has.fp16 else "",
        scaler_update=(
            f"float({code.value('fp16.loss_scale', 'LOSS_SCALE')})"
            if fixed_scale
            else ""
        ),
        optimizers=optimizers,
        trained_loss=loss_of(has, code, "output" if has.visuals else trained_output),
        supervised_losses=named_losses(has, code, output),
        inputs_and_targets=inputs_and_targets(has, code, False) if is_pair else "",
        trained_output=trained_output,
        losses=in_training(has, "compute_losses", passed),
        output=output,
        reader=reader,
        held_out_losses=held_out_losses,
        weighing=plan_weighing(has, code, is_pair and not has.takes_turns),
    )
