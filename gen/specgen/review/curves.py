"""A spec's schedules as numbers, computed by the code that its script holds."""

from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

from specgen.basis.literals import literal
from specgen.emit.imports import import_lines
from specgen.emit.library import SHARED_FOLDERS, free_names
from specgen.emit.link import gather, join_definitions
from specgen.emit.rendering import sources_of
from specgen.emit.templating import fill
from specgen.features.schedules.policies import Schedule
from specgen.language.diagnostics import Problem, SpecError
from specgen.language.nodes import Node
from specgen.plan import Plan

POINTS = 2000


@dataclass(frozen=True)
class Curve:
    """The value of `name` at some iterations, counted from 0; or a `remark` instead."""

    name: str
    iterations: tuple[int, ...] = ()
    values: tuple[float, ...] = ()
    remark: str = ""


def sampled(length: int) -> tuple[int, ...]:
    """Every iteration of a short run; of a long one the start, and an even spread."""
    spread = {n * (length - 1) // POINTS for n in range(POINTS + 1)}
    return tuple(sorted(spread | set(range(min(length, POINTS)))))


def link_schedule(plan: Plan, schedule: Schedule) -> Any:
    """The script's function, with all that it uses."""
    body = fill("full/schedule.py.j2", schedule=schedule)
    flags = {name: node.plain() for name, node in plan.has.spec["vars"].items()}
    names: dict[str, Any] = {"__name__": __name__, "args": SimpleNamespace(**flags)}
    linked = gather(
        free_names(body), sources_of(plan, SHARED_FOLDERS), frozenset(names)
    )
    constants = [f"{c.name} = {c.expression}" for c in linked.constants]
    support = join_definitions(linked.support)
    source = "\n".join([import_lines(linked.imports), *constants, support, body])
    exec(source, names)  # noqa: S102 - our own support code, and the spec's literals
    return names[schedule.name]


def follow(
    plan: Plan, schedule: Schedule, base: float, iters_per_epoch: int
) -> tuple[tuple[int, ...], tuple[float, ...]]:
    function = link_schedule(plan, schedule)
    epochs = plan.has.spec["epochs"].value or 0
    length = plan.has.spec["iters"].value or epochs * iters_per_epoch
    progress = SimpleNamespace(
        epochs=epochs, max_iters=length, iters_per_epoch=iters_per_epoch, scores={}
    )
    iterations = sampled(length)
    values = []
    for iteration in iterations:
        progress.iteration = progress.elapsed = iteration
        progress.epoch = iteration // iters_per_epoch
        values.append(float(function(base, progress)))
    return iterations, tuple(values)


def base_value(kind: str, optimizer: Node, schedule: Node) -> float | None:
    """What the optimizer is built with. None where only its own code knows."""
    if kind == "lr":
        peaks = [phase["max_lr"] for phase in schedule if phase["max_lr"]]
        value = (peaks[0] if peaks else optimizer["lr"]).value
    elif optimizer["betas"]:
        value = next(iter(optimizer["betas"])).value
    else:
        value = optimizer["momentum"].value
        if value is None and not optimizer.is_call:
            name = optimizer["type"].value
            value = {"SGD": 0, "RMSprop": 0, "Muon": 0.95}.get(name, 0.9)
    return float(value) if isinstance(value, (int, float)) else None


def curves_of(plan: Plan, iters_per_epoch: int, global_batch: int) -> list[Curve]:
    spec = plan.has.spec
    curves = []
    planned = {optimizer.name: optimizer for optimizer in plan.optimizers}
    scaled_from = spec["auto_scale_lr.base_batch_size"].value
    for owner, node in spec["optimizers"].items() or [
        ("", n) for n in spec["optimizer"]
    ]:
        for kind in ("lr", "momentum"):
            name = f"{kind} of {owner}" if owner else kind
            key = f"{kind}_schedule"
            written = node[key] if owner and node[key] else spec[key]
            schedule = getattr(planned[literal(owner)], kind)
            base = base_value(kind, node, written)
            if base is not None and kind == "lr" and scaled_from:
                base *= global_batch / scaled_from
            if any(inner.is_call for inner in written.walk()):
                curves.append(
                    Curve(name, remark="set by your function, which is not run here")
                )
            elif schedule:
                remark = "as a factor on the optimizer's own" if base is None else ""
                try:
                    points = follow(
                        plan, schedule, 1.0 if base is None else base, iters_per_epoch
                    )
                except (
                    SystemExit,
                    ArithmeticError,
                ) as error:  # the script's own refusal
                    message = f"the script would stop: {error}"
                    raise SpecError(Problem(message, written.where)) from None
                curves.append(Curve(name, *points, remark))
            elif base is not None and (
                kind == "lr" or node["momentum"] or node["betas"]
            ):
                curves.append(Curve(name, remark=f"constant at {base:g}"))
    return curves
