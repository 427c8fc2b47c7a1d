"""Building the model and the loss."""

from dataclasses import dataclass

from specgen.plan.code import Builder, Code
from specgen.plan.switches import Switches


@dataclass(frozen=True)
class Model:
    imports: str
    placement: str
    freeze: str
    recomputed: str  # the classes whose activations are not kept
    compile_options: str


def recomputed_classes(has: Switches, code: Code) -> str:
    choice = has.spec["dist.activation_checkpointing"].value
    if not (has.sharded and choice):
        return ""
    if choice is True:
        return code.value("dist.shard", "SHARD")
    return code.value("dist.activation_checkpointing", "ACTIVATION_CHECKPOINTING")


def plan_model(has: Switches, code: Code) -> Model:
    spec = has.spec
    model, loss = spec["model"], spec["loss"]
    code.builder(Builder("build_model", "model", code.call(model), "nn.Module"), model)
    if has.uses_forward:
        code.note("forward")
    if has.own_loss:
        call = code.call(loss)
        code.builder(
            Builder("build_loss", "loss", call, "Any", cached=True, moves=True), loss
        )
    has_mode = isinstance(spec["compile"].value, str)
    return Model(
        imports=code.value("imports") if has.imports else "",
        placement="" if has.sharded else ".to(world.device)",
        freeze=code.value("freeze") if has.freeze else "",
        recomputed=recomputed_classes(has, code),
        compile_options=(
            f"mode={code.value('compile', 'COMPILE_MODE')}" if has_mode else ""
        ),
    )
