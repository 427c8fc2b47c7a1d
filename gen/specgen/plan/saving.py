"""Checkpoints: when they are written, what they hold, and where a run starts."""

from dataclasses import dataclass

from specgen.checks.traits import Traits
from specgen.plan.code import Code, Interval
from specgen.plan.hooks import remark
from specgen.plan.intervals import due, section_interval


@dataclass(frozen=True)
class ExtraSave:
    condition: str
    by_epoch: bool
    remark: str


@dataclass(frozen=True)
class Saving:
    store: str
    condition: str
    timers: dict[str, str]
    extras: list[ExtraSave]
    parts: list[str]
    options: list[str]  # further arguments of Run
    named_start: str
    never_resumes: bool
    read_named: str
    in_background: bool


def stateful_parts(traits: Traits) -> list[str]:
    """Saving and restoring both go through this list, in this order."""
    gradients = (
        "ShardedGradients(model)" if traits.sharded else "PendingGradients(model)"
    )
    parts = {
        "history": True,  # first, so that a non-finite loss is named before its effects
        "hooks": traits.user_hooks,  # before the weights, of which some may be a hook's
        "Weights(model)": True,
        "OptimizerStates(model, optimizers)": traits.several_optimizers,
        "OptimizerState(model, optimizer)": not traits.several_optimizers,
        gradients: traits.accumulates or traits.steps_itself,
        "scaler": traits.fp16,
        "ema": traits.hooks("ema"),
        "best": traits.evaluates and traits.spec["eval.save_best"],
        "stalling": traits.hooks("early_stopping"),
        "LossState(build_loss(), call_in(build_loss))": traits.own_loss,
    }
    return [part for part, present in parts.items() if present]


def named_reader(traits: Traits, code: Code) -> str:
    """How a named checkpoint is read, where that is not as the run's own are."""
    wanted = traits.spec["resume.optimizer"]
    always = wanted.value and not wanted.parts
    keeps = "" if always else code.value("resume.optimizer")
    if traits.spec["resume.format"].value != "mmcv":
        return keeps and f"lambda path: keep_optimizer(checkpoints.read(path), {keeps})"
    optimizer = "optimizers" if traits.several_optimizers else "optimizer"
    if keeps:
        optimizer += f" if {keeps} else None"
    reading = f"from_mmcv(path, model, {optimizer}, progress)"
    if traits.sharded:
        reading = f"shard_checkpoint(model, {reading})"
    return f"lambda path: {reading}"


def plan_store(traits: Traits, code: Code, in_background: bool) -> str:
    if not traits.sharded:
        return f"{'Background' if in_background else ''}Checkpoints(folder)"
    if not in_background:
        return "ShardedCheckpoints(folder, model, progress)"
    patience = code.value("dist.wait_timeout", "WAIT_TIMEOUT_SECONDS")
    return f"BackgroundShardedCheckpoints(folder, model, progress, {patience})"


def run_options(traits: Traits, code: Code, every: Interval) -> list[str]:
    options = [
        f"{key}={code.value(f'checkpoint.{key}')}"
        for key in ("keep", "meta")
        if traits.spec[f"checkpoint.{key}"]
    ]
    if every.unit == "iters" or (every.unit == "minutes" and not traits.by_epoch):
        options.append("by_epoch=False")
    return options


def plan_saving(traits: Traits, code: Code) -> Saving:
    timers = {}

    def when(stem: str, interval: Interval) -> str:
        if interval.unit != "minutes":
            return due(interval)
        timers[f"{stem}_timer"] = f"Timer({interval.count})"
        return f"{stem}_timer.rings(progress.iteration)"

    main = section_interval("checkpoint", traits, code)
    condition, extras = when("checkpoint", main), []
    if main.unit == "minutes":
        condition += " or progress.finished"
    for number, hook in enumerate(traits.hooks("checkpoint"), 2):
        stem = f"checkpoint_{number}"
        every = code.interval(f"hooks.{stem}", f"{stem}_every".upper(), hook["every"])
        extras.append(
            ExtraSave(when(stem, every), every.unit == "epochs", remark(hook))
        )
    start = traits.spec["resume.from"].value
    in_background = bool(traits.spec["checkpoint.async"].value)
    return Saving(
        store=plan_store(traits, code, in_background),
        condition=condition,
        timers=timers,
        extras=extras,
        parts=stateful_parts(traits),
        options=run_options(traits, code, main),
        named_start="" if start in ("auto", "never") else code.value("resume.from"),
        never_resumes=start == "never",
        read_named=named_reader(traits, code),
        in_background=in_background,
    )
