"""What a spec amounts to: its values and their origins, its batch, its schedules."""

from dataclasses import dataclass, field

from specgen.basis.traits import Traits
from specgen.checks.experiment import load_experiment
from specgen.language.diagnostics import Problem, SpecError
from specgen.output.discover import AnyPath
from specgen.plan import make_plan
from specgen.plan.sweeps import SweepRun
from specgen.review.curves import Curve, curves_of
from specgen.review.settings import Setting, settings_of

ASSUMED_ITERS_PER_EPOCH = 1000


@dataclass(frozen=True)
class Explanation:
    """`assumptions` names what only a run knows, and what stands in for it here."""

    settings: list[Setting]
    curves: list[Curve]
    assumptions: list[str]
    batch_size: int | None = None  # None for a spec that only tests
    devices: int = 1
    accumulate: int = 1
    sweep: list[SweepRun] = field(default_factory=list)

    @property
    def global_batch(self) -> int | None:
        """Samples per iteration, on all devices together."""
        return self.batch_size and self.batch_size * self.devices


def planned_devices(traits: Traits) -> int:
    if traits.distributed:
        return traits.gpus_per_node * int(traits.spec["dist.nodes"].value)
    return traits.gpus_per_node if traits.mode == "dp" else 1


def explain(
    spec: AnyPath, *, iters_per_epoch: int | None = None, processes: int | None = None
) -> Explanation:
    """`processes` is the launcher's count, on all nodes. No code of the user's is run."""
    experiment = load_experiment(spec)
    plan = make_plan(experiment)
    values = experiment.spec
    if min(n for n in (iters_per_epoch, processes, 1) if n is not None) < 1:
        raise ValueError("`iters_per_epoch` and `processes` must be at least 1")
    if processes not in (None, 1) and not plan.has.distributed:
        message = f"`dist: {plan.has.mode}` runs as one process, not as {processes}"
        raise SpecError(Problem(message, values["dist.mode"].place))
    if not plan.has.trains:
        return Explanation(settings_of(values), [], [], sweep=plan.sweep)

    devices = planned_devices(plan.has)
    assumptions = []
    if plan.has.distributed and processes:
        devices = processes
    elif plan.has.distributed and not values["gpus"]:
        assumptions.append("one process per node; `--processes` gives their number")
    batch_size = values["data.batch_size"].value
    epoch = iters_per_epoch or ASSUMED_ITERS_PER_EPOCH
    curves = curves_of(plan, epoch, batch_size * devices)
    warms_by_epoch = any(node["warmup_by_epoch"].value for node in values.walk())
    needs_epoch = plan.has.by_epoch or warms_by_epoch
    if needs_epoch and not iters_per_epoch and any(curve.values for curve in curves):
        assumptions.append(
            f"{epoch} iterations per epoch; `--iters-per-epoch` gives their number"
        )
    accumulate = values["accumulate"].value
    return Explanation(
        settings_of(values),
        curves,
        assumptions,
        batch_size,
        devices,
        accumulate,
        plan.sweep,
    )
