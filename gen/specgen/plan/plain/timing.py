"""When the loop logs, evaluates and saves. An empty condition always holds."""

from dataclasses import dataclass

from specgen.basis.code import Code, Interval
from specgen.basis.intervals import section_interval
from specgen.language.nodes import Node
from specgen.plan.plain.shape import Shape


@dataclass(frozen=True)
class Timing:
    total: str  # the iterations of the run
    logs: str
    evaluates: str
    val_phase: str
    validates: str  # either of the two
    val_units: str  # where a `val` phase is more than one pass
    first_val_units: str  # before any training
    evaluates_first: bool
    saves: str
    numbered_by: str  # `epoch` or `iter`
    phase_may_be_alone: bool  # without an evaluation, in a run that has some
    uses_last: bool
    uses_step: bool


def any_of(*conditions: str) -> str:
    return " or ".join(dict.fromkeys(conditions)) if all(conditions) else ""


def or_last(condition: str) -> str:
    return condition and f"{condition} or is_last"


def count_of(unit: str) -> str:
    return "iteration" if unit == "iters" else "(epoch + 1)"


def within_epochs(condition: str, unit: str, has: Shape) -> str:
    """A loop that looks after each iteration must wait for the epoch's end."""
    if unit == "iters" or has.whole_epochs:
        return condition
    return f"(step == steps and {condition})" if condition else "step == steps"


def due(interval: Interval, has: Shape) -> str:
    is_each_epoch = interval == Interval("epochs", "1")
    count = count_of(interval.unit)
    condition = "" if is_each_epoch else f"{count} % {interval.count} == 0"
    return within_epochs(condition, interval.unit, has)


def inner_due(interval: Interval) -> str:
    """For a line that stands in the inner loop, whatever the loop's shape."""
    if interval.unit == "iters":
        return f"iteration % {interval.count} == 0"
    return f"iteration % ({interval.count} * steps) == 0"


def or_last_iteration(condition: str, has: Shape) -> str:
    if has.whole_epochs:
        return f"{condition} or iteration == log.last or args.smoke"
    return or_last(condition)


def log_due(has: Shape, code: Code) -> str:
    interval = code.interval("log.every", "LOG_EVERY", has.spec["log.every"])
    if has.by_epoch and interval.unit == "iters":  # It counts within each epoch.
        condition = f"step % {interval.count} == 0 or step == steps"
        return f"{condition} or args.smoke" if has.whole_epochs else or_last(condition)
    return or_last_iteration(inner_due(interval), has)


def evaluation_due(has: Shape, code: Code) -> str:
    every = section_interval("eval", has, code)
    start = has.spec["eval.start"]
    if not (start or has.spec["eval.dynamic_intervals"]):
        return due(every, has)
    count = count_of(every.unit).strip("()")
    interval = every.count
    if has.spec["eval.dynamic_intervals"]:
        changes = code.value("eval.dynamic_intervals")
        interval = f"interval_at({count}, {interval}, {changes})"
    first = "0"
    if start:
        counted = Node(f"{str(start.value).split()[0]} {every.unit}", parts=start.parts)
        first = code.interval("eval.start", "EVAL_START", counted).count
    return within_epochs(f"is_due({count}, {interval}, {first})", every.unit, has)


def workflow_due(has: Shape, code: Code) -> tuple[str, str]:
    """When a `val` phase is due, and its units unless that is always one pass."""
    phases = has.spec["workflow"]
    is_fixed = not phases.variables()
    if has.by_epoch and is_fixed and phases.plain() == [["train", 1], ["val", 1]]:
        return or_last(due(Interval("epochs", "1"), has)), ""
    trained = "iteration // steps" if has.by_epoch else "iteration"
    units = f"due_val_units({code.value('workflow')}, {trained}, is_last)"
    if has.by_epoch and not has.whole_epochs:
        return "(step == steps or is_last) and val_units", units
    return "val_units", units


def save_intervals(has: Shape, code: Code) -> list[Interval]:
    intervals = [section_interval("checkpoint", has, code)]
    for number, hook in enumerate(has.hooks("checkpoint"), 2):
        stem = f"checkpoint_{number}"
        name = f"{stem}_every".upper()
        intervals.append(code.interval(f"hooks.{stem}", name, hook["every"]))
    return intervals


def plan_timing(has: Shape, code: Code) -> Timing:
    evaluates = or_last(evaluation_due(has, code)) if has.evaluates else ""
    val_phase, val_units = workflow_due(has, code) if has.val_phases else ("", "")
    occasions = [evaluates] if has.evaluates else []
    if has.val_phases:
        occasions.append(val_phase)
    logs = log_due(has, code)
    intervals = save_intervals(has, code)
    saves = or_last(any_of(*(due(interval, has) for interval in intervals)))
    length = code.value("epochs" if has.by_epoch else "iters")
    opens_with_val = has.val_phases and has.spec["workflow"].plain()[0][0] == "val"
    start = has.spec["eval.start"]
    starts_at_zero = str(start.value).split()[0] == "0" if start else opens_with_val
    return Timing(
        total=f"{length} * steps" if has.by_epoch else length,
        logs=logs,
        evaluates=evaluates,
        val_phase=val_phase,
        validates=any_of(*occasions),
        val_units=val_units,
        first_val_units=(
            f"due_val_units({code.value('workflow')}, 0, False)"
            if opens_with_val
            else ""
        ),
        evaluates_first=has.evaluates and starts_at_zero,
        saves=saves,
        numbered_by="epoch" if all(i.unit == "epochs" for i in intervals) else "iter",
        phase_may_be_alone=bool(
            has.val_phases and evaluates and evaluates != val_phase
        ),
        uses_last=any("is_last" in text for text in (saves, val_units, *occasions)),
        uses_step=has.ends_epochs
        or any("step " in text for text in (logs, saves, *occasions)),
    )
