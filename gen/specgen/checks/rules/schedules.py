"""Rules for rate and momentum schedules."""

from specgen.checks.rules.rule import Problems, conflict, exclusive, idle, rule
from specgen.checks.traits import Traits
from specgen.language.diagnostics import Problem
from specgen.language.nodes import Node

TORCH_SCHEDULERS = "torch.optim.lr_scheduler."


def has_one_floor(kind: str, node: Node) -> Problems:
    floor, ratio = f"min_{kind}", f"min_{kind}_ratio"
    if node[floor] and node[ratio]:
        yield exclusive(floor, ratio, node[ratio], node[floor])


def counts_what_the_run_has(node: Node, traits: Traits) -> Problems:
    policy, by_epoch = node["policy"].value, node["by_epoch"]
    if by_epoch.value and policy in ("cyclic", "OneCycle"):
        message = f"`{policy}` counts iterations, so `by_epoch` cannot be true"
        yield Problem(message, by_epoch.where)
    elif by_epoch.value and not traits.by_epoch and policy != "fixed":
        message = "a schedule by epoch would never apply in an `iters` run"
        hint = "count in iterations, or give the run's length in `epochs`"
        yield conflict(message, by_epoch, traits.spec["iters"], hint)


def options_agree(node: Node, iters: Node) -> Problems:
    if not node["warmup"]:
        keys = "warmup_iters warmup_ratio warmup_by_epoch"
        yield from idle(node, keys, "without `warmup`")
    elif not node["warmup_iters"]:
        yield Problem("`warmup` needs `warmup_iters`", node["warmup"].where)
    if isinstance(steps := node["step"].plain(), list) and steps != sorted(steps):
        message = "the milestones in `step` must be in rising order"
        yield Problem(message, node["step"].place)
    if node["three_phase"].value and node["pct_start"].value > 0.5:
        message = "with `three_phase`, `pct_start` can be 0.5 at most"
        yield conflict(message, node["pct_start"], node["three_phase"])
    if (total := node["total_steps"]) and iters and total.value < iters.value:
        yield conflict("`total_steps` is shorter than the run", total, iters)


def periods_cover_the_run(spec: Node, node: Node) -> Problems:
    periods, weights = node["periods"], node["restart_weights"]
    if len(periods.value) != len(weights.value):
        message = "`restart_weights` needs one weight for each of the `periods`"
        yield conflict(message, weights, periods)
    by_epoch = node["by_epoch"].value is not False
    length = spec["iters"] or (spec["epochs"] if by_epoch else None)
    if length and (total := sum(periods.plain())) < length.value:
        message = f"the `periods` add up to {total}, but the run has {length.value}"
        yield conflict(message, periods, length)


@rule
def policies_can_apply(spec: Node, traits: Traits) -> Problems:
    for kind, node in traits.schedules if traits.trains else ():
        if not node.is_call:
            yield from counts_what_the_run_has(node, traits)
            yield from has_one_floor(kind, node)
            yield from options_agree(node, spec["iters"])
            if node["policy"].value == "CosineRestart":
                yield from periods_cover_the_run(spec, node)


def phase_can_apply(phase: Node, traits: Traits) -> Problems:
    run_unit = "epochs" if traits.by_epoch else "iters"
    unit, smooth = phase["unit"].value or run_unit, phase["smooth"].value
    if unit == "iters":
        yield from idle(phase, "smooth", "in a phase that counts iterations")
    elif not traits.by_epoch and not smooth:
        message = "a phase by epoch would never apply in an `iters` run"
        hint = "count in iterations, or add `smooth: true`"
        yield conflict(message, phase["unit"], traits.spec["iters"], hint)
    begin, end = phase["begin"], phase["end"]
    for edge in (begin, end):
        if edge and edge.value % 1 and not (smooth and unit == "epochs"):
            yield Problem("only a `smooth` phase takes parts of epochs", edge.where)
    if end and end.value <= begin.value:
        yield conflict("a phase's `end` must come after its `begin`", end, begin)


@rule
def phases_can_apply(_: Node, traits: Traits) -> Problems:
    for kind, node in traits.schedules if traits.trains else ():
        for phase in node if isinstance(node.value, list) else ():
            if phase.is_call:
                message = "a function is a whole schedule, and cannot be a phase"
                yield Problem(message, phase.where)
            else:
                yield from phase_can_apply(phase, traits)
                yield from has_one_floor(kind, phase)


@rule
def schedules_are_functions(_: Node, traits: Traits) -> Problems:
    for kind, node in traits.schedules:
        if kind == "lr" and str(node.callee.value).startswith(TORCH_SCHEDULERS):
            message = "a schedule cannot be one of torch's schedulers"
            hint = "use a `policy`, or a function from `(iteration, max_iters)` to a factor"
            yield Problem(message, node.callee.place, hint)
