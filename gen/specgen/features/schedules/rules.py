"""Rules for rate and momentum schedules."""

from specgen.basis.rule import Problems, conflict, exclusive, idle, rule
from specgen.basis.traits import Traits, is_scheduler, unit_of
from specgen.language.diagnostics import Problem
from specgen.language.nodes import Node

SCHEDULERS = ("torch.optim.lr_scheduler", "timm.scheduler")


def has_one_floor(kind: str, node: Node) -> Problems:
    floor = f"min_{kind}"
    ratio = f"min_{kind}_ratio"
    if node[floor] and node[ratio]:
        yield exclusive(floor, ratio, node[ratio], node[floor])


def counts_what_the_run_has(node: Node, traits: Traits) -> Problems:
    policy = node["policy"].value
    by_epoch = node["by_epoch"]
    if policy == "plateau":
        yield from idle(node, "by_epoch", "on `plateau`, which counts evaluations")
    elif by_epoch.value and policy in ("cyclic", "OneCycle"):
        message = f"`{policy}` counts iterations, so `by_epoch` cannot be true"
        yield Problem(message, by_epoch.where)
    elif by_epoch.value and not traits.by_epoch and policy != "fixed":
        message = "a schedule by epoch would never apply in an `iters` run"
        hint = "count in iterations, or give the run's length in `epochs`"
        yield conflict(message, by_epoch, traits.spec["iters"], hint)


def options_agree(node: Node, iters: Node) -> Problems:
    if node["policy"].value == "YOLOX":  # It has a rise of its own.
        return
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
    periods = node["periods"]
    weights = node["restart_weights"]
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
    if not traits.trains:
        return
    for kind, node in traits.schedules:
        if not (node.is_call or is_scheduler(node)):
            yield from counts_what_the_run_has(node, traits)
            yield from has_one_floor(kind, node)
            yield from options_agree(node, spec["iters"])
            if node["policy"].value == "CosineRestart":
                yield from periods_cover_the_run(spec, node)


def phase_can_apply(phase: Node, traits: Traits) -> Problems:
    run_unit = "epochs" if traits.by_epoch else "iters"
    unit = phase["unit"].value or run_unit
    smooth = phase["smooth"].value
    if unit == "iters":
        yield from idle(phase, "smooth", "in a phase that counts iterations")
    elif not traits.by_epoch and not smooth:
        message = "a phase by epoch would never apply in an `iters` run"
        hint = "count in iterations, or add `smooth: true`"
        yield conflict(message, phase["unit"], traits.spec["iters"], hint)
    begin = phase["begin"]
    end = phase["end"]
    for edge in (begin, end):
        if edge and edge.value % 1 and not (smooth and unit == "epochs"):
            yield Problem("only a `smooth` phase takes parts of epochs", edge.where)
    if phase["three_phase"].value and phase["pct_start"].value > 0.5:
        message = "with `three_phase`, `pct_start` can be 0.5 at most"
        yield conflict(message, phase["pct_start"], phase["three_phase"])
    if end and end.value <= begin.value:
        yield conflict("a phase's `end` must come after its `begin`", end, begin)


@rule
def phases_can_apply(_: Node, traits: Traits) -> Problems:
    if not traits.trains:
        return
    for kind, node in traits.schedules:
        if isinstance(node.value, list):
            for phase in node:
                if phase.is_call:
                    message = "a function is a whole schedule, and cannot be a phase"
                    yield Problem(message, phase.where)
                else:
                    yield from phase_can_apply(phase, traits)
                    yield from has_one_floor(kind, phase)


def scheduler_fits(node: Node) -> Problems:
    call = node["scheduler"]
    every = node["every"]
    counts_epochs = unit_of(every) == "epochs"
    if call["t_in_epochs"] and call["t_in_epochs"].value != counts_epochs:
        message = "`t_in_epochs` and `every` name different units"
        yield conflict(message, call["t_in_epochs"], every, "remove `t_in_epochs`")
    is_factory = str(call.callee.value).endswith("create_scheduler_v2")
    if is_factory and (call["step_on_epochs"].value is not False) != counts_epochs:
        message = "`step_on_epochs` and `every` name different units"
        hint = "`1 iter` needs `step_on_epochs: false` and `updates_per_epoch`"
        yield conflict(message, call["step_on_epochs"] or call.callee, every, hint)


def rates_are_kept(schedule: Node, optimizer: Node, spec: Node) -> Problems:
    """These two schedulers give each group a learning rate of their own."""
    call = schedule["scheduler"]
    if str(call.callee.value).endswith(("OneCycleLR", "CyclicLR")):
        rules = Node() if optimizer["paramwise"].is_call else optimizer["paramwise"]
        entries = [entry for node in rules.walk() for entry in node.items()]
        factors = [node for key, node in entries if str(key).endswith("lr_mult")]
        if isinstance(call["max_lr"].value, list):
            factors = []
        for factor in filter(None, [*factors[:1], spec["auto_scale_lr"]]):
            message = (
                "this scheduler replaces the learning rates, and so their multipliers"
            )
            hint = "use `policy: OneCycle` or `policy: cyclic`"
            yield conflict(message, call.callee, factor, hint)


@rule
def schedulers_can_be_stepped(spec: Node, traits: Traits) -> Problems:
    for kind, node in traits.schedules:
        call = node["scheduler"] if is_scheduler(node) else node
        path = str(call.callee.value)
        place = call.callee.place
        is_known = kind == "lr" and path.startswith(SCHEDULERS)
        if is_known and "Plateau" in path:
            hint = "write `policy: plateau`, with the same options and a `metric`"
            yield Problem("this scheduler needs a metric", place, hint)
        elif is_known and node.is_call:
            hint = "write `{scheduler: {_target_: ...}, every: 1 epoch}`, or `1 iter`"
            yield Problem("a scheduler object goes under `scheduler`", place, hint)
        elif is_scheduler(node):
            yield from scheduler_fits(node)
    for node, optimizer in zip(traits.lr_schedules, traits.optimizers, strict=False):
        if is_scheduler(node):
            yield from rates_are_kept(node, optimizer, spec)
