"""From a valid spec to every decision that the templates lay out."""

from dataclasses import dataclass

from specgen.checks.experiment import Experiment
from specgen.language.calls import ImportPath
from specgen.language.nodes import NOTHING
from specgen.plan.code import Builder, Code, Constant, Guarded
from specgen.plan.data import Data, plan_data
from specgen.plan.devices import Devices, plan_devices
from specgen.plan.evaluation import Evaluation, plan_evaluation
from specgen.plan.exporting import Export, plan_export
from specgen.plan.flags import Flags, plan_flags
from specgen.plan.hooks import Hooks, plan_hooks
from specgen.plan.intervals import log_due
from specgen.plan.launch import Launch, plan_launch
from specgen.plan.model import Model, plan_model
from specgen.plan.optimizers import Optimizer, plan_optimizers
from specgen.plan.prediction import Predictor, own_predict, plan_predictor
from specgen.plan.saving import Saving, plan_saving
from specgen.plan.schedules import Schedule
from specgen.plan.slots import Slots, plan_slots
from specgen.plan.slurm import Job, plan_job
from specgen.plan.step import Step, plan_step
from specgen.plan.sweeps import SweepRun, plan_sweep
from specgen.plan.switches import Switches
from specgen.plan.validating import Validation, plan_validation


@dataclass(frozen=True)
class Plan:
    """The templates' variables. Text in here is Python source, quoted where need be."""

    has: Switches
    launch: Launch
    model: Model
    data: Data
    devices: Devices
    step: Step
    optimizers: list[Optimizer]
    schedules: list[Schedule]
    hooks: Hooks
    validation: Validation | None
    evaluation: Evaluation | None
    predictor: Predictor | None
    export: Export | None
    saving: Saving | None
    log_due: str
    flags: Flags
    job: Job | None
    sweep: list[SweepRun]
    spec: Slots
    # What the expressions above need:
    builders: list[Builder]
    constants: list[Constant]
    guarded: list[Guarded]
    imports: list[ImportPath]


def make_plan(experiment: Experiment) -> Plan:
    sweep = plan_sweep(experiment)
    # Nothing that shapes the script gets to see the sweep.
    spec = experiment.spec.holding(experiment.spec.value | {"sweep": NOTHING})
    has, code = Switches(spec), Code(spec)
    model, data = plan_model(has, code), plan_data(has, code)
    optimizers = plan_optimizers(has, code, data.global_batch)
    schedules = [s for each in optimizers for s in (each.lr, each.momentum) if s]
    schedulers = [each.scheduler.variable for each in optimizers if each.scheduler]
    evaluation = plan_evaluation(has, code) if has.tests else None
    predictor, export = evaluation.predictor if evaluation else None, None
    if has.exports:
        own = own_predict(has, code)
        predictor = plan_predictor(has, code, own)
        export = plan_export(has, "predict" if predictor else own)
    return Plan(
        has=has,
        launch=plan_launch(has, experiment.path.name),
        model=model,
        data=data,
        devices=plan_devices(has, code),
        step=plan_step(has, code),
        optimizers=optimizers,
        schedules=list(dict.fromkeys(schedules)),
        hooks=plan_hooks(has, code),
        validation=plan_validation(has, code) if has.validates else None,
        evaluation=evaluation,
        predictor=predictor,
        export=export,
        saving=plan_saving(has, code, schedulers) if has.trains else None,
        log_due=log_due(has, code) if has.trains else "",
        flags=plan_flags(experiment.spec, code),
        job=plan_job(has, sweep) if has.slurm else None,
        sweep=sweep,
        spec=plan_slots(has, code, data),
        builders=code.ordered_builders(),
        constants=code.ordered_constants(),
        guarded=code.ordered_guarded(),
        imports=code.imports,
    )
