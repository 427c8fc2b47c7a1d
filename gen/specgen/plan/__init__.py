"""From a valid spec to every decision that the templates lay out."""

from dataclasses import dataclass

from specgen.checks.experiment import Experiment
from specgen.checks.traits import Traits
from specgen.language.nodes import Node
from specgen.plan.code import Builder, Code
from specgen.plan.data import Data, plan_data
from specgen.plan.devices import Devices, plan_devices
from specgen.plan.evaluation import Evaluation, plan_evaluation
from specgen.plan.flags import Flag, plan_flags
from specgen.plan.hooks import Hooks, plan_hooks
from specgen.plan.intervals import log_due
from specgen.plan.optimizers import Optimizer, plan_optimizers
from specgen.plan.saving import Saving, plan_saving
from specgen.plan.schedules import Schedule
from specgen.plan.validating import Validation, plan_validation


@dataclass(frozen=True)
class Plan:
    """The templates' variables. Text in here is Python source, quoted where need be."""

    spec: Node
    has: Traits
    code: Code
    flags: list[Flag]
    data: Data
    devices: Devices
    optimizers: list[Optimizer]
    schedules: list[Schedule]
    hooks: Hooks
    validation: Validation
    evaluation: Evaluation | None
    saving: Saving | None
    log_due: str
    batch_processor: str
    read_weights: str


def plan_model_and_loss(traits: Traits, code: Code) -> None:
    model, loss = traits.spec["model"], traits.spec["loss"]
    code.builder(Builder("build_model", "model", code.call(model), "nn.Module"), model)
    if traits.uses_forward:
        code.note("forward")
    if traits.own_loss:
        code.builder(
            Builder("build_loss", "loss", code.call(loss), "Any", cached=True), loss
        )


def weights_reader(spec: Node) -> str:
    if str(spec["load_from.path"].value).endswith(".safetensors"):
        return "read_safetensors"
    return "read_foreign_checkpoint" if spec["load_from"] else "read_checkpoint"


def make_plan(experiment: Experiment) -> Plan:
    spec = experiment.spec
    traits, code = Traits(spec), Code(spec)
    plan_model_and_loss(traits, code)
    data = plan_data(traits, code)
    optimizers = plan_optimizers(traits, code, data.global_batch)
    schedules = [s for each in optimizers for s in (each.lr, each.momentum) if s]
    has_processor = traits.uses_forward and traits.forward == "function"
    return Plan(
        spec=spec,
        has=traits,
        code=code,
        flags=plan_flags(spec, code),
        data=data,
        devices=plan_devices(traits, code, data.collate),
        optimizers=optimizers,
        schedules=list(dict.fromkeys(schedules)),
        hooks=plan_hooks(traits, code),
        validation=plan_validation(traits, code),
        evaluation=plan_evaluation(traits, code) if traits.tests else None,
        saving=plan_saving(traits, code) if traits.trains else None,
        log_due=log_due(traits, code) if traits.trains else "",
        batch_processor=(
            code.function("forward", "batch_processor") if has_processor else ""
        ),
        read_weights=(
            f"or_from_shards({weights_reader(spec)})"
            if traits.sharded
            else weights_reader(spec)
        ),
    )
