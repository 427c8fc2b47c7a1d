"""mmcv's `lr_config` and `momentum_config`, and mmengine's `param_scheduler`."""

from collections.abc import Mapping
from typing import Any

from specgen.importer.draft import Draft, Section, brief, listed, spec_keys
from specgen.importer.values import as_setting
from specgen.language.schema import kinds, root_schema

OLD_POLICIES = {"cosine": "CosineAnnealing", "cosineanealing": "CosineAnnealing"}
WARMUP_KEYS = ("warmup_iters", "warmup_ratio", "warmup_by_epoch")
CYCLE_KEYS = (
    "pct_start", "anneal_strategy", "div_factor", "final_div_factor", "three_phase",
)  # fmt: skip
# mmengine's class, without `LR` or `Momentum`: the policy, and its keys' new names.
PHASES: dict[str, tuple[str, dict[str, str]]] = {
    "Constant": ("constant", {"factor": "factor"}),
    "Linear": ("linear", {"start_factor": "start_factor", "end_factor": "end_factor"}),
    "QuadraticWarmup": ("quadratic", {}),
    "Step": ("step", {"step_size": "step", "gamma": "gamma"}),
    "MultiStep": ("step", {"milestones": "step", "gamma": "gamma"}),
    "Exponential": ("exp", {"gamma": "gamma"}),
    "Poly": ("poly", {"power": "power", "eta_min": "min"}),
    "CosineAnnealing": (
        "CosineAnnealing",
        {"T_max": "period", "eta_min": "min", "eta_min_ratio": "min_ratio"},
    ),
    "OneCycle": (
        "OneCycle",
        {"eta_max": "max_lr", "total_steps": "period"} | {k: k for k in CYCLE_KEYS},
    ),
}


def carry_policy(settings: Section, kind: str, draft: Draft) -> None:
    key = f"{kind}_schedule"
    original = brief(settings.rest)
    if not settings.rest:
        return
    name = str(settings.first("policy", "type"))
    name = name.removesuffix("LrUpdaterHook").removesuffix("MomentumUpdaterHook")
    known = {policy.lower(): policy for policy in kinds(root_schema()["$defs"][key])}
    policy = (known | OLD_POLICIES).get(name.lower())
    if policy is None:
        draft.todo(
            key,
            f"the policy `{name}` has no counterpart, so the {kind} is constant; write it as a function: {original}",
        )
        return
    if policy == "YOLOX":
        carry_yolox(settings, original, draft)
        return
    if "target_lr" in settings.rest and policy == "CosineAnnealing":
        settings.rest["min_lr"] = settings.take("target_lr")
    block = {"policy": policy} | settings.take_all(spec_keys(key, policy=policy))
    draft.finish(key, settings)
    by_epoch = block.pop("by_epoch", None)
    if draft.unit == "iters" and by_epoch and policy != "fixed":
        draft.todo(
            key,
            f"mmcv never applied this schedule by epoch in a run by iteration, so it is left out: {original}",
        )
        return
    if (
        draft.unit == "iters"
        and by_epoch is None
        and kind == "momentum"
        and policy not in ("cyclic", "OneCycle")
    ):
        draft.note(
            key, "mmcv never applied this in a run by iteration; here it applies."
        )
    if draft.unit == "epochs" and policy not in ("fixed", "cyclic", "OneCycle"):
        block = {
            "policy": policy,
            "by_epoch": by_epoch is None or bool(by_epoch),
        } | block
    if not block.get("warmup"):
        block = {k: v for k, v in block.items() if k not in ("warmup", *WARMUP_KEYS)}
    if isinstance(block.get("step"), (list, tuple)):
        block["step"] = milestones(block["step"], key, draft)
    if isinstance(block.get("max_lr"), (list, tuple, Mapping)):
        draft.todo(
            key,
            f"a `max_lr` per group has no counterpart, so the learning rate is constant: {original}",
        )
    elif block != {"policy": "fixed"} and block.get("step") != []:
        draft.set(key, as_setting(block, key, draft))
    elif block.get("warmup"):
        warmup = {k: v for k, v in block.items() if k.startswith("warmup")}
        draft.set(key, {"policy": "fixed"} | warmup)


def carry_yolox(settings: Section, original: str, draft: Draft) -> None:
    """Whatever shape `warmup` names, this policy's rise is quadratic."""
    rises = settings.take("warmup")
    by_epoch = settings.take("by_epoch", True)
    if by_epoch or (settings.rest.get("warmup_iters") and not rises):
        cause = "by epoch" if by_epoch else "without `warmup`"
        draft.todo("lr_schedule", f"`YOLOX` {cause} has no counterpart: {original}")
        return
    block = {"policy": "YOLOX", "warmup_ratio": 0.1}
    block |= settings.take_all(spec_keys("lr_schedule", policy="YOLOX"))
    draft.finish("lr_schedule", settings)
    draft.set("lr_schedule", as_setting(block, "lr_schedule", draft))


def milestones(steps: Any, key: str, draft: Draft) -> list[Any]:
    """mmcv stops at the first milestone not yet reached, so a lower one waits for it."""
    reached = [max(steps[: index + 1]) for index in range(len(steps))]
    if reached != list(steps):
        draft.note(key, f"mmcv took the milestones {list(steps)} as {reached}.")
    return reached


def phase_block(settings: Section, draft: Draft) -> tuple[str, dict[str, Any] | None]:
    original = brief(settings.rest)
    name = settings.take_type()
    kind = "momentum" if name.endswith("Momentum") else "lr"
    stem = name.removesuffix("Momentum").removesuffix("LR")
    if name.endswith("ParamScheduler") and settings.take("param_name") == "lr":
        stem = name.removesuffix("ParamScheduler")
    key = f"{kind}_schedule"
    if stem not in PHASES or isinstance(settings.rest.get("eta_max"), (list, tuple)):
        draft.todo(key, f"the scheduler `{name}` has no counterpart: {original}")
        return key, None
    policy, names = PHASES[stem]
    by_epoch = settings.take("by_epoch", True)
    smooth = settings.take("convert_to_iter_based", False)
    if by_epoch and not smooth and draft.unit == "iters":
        draft.todo(
            key,
            f"mmengine never stepped this scheduler by epoch in a run by iteration, so it is left out: {original}",
        )
        return key, None
    block: dict[str, Any] = {
        "policy": policy,
        "unit": "epochs" if by_epoch else "iters",
    }
    block |= {"smooth": True} if smooth else {}
    block |= {k: v for k, v in settings.take_all(["begin", "end"]).items() if v}
    for old, value in settings.take_all(names).items():
        block[names[old].replace("min", f"min_{kind}")] = value
    draft.finish(key, settings, "verbose")
    return key, None if block.get("step") == [] else as_setting(block, key, draft)


def carry_phases(config: Section, draft: Draft) -> None:
    schedulers = config.rest.get("param_scheduler")
    if isinstance(schedulers, Mapping) and "type" not in schedulers:
        config.take("param_scheduler")
        for name, own in schedulers.items():
            target = draft.spec.get("optimizers", {}).get(name)
            if target is None:
                draft.todo("lr_schedule", f"`param_scheduler.{name}` has no optimizer")
            else:
                add_phases(
                    [Section(f"param_scheduler.{name}", s) for s in listed(own)],
                    target,
                    draft,
                )
    else:
        add_phases(config.sections("param_scheduler"), draft.spec, draft)


def add_phases(schedulers: list[Section], target: dict[str, Any], draft: Draft) -> None:
    for settings in schedulers:
        key, block = phase_block(settings, draft)
        if block:
            target.setdefault(key, []).append(block)
