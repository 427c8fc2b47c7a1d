"""Optimizers, and the lines of the loop that set their values."""

import re
from dataclasses import dataclass

from specgen.basis.code import Code
from specgen.basis.literals import literal
from specgen.basis.traits import is_scheduler, may_have_scales, unit_of
from specgen.features.optimizers import (
    Entry,
    Setup,
    has_multipliers,
    optimizer_entries,
    own_loss,
    parameters,
    plan_setup,
    schedule_of,
)
from specgen.features.schedules.policies import Schedule
from specgen.features.schedules.schedulers import Scheduler, plan_scheduler
from specgen.plan.plain.groups import Grouping, plan_grouping
from specgen.plan.plain.shape import Shape

POSITION = ("iteration", "iterations", "epoch", "epochs", "steps")


@dataclass(frozen=True)
class Optimizer(Setup):
    grouping: Grouping | None
    base_lr: str  # where all groups have the same
    lr_position: str  # the arguments of its schedule, after the first
    momentum_position: str
    has_scales: bool
    scheduler: Scheduler | None
    clipped: str
    own_loss: str
    every: str
    momentum_name: str  # in the log, as a Python literal
    is_adjusted: bool  # after its construction


def position_names(schedule: Schedule) -> list[str]:
    """What its function takes of the position in the run."""
    text = f"{schedule.fraction} {schedule.formula} {schedule.warm_up}"
    names = [name for name in POSITION if re.search(rf"(?<!\.)\b{name}\b", text)]
    return [*names, "evaluations"] if schedule.metric else names


def position(schedule: Schedule | None, has: Shape, code: Code) -> str:
    if not schedule:
        return ""
    length = code.value("epochs" if has.by_epoch else "iters")
    values = {
        "iteration": "iteration - 1",
        "iterations": f"{length} * steps" if has.by_epoch else length,
        "epochs": length,
    }
    return "".join(f", {values.get(name, name)}" for name in position_names(schedule))


def scheduler(entry: Entry, every: str, has: Shape, code: Code) -> Scheduler | None:
    node, key, _ = schedule_of(entry, "lr", has.spec)
    if not is_scheduler(node):
        return None
    planned = plan_scheduler(node, key, entry.named("scheduler"), "", code)
    if unit_of(node["every"]) == "epochs":
        steps = "epoch"
    elif stride := code.value("accumulate") if has.accumulates else every:
        steps = f"(iteration - 1) // {stride}"
    else:
        steps = "iteration - 1"
    return Scheduler(planned.variable, planned.builder, steps)


def is_adjusted(setup: Setup) -> bool:
    return bool(
        setup.is_wrapped
        or setup.has_multipliers
        or setup.may_have_applied_scales
        or setup.lr_factors
        or setup.applies_scales
        or setup.zeroes_momentum
    )


def plan_optimizer(entry: Entry, has: Shape, code: Code, batch: str) -> Optimizer:
    node = entry.node
    grouping = plan_grouping(entry, code) if has_multipliers(node) else None
    groups = f"{grouping.name}(model)" if grouping else parameters(entry, has, code)
    setup = plan_setup(entry, groups, has, code, batch)
    is_one_group = not (node.is_call or node["paramwise"])
    base_lr = ""
    if is_one_group and node["lr"] and not setup.lr_factors:
        base_lr = code.value(entry.key("lr"), entry.named("lr").upper(), node["lr"])
    every = ""
    if turn := entry.own("every"):
        name = entry.named("every").upper()
        every = code.interval(entry.key("every"), name, turn).count
    trains_all = is_one_group and not entry.stem
    return Optimizer(
        **vars(setup),
        grouping=grouping,
        base_lr=base_lr,
        lr_position=position(setup.lr, has, code),
        momentum_position=position(setup.momentum, has, code),
        has_scales=may_have_scales(node),
        scheduler=scheduler(entry, every, has, code),
        clipped="model.parameters()" if trains_all else f"trained_by({setup.variable})",
        own_loss=own_loss(entry, code),
        every=every,
        momentum_name=literal(f"momentum.{entry.name}" if entry.stem else "momentum"),
        is_adjusted=is_adjusted(setup),
    )


def plan_optimizers(has: Shape, code: Code, global_batch: str) -> list[Optimizer]:
    entries = optimizer_entries(has)
    return [plan_optimizer(entry, has, code, global_batch) for entry in entries]
