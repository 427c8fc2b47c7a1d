"""Every decision that the templates of a plain script lay out."""

from dataclasses import dataclass

from specgen.basis.code import Code
from specgen.basis.words import PLAIN_WORDS
from specgen.checks.experiment import Experiment
from specgen.features.ema import Ema, plan_ema
from specgen.features.evaluation.validating import best_watcher
from specgen.features.hooks import Hooks, plan_hooks
from specgen.features.identity import Identity, plan_identity
from specgen.features.model import Load, Model, plan_load, plan_model
from specgen.features.schedules.policies import Schedule
from specgen.features.secrets import Secrets, plan_secrets
from specgen.language.nodes import NOTHING
from specgen.plan.flags import SEED, Flags, plan_flags
from specgen.plan.launch import Launch, plan_launch
from specgen.plan.plain.data import Data, plan_data
from specgen.plan.plain.evaluation import Evaluation, plan_evaluation
from specgen.plan.plain.optimizers import (
    Optimizer,
    plan_optimizers,
    position_names,
)
from specgen.plan.plain.shape import Shape
from specgen.plan.plain.step import Step, plan_step
from specgen.plan.plain.timing import Timing, inner_due, or_last_iteration, plan_timing


@dataclass(frozen=True)
class PlainPlan:
    """The templates' variables. Text in here is Python source, quoted where need be."""

    has: Shape
    # It gives a template the constant for a key, and keeps it for the header.
    code: Code
    launch: Launch
    model: Model
    loads: list[Load]
    data: Data
    step: Step
    optimizers: list[Optimizer]
    schedules: dict[Schedule, list[str]]  # with what each takes of the position
    hooks: Hooks
    timing: Timing | None
    best: str  # the metric and the rule of `best.pth`
    evaluation: Evaluation | None
    flags: Flags
    secrets: Secrets
    trackers: list[str]
    identity: Identity
    ema: Ema | None


def plan_loads(has: Shape, code: Code) -> list[Load]:
    node = has.spec["load_from"]
    if not isinstance(node.value, list):
        return [plan_load(node, "load_from", "args.load_from", code)] if node else []
    numbered = enumerate(node, 1)
    listed = [plan_load(each, f"load_from.{n}", "", code) for n, each in numbered]
    return [*listed, Load("model", "args.load_from", True)]


def make_plain_plan(experiment: Experiment) -> PlainPlan:
    # Nothing that shapes the script gets to see the sweep.
    spec = experiment.spec.holding(experiment.spec.value | {"sweep": NOTHING})
    has = Shape(spec)
    code = Code(spec, PLAIN_WORDS)
    model = plan_model(has, code)
    data = plan_data(has, code)
    optimizers = plan_optimizers(has, code, data.global_batch)
    schedules = [s for each in optimizers for s in (each.lr, each.momentum) if s]
    flags = plan_flags(experiment.spec, code)
    flags.bounds.remove(SEED)  # NumPy names that mistake well enough.
    return PlainPlan(
        has=has,
        code=code,
        launch=plan_launch(has, experiment.path.name),
        model=model,
        loads=plan_loads(has, code),
        data=data,
        step=plan_step(has, code),
        optimizers=optimizers,
        schedules={schedule: position_names(schedule) for schedule in schedules},
        hooks=plan_hooks(
            has, code, lambda every: or_last_iteration(inner_due(every), has)
        ),
        timing=plan_timing(has, code) if has.trains else None,
        best=best_watcher(has, code),
        evaluation=plan_evaluation(has, code) if has.tests else None,
        flags=flags,
        secrets=plan_secrets(has),
        identity=plan_identity(has),
        ema=plan_ema(has, code),
        trackers=sorted(spec["log.to"].plain() or ()),
    )
