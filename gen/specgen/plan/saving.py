"""Checkpoints: when they are written, what they hold, and where a run starts."""

from dataclasses import dataclass

from specgen.plan.code import Code
from specgen.plan.hooks import remark
from specgen.plan.intervals import due, section_interval
from specgen.traits import Traits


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
    resume = traits.spec["resume"]
    keeps_all = resume["optimizer"].value and not resume["optimizer"].parts
    reader = "checkpoints.read"
    if resume["format"].value == "mmcv":
        optimizer = "optimizers" if traits.several_optimizers else "optimizer"
        optimizer += (
            "" if keeps_all else f" if {code.value('resume.optimizer')} else None"
        )
        reader = f"from_mmcv(path, model, {optimizer}, progress)"
        return (
            f"lambda path: shard_checkpoint(model, {reader})"
            if traits.sharded
            else f"lambda path: {reader}"
        )
    return (
        ""
        if keeps_all
        else f"lambda path: keep_optimizer({reader}(path), {code.value('resume.optimizer')})"
    )


def plan_saving(traits: Traits, code: Code) -> Saving:
    spec, timers = traits.spec, {}
    main = section_interval("checkpoint", traits, code)
    intervals = {"checkpoint": main}
    for number, hook in enumerate(traits.hooks("checkpoint"), 2):
        stem = f"checkpoint_{number}"
        intervals[stem] = code.interval(
            f"hooks.{stem}", f"{stem}_every".upper(), hook["every"]
        )
    conditions = []
    for stem, interval in intervals.items():
        if interval.unit == "minutes":
            timers[f"{stem}_timer"] = f"Timer({interval.count})"
            conditions.append(
                f"{stem}_timer.rings(progress.iteration)"
                + " or progress.finished" * (interval is main)
            )
        else:
            conditions.append(due(interval))
    hooks = zip(
        traits.hooks("checkpoint"),
        conditions[1:],
        list(intervals.values())[1:],
        strict=True,
    )
    options = (
        [f"keep={code.value('checkpoint.keep')}"] if spec["checkpoint.keep"] else []
    )
    options += (
        [f"meta={code.value('checkpoint.meta')}"] if spec["checkpoint.meta"] else []
    )
    options += ["by_epoch=False"] * (
        main.unit == "iters" or main.unit == "minutes" and not traits.by_epoch
    )
    in_background = bool(spec["checkpoint.async"].value)
    store = "BackgroundCheckpoints(folder)" if in_background else "Checkpoints(folder)"
    if traits.sharded:
        store = "ShardedCheckpoints(folder, model, progress)"
    if traits.sharded and in_background:
        patience = code.value("dist.wait_timeout", "WAIT_TIMEOUT_SECONDS")
        store = f"BackgroundShardedCheckpoints(folder, model, progress, {patience})"
    start = spec["resume.from"]
    return Saving(
        store=store,
        condition=conditions[0],
        timers=timers,
        extras=[
            ExtraSave(condition, interval.unit == "epochs", remark(hook))
            for hook, condition, interval in hooks
        ],
        parts=stateful_parts(traits),
        options=options,
        named_start=(
            "" if start.value in ("auto", "never") else code.value("resume.from")
        ),
        never_resumes=start.value == "never",
        read_named=named_reader(traits, code),
        in_background=in_background,
    )
