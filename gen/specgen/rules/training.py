"""Rules for the step: losses, optimizers, schedules and hooks."""

from collections.abc import Iterator

from specgen.diagnostics import Problem
from specgen.nodes import Node
from specgen.rules.rule import Problems, conflict, idle, rule
from specgen.schema import resolve, root_schema
from specgen.traits import Traits, is_on


@rule
def losses_are_used(spec: Node, traits: Traits) -> Problems:
    if not traits.uses_forward and (traits.trains or spec["data.test"]):
        reason = (
            "where each optimizer has its own `loss`"
            if traits.trains
            else "in a test without the kind `loss`"
        )
        yield from idle(
            spec, "loss" if traits.detects or traits.trains else "forward loss", reason
        )
        if traits.trains:
            yield from idle(spec, "forward", reason)
    elif traits.uses_forward and traits.forward != "supervised":
        yield from idle(spec, "loss", "unless `forward` is `supervised`")


@rule
def selection_is_used(spec: Node, traits: Traits) -> Problems:
    in_step = traits.uses_forward and traits.forward == "supervised"
    if not in_step and not (traits.predicts and not spec["eval.predict"]):
        yield from idle(
            spec,
            "select",
            "where neither the step nor the evaluation calls `model(inputs)`",
        )
    elif spec["select.targets"] and not spec["select.inputs"]:
        yield Problem(
            "`select.targets` needs `select.inputs` beside it",
            spec["select.targets"].where,
        )
    elif (
        spec["select.inputs"]
        and not spec["select.targets"]
        and (in_step or spec["eval.type"])
    ):
        yield Problem(
            "`select.inputs` needs `select.targets` beside it",
            spec["select.inputs"].where,
        )


@rule
def the_script_can_step(spec: Node, traits: Traits) -> Problems:
    if not traits.trains:
        return
    if traits.fp16 and spec["bf16"].value:
        yield conflict(
            "`fp16` and `bf16` exclude each other", spec["bf16"], spec["fp16"]
        )
    if not traits.fp16:
        yield from idle(spec, "fp16.loss_scale", "while `fp16` is off")
    wanted = [("fp16", spec["fp16"])] * traits.fp16 + [
        ("accumulate", spec["accumulate"])
    ] * traits.accumulates
    wanted += [
        ("grad_clip", node["grad_clip"])
        for node in (spec, *traits.optimizers)
        if node["grad_clip"] and (node is spec or traits.several_optimizers)
    ]
    if traits.steps_itself:
        hint = (
            "give each entry of `optimizers` a `loss`, and the script does the stepping"
        )
        wanted += [
            ("every", node["every"]) for node in traits.optimizers if node["every"]
        ]
        wanted += [(f"dist: {traits.mode}", spec["dist.mode"])] * (
            traits.mode in ("dp", "fsdp")
        )
        for key, node in wanted:
            yield conflict(
                f"a model that steps by itself cannot have `{key}`",
                node,
                spec["forward"],
                hint,
            )
    elif (
        traits.several_optimizers
        and traits.forward == "train_step"
        and traits.uses_forward
    ):
        yield conflict(
            "under `train_step`, either all optimizers have a `loss` or none",
            spec["optimizers"],
            spec["forward"],
        )
    if traits.needs_closure:
        optimizer = spec["optimizers"] or spec["optimizer"]
        wanted += [("optimizers", spec["optimizers"])] * traits.several_optimizers
        wanted += [("dist: fsdp", spec["dist.mode"])] * traits.sharded
        wanted += [("paramwise", optimizer["paramwise"])] * optimizer[
            "paramwise"
        ].exists
        for key, node in wanted:
            yield conflict(
                f"LBFGS runs its own passes, so it cannot have `{key}`", node, optimizer
            )


@rule
def optimizer_arguments_agree(spec: Node, traits: Traits) -> Problems:
    for node in traits.optimizers if traits.trains else ():
        if node.is_call:
            continue
        name = node["type"].value
        if (
            node["nesterov"].value
            and name == "SGD"
            and (not is_on(node["momentum"]) or node["dampening"].value)
        ):
            yield Problem(
                "`nesterov` needs a `momentum` above 0 and no `dampening`",
                node["nesterov"].where,
            )
        for key in ("foreach", "differentiable"):
            if node["fused"].value and node[key].value:
                yield conflict(
                    f"`fused` and `{key}` exclude each other", node["fused"], node[key]
                )
        known = resolve(root_schema()["$defs"]["optimizer"], node)["properties"]
        schedule = node["momentum_schedule"] or spec["momentum_schedule"]
        if schedule and not {"momentum", "betas"} & known.keys():
            yield conflict(
                f"{name} has no momentum to schedule", schedule, node["type"]
            )
        elif (
            schedule
            and name in ("SGD", "RMSprop")
            and not node["momentum"]
            and schedule["policy"].value != "OneCycle"
        ):
            yield conflict(
                "`momentum_schedule` needs the optimizer's `momentum`",
                schedule,
                node["type"],
            )
        if (
            not node["weight_decay"]
            and name not in ("AdamW", "Muon")
            and not node["paramwise"].is_call
        ):
            keys = "bias_decay_mult norm_decay_mult dwconv_decay_mult"
            yield from idle(node["paramwise"], keys, "without a `weight_decay`")
    for key in ("lr_schedule", "momentum_schedule", "grad_clip"):
        if traits.several_optimizers and all(node[key] for node in traits.optimizers):
            yield from idle(spec, key, "where each optimizer has its own")


def schedules(spec: Node) -> Iterator[tuple[str, Node]]:
    for owner in (spec, *(node for _, node in spec["optimizers"].items())):
        for kind in ("lr", "momentum"):
            if (node := owner[f"{kind}_schedule"]) and not node.is_call:
                yield kind, node


@rule
def schedules_can_apply(spec: Node, traits: Traits) -> Problems:
    for kind, node in schedules(spec) if traits.trains else ():
        policy, by_epoch = node["policy"].value, node["by_epoch"]
        if by_epoch.value and policy in ("cyclic", "OneCycle"):
            yield Problem(
                f"`{policy}` counts iterations, so `by_epoch` cannot be true",
                by_epoch.where,
            )
        elif by_epoch.value and not traits.by_epoch and policy != "fixed":
            hint = "count in iterations, or give the run's length in `epochs`"
            yield conflict(
                "a schedule by epoch would never apply in an `iters` run",
                by_epoch,
                spec["iters"],
                hint,
            )
        if not node["warmup"]:
            yield from idle(
                node, "warmup_iters warmup_ratio warmup_by_epoch", "without `warmup`"
            )
        elif not node["warmup_iters"]:
            yield Problem("`warmup` needs `warmup_iters`", node["warmup"].where)
        if node[f"min_{kind}"] and node[f"min_{kind}_ratio"]:
            yield conflict(
                f"`min_{kind}` and `min_{kind}_ratio` exclude each other",
                node[f"min_{kind}_ratio"],
                node[f"min_{kind}"],
            )
        if isinstance(steps := node["step"].plain(), list) and steps != sorted(steps):
            yield Problem(
                "the milestones in `step` must be in rising order", node["step"].place
            )
        if node["three_phase"].value and node["pct_start"].value > 0.5:
            yield conflict(
                "with `three_phase`, `pct_start` can be 0.5 at most",
                node["pct_start"],
                node["three_phase"],
            )
        if (
            node["total_steps"]
            and spec["iters"]
            and node["total_steps"].value < spec["iters"].value
        ):
            yield conflict(
                "`total_steps` is shorter than the run",
                node["total_steps"],
                spec["iters"],
            )
        if policy == "CosineRestart":
            yield from periods_cover_the_run(spec, node)


def periods_cover_the_run(spec: Node, schedule: Node) -> Problems:
    periods = schedule["periods"]
    if len(periods.value) != len(schedule["restart_weights"].value):
        yield conflict(
            "`restart_weights` needs one weight for each of the `periods`",
            schedule["restart_weights"],
            periods,
        )
    length = spec["iters"] or (
        spec["epochs"] if schedule["by_epoch"].value is not False else None
    )
    if length and sum(periods.plain()) < length.value:
        yield conflict(
            f"the `periods` add up to {sum(periods.plain())}, but the run has {length.value}",
            periods,
            length,
        )


@rule
def hooks_are_single(_: Node, traits: Traits) -> Problems:
    for kind in ("ema", "early_stopping", "profiler", "set_epoch"):
        for extra in traits.hooks(kind)[1:]:
            yield conflict(
                f"a spec can have one `{kind}` hook", extra, traits.hooks(kind)[0]
            )


@rule
def visuals_have_outputs(_: Node, traits: Traits) -> Problems:
    if traits.forward == "supervised" and not traits.takes_turns:
        for name in (name for hook in traits.hooks("visual") for name in hook["names"]):
            if name.value not in ("inputs", "output", "targets"):
                yield Problem(
                    f"a supervised step has no output `{name.value}`",
                    name.place,
                    "it has `inputs`, `output` and `targets`",
                )


@rule
def schedules_are_functions(spec: Node, _traits: Traits) -> Problems:
    for owner in (spec, *(node for _, node in spec["optimizers"].items())):
        path = owner["lr_schedule._target_"] or owner["lr_schedule._ref_"]
        if str(path.value).startswith("torch.optim.lr_scheduler."):
            hint = "use a `policy`, or a function from `(iteration, max_iters)` to a factor"
            yield Problem(
                "a schedule cannot be one of torch's schedulers", path.place, hint
            )
