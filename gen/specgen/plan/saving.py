"""Checkpoints: when they are written, and what they hold."""

from dataclasses import dataclass

from specgen.plan.code import Code, Interval
from specgen.plan.hooks import remark
from specgen.plan.intervals import EPOCH_ENDED, section_due, section_interval
from specgen.plan.switches import Switches

BY_ITERATION = 'f"iter_{progress.iteration}"'
BY_EPOCH = f'{BY_ITERATION} if progress.sample else f"epoch_{{progress.epoch}}"'


@dataclass(frozen=True)
class ExtraSave:
    due: str
    name: str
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
    parts: list[str]  # the arguments of Run


def run_parts(has: Switches, schedulers: list[str]) -> list[str]:
    """In the order of the fields of the runtime's `Run`."""
    parts = {
        "model": True,
        "optimizers" if has.several_optimizers else "optimizer": True,
        "progress": True,
        "train_set": True,
        "val_set": has.validates,
        "parallel": has.keeps_wrapper,
        "stream": has.may_stream,
        "scaler": has.fp16,
        "ema": has.ema,
        "best": has.best,
        "stalling": has.early_stopping,
        "hooks": has.user_hooks,
        f"[{', '.join(schedulers)}]": has.schedulers,
        "frozen": has.trainable_only,
        "evaluation_owed=True": has.validates_first,
    }
    return [part for part, is_used in parts.items() if is_used]


def plan_saving(has: Switches, code: Code, schedulers: list[str]) -> Saving:
    timers = []

    def when(stem: str, interval: Interval) -> str:
        if interval.unit != "minutes":
            return section_due(interval)
        timers.append(Timer(f"{stem}_timer", interval.count))
        return f"{stem}_timer.rings(progress.iteration)"

    main = section_interval("checkpoint", has, code)
    due, extras = when("checkpoint", main), []
    if main.unit == "minutes":
        due += " or progress.finished"
    if due == EPOCH_ENDED and has.saves_between_epochs:
        due = ""
    for number, hook in enumerate(has.hooks("checkpoint"), 2):
        stem = f"checkpoint_{number}"
        every = code.interval(f"hooks.{stem}", f"{stem}_every".upper(), hook["every"])
        name = BY_EPOCH if every.unit == "epochs" else BY_ITERATION
        extras.append(ExtraSave(when(stem, every), name, remark(hook)))
    return Saving(due, timers, extras, run_parts(has, schedulers))
