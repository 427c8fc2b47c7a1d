"""From a valid spec to every decision that the templates lay out."""

from dataclasses import dataclass

from specgen.basis.code import Code
from specgen.basis.intervals import log_due
from specgen.basis.switches import Switches
from specgen.checks.experiment import Experiment
from specgen.features.data import Data, plan_data
from specgen.features.devices import Devices, plan_devices
from specgen.features.ema import Ema, plan_ema
from specgen.features.evaluation.prediction import (
    Predictor,
    own_predict,
    plan_predictor,
)
from specgen.features.evaluation.scoring import Evaluation, plan_evaluation
from specgen.features.evaluation.validating import Validation, plan_validation
from specgen.features.export import Export, plan_export
from specgen.features.fsdp import room_for_whole_tensors
from specgen.features.hooks import Hooks, plan_hooks
from specgen.features.hub_detectors import checks_pixels
from specgen.features.identity import Identity, plan_identity
from specgen.features.model import Model, plan_model
from specgen.features.optimizers import Optimizer, plan_optimizers
from specgen.features.precise_bn import PreciseBn, plan_precise_bn
from specgen.features.saving import Saving, plan_saving
from specgen.features.schedules.limits import Limit, plan_limits
from specgen.features.schedules.policies import Schedule
from specgen.features.secrets import Secrets, plan_secrets
from specgen.features.slurm import Job, plan_job
from specgen.features.step import Step, plan_step
from specgen.features.streams import Streams, plan_streams
from specgen.language.nodes import NOTHING
from specgen.plan.flags import Flags, plan_flags
from specgen.plan.launch import Launch, plan_launch
from specgen.plan.sweeps import SweepRun, plan_sweep, sweep_text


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
    ema: Ema | None
    precise_bn: PreciseBn | None
    streams: Streams | None
    limits: list[Limit]
    identity: Identity
    secrets: Secrets
    checks_pixels: bool
    whole_tensors: str
    # It gives a template the constant for a key, and keeps what expressions need.
    code: Code


def make_plan(experiment: Experiment) -> Plan:
    sweep = plan_sweep(experiment)
    # Nothing that shapes the script gets to see the sweep.
    spec = experiment.spec.holding(experiment.spec.value | {"sweep": NOTHING})
    has = Switches(spec)
    code = Code(spec)
    model = plan_model(has, code)
    streams = plan_streams(has)
    data = plan_data(has, code, streams)
    optimizers = plan_optimizers(has, code, data.global_batch)
    schedules = [s for each in optimizers for s in (each.lr, each.momentum) if s]
    evaluation = plan_evaluation(has, code) if has.tests else None
    predictor = evaluation.predictor if evaluation else None
    export = None
    if has.exports:
        own = own_predict(has, code)
        predictor = plan_predictor(has, code, own)
        export = plan_export(has, code, data, "predict" if predictor else own)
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
        saving=plan_saving(has, code) if has.trains else None,
        log_due=log_due(has, code) if has.trains else "",
        flags=plan_flags(experiment.spec, code),
        job=plan_job(has, sweep_text(sweep)) if has.slurm else None,
        sweep=sweep,
        ema=plan_ema(has, code),
        precise_bn=plan_precise_bn(has, code),
        streams=streams,
        limits=plan_limits(has, code),
        identity=plan_identity(has),
        secrets=plan_secrets(has),
        checks_pixels=checks_pixels(has),
        whole_tensors=room_for_whole_tensors(has),
        code=code,
    )
