"""Checkpoints: when they are written, and what they hold."""

from dataclasses import dataclass

from specgen.basis.code import Code, Interval
from specgen.basis.intervals import EPOCH_ENDED, section_due, section_interval
from specgen.basis.literals import call, only_if
from specgen.basis.switches import Switches
from specgen.basis.traits import unit_of
from specgen.features.evaluation.scoring import target_key
from specgen.features.fsdp import sharded_files
from specgen.features.hooks import remark


@dataclass(frozen=True)
class ExtraSave:
    due: str
    unit: str  # that it is named after
    remark: str


@dataclass(frozen=True)
class Timer:
    name: str
    minutes: str


@dataclass(frozen=True)
class Saving:
    due: str  # empty where the loop gets to the save only when it is due
    timers: list[Timer]
    extras: list[ExtraSave]
    files: str
    meta: str
    options: str  # further arguments of `Checkpoints`
    resume: str  # the arguments of its `resume`
    converter: str  # of another tool's checkpoint


def checkpoint_files(has: Switches, code: Code) -> str:
    keep = f"keep={code.value('checkpoint.keep')}" if has.keep else ""
    if has.sharded:
        return sharded_files(has, code, [keep])
    kind = "BackgroundFiles" if has.saves_in_background else "CheckpointFiles"
    return call(kind, "folder", keep)


def meta(has: Switches, code: Code) -> str:
    parts = [f"class_meta(train_set{target_key(has, code)})"]
    if has.mmengine_model:
        parts.append("mmengine_meta(train_set)")
    if has.collate_name == "mmcv":
        parts.append("mmcv_meta(train_set)")
    if has.meta:
        parts.append(code.value("checkpoint.meta"))
    return " | ".join(parts)


def is_named_by_epoch(has: Switches) -> bool:
    every = has.spec["checkpoint.every"]
    if every and unit_of(every) != "minutes":
        return unit_of(every) == "epochs"
    return has.by_epoch


def kept_optimizer(has: Switches, code: Code) -> str:
    if not has.drops_optimizer:
        return ""
    return f"keeps_optimizer={code.value('resume.optimizer')}"


def converter(has: Switches, code: Code) -> str:
    writer = has.spec["resume.format"].value
    if writer == "specgen":
        return ""
    optimizer = "optimizers" if has.several_optimizers else "optimizer"
    options = [only_if(has.ema, "averages=True"), kept_optimizer(has, code)]
    return call(f"{writer.title()}Converter", "model", optimizer, "progress", *options)


def resume_arguments(has: Switches, code: Code) -> str:
    arguments = ["args.resume_from"]
    if has.spec["resume.from"].value not in ("auto", "never"):
        arguments.append(code.value("resume.from"))
    if converter(has, code):
        arguments.append("convert=converter")
    return ", ".join(filter(None, [*arguments, kept_optimizer(has, code)]))


def plan_saving(has: Switches, code: Code) -> Saving:
    timers = []

    def when(stem: str, interval: Interval) -> str:
        if interval.unit != "minutes":
            return section_due(interval)
        timers.append(Timer(f"{stem}_timer", interval.count))
        return f"{stem}_timer.rings(progress.iteration)"

    main = section_interval("checkpoint", has, code)
    due = when("checkpoint", main)
    if main.unit == "minutes":
        due += " or progress.finished"
    if due == EPOCH_ENDED and has.saves_between_epochs:
        due = ""
    extras = []
    for number, hook in enumerate(has.hooks("checkpoint"), 2):
        stem = f"checkpoint_{number}"
        every = code.interval(f"hooks.{stem}", f"{stem}_every".upper(), hook["every"])
        unit = "epoch" if every.unit == "epochs" else "iter"
        extras.append(ExtraSave(when(stem, every), unit, remark(hook)))
    return Saving(
        due=due,
        timers=timers,
        extras=extras,
        files=checkpoint_files(has, code),
        meta=meta(has, code),
        options=only_if(not is_named_by_epoch(has), ', unit="iter"'),
        resume=resume_arguments(has, code),
        converter=converter(has, code),
    )
