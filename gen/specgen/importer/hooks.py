"""Checkpoints, logs and the other hooks."""

from specgen.importer.averaging import (
    AVERAGING_HOOKS,
    carry_engine_ema,
    carry_mmcv_ema,
)
from specgen.importer.draft import Draft, Section, counted
from specgen.importer.project_hooks import carry_project_hook
from specgen.importer.projects import Project
from specgen.importer.values import as_setting
from specgen.importer.watching import carry_early_stopping

TRACKERS = {
    "Tensorboard": "tensorboard",
    "Wandb": "wandb",
    "Mlflow": "mlflow",
    "MLflow": "mlflow",
}
# The script does their work anyway, or they only check, time or draw.
NEEDLESS = (
    "NumClassCheckHook", "ClassNumCheckHook", "CheckInvalidLossHook", "IterTimerHook",
    "DistSamplerSeedHook", "ParamSchedulerHook", "RuntimeInfoHook", "MemoryProfilerHook",
)  # fmt: skip


def carry_checkpoints(hook: Section, by_epoch: bool, draft: Draft) -> None:
    """`by_epoch` is the runner's default for the hook."""
    if (kind := hook.take_type("CheckpointHook")) != "CheckpointHook":
        draft.todo("checkpoint", f"the hook `{kind}` has no counterpart")
    interval = hook.take("interval", -1)
    keep = hook.take("max_keep_ckpts", -1)
    unit = "epochs" if hook.take("by_epoch", by_epoch) else "iters"
    if unit == "epochs" and draft.unit == "iters":
        draft.note(
            "checkpoint",
            "Saving by epoch did nothing in a run by iteration; the interval counts iterations here.",
        )
        unit = "iters"
    every = (
        counted(interval, unit) if interval > 0 else counted(draft.length, draft.unit)
    )
    draft.set("checkpoint.every", every)
    draft.set("checkpoint.keep", keep if keep > 0 else None)
    draft.set("checkpoint.meta", as_setting(hook.take("meta"), "checkpoint", draft))
    if changed := [f"`{key}`" for key in hook.take_all(["out_dir", "filename_tmpl"])]:
        draft.note(
            "checkpoint",
            f"Names and folder are fixed, so there is no {' or '.join(changed)}.",
        )
    harmless = "save_last save_optimizer save_param_scheduler create_symlink sync_buffer file_client_args backend_args published_keys"
    draft.finish("checkpoint", hook, harmless)


def carry_tracker(hook: Section, draft: Draft) -> None:
    kind = hook.take_type()
    tracker = next((own for name, own in TRACKERS.items() if name in kind), None)
    if tracker:
        trackers = draft.spec.get("log", {}).get("to", [])
        draft.set("log.to", list(dict.fromkeys([*trackers, tracker])))
        if options := [key for key in hook.rest if key not in ("by_epoch", "interval")]:
            draft.note(
                "log",
                f"{tracker} is set up by its environment variables, not by {options}.",
            )
    elif "Text" not in kind and kind != "LocalVisBackend":
        draft.todo("log", f"the logger `{kind}` has no counterpart")


def carry_log(config: Section, interval: int | None, draft: Draft) -> None:
    if interval is not None:
        draft.set("log.every", counted(interval, "iters"))
    level = config.take("log_level", "INFO")
    names = {10: "DEBUG", 20: "INFO", 30: "WARNING", 40: "ERROR", "CRITICAL": "ERROR"}
    if (level := names.get(level, level)) != "INFO":
        draft.set("log.level", level)


def carry_profiler(hook: Section, draft: Draft) -> None:
    schedule = hook.section("schedule")
    count = hook.first("profile_times", "profile_iters")
    by_epoch = hook.take("by_epoch", True)
    skipped = schedule.take("skip_first", 0)
    if window := schedule.take_all(["wait", "warmup", "active"]):
        window["wait"] = window.get("wait", 0) + skipped
    elif by_epoch:
        draft.note("hooks", "`profiler` traces a few iterations, not a whole epoch.")
    else:
        window = {"wait": 0, "warmup": 0, "active": count or 1}
    draft.add_hook("profiler", **window)
    if left := [*schedule.rest, *hook.rest]:
        draft.note(
            "hooks", f"`profiler` writes one trace into `profile/`, without {left}."
        )


def carry_hook(hook: Section, project: Project, draft: Draft) -> None:
    entries = dict(hook.rest)
    kind = hook.take_type()
    is_engine = project.is_engine
    if kind in (AVERAGING_HOOKS[:1] if is_engine else AVERAGING_HOOKS):
        (carry_engine_ema if is_engine else carry_mmcv_ema)(kind, hook, draft)
    elif kind == "PreciseBNHook" and draft.unit == "epochs":
        options = {"samples": hook.take("num_samples", 8192)}
        draft.add_hook(
            "precise_bn", **options, **hook.take_all(["interval", "priority"])
        )
        draft.finish("hooks", hook)
    elif kind == "EmptyCacheHook":
        defaults = {"before_epoch": False, "after_epoch": True, "after_iter": False}
        if stages := [stage for stage, on in defaults.items() if hook.take(stage, on)]:
            draft.add_hook("empty_cache", at=stages)
        draft.finish("hooks", hook, "priority")
    elif kind == "EarlyStoppingHook" and "monitor" in hook.rest:
        carry_early_stopping(hook, draft)
    elif kind == "ProfilerHook":
        carry_profiler(hook, draft)
    elif kind == "SetEpochInfoHook":
        draft.add_hook("set_epoch")
    elif kind.endswith("VisualizationHook") and is_engine:
        if hook.take("draw") or hook.take("enable"):
            draft.note(
                "hooks", f"`{kind}` is left out; `eval.save_images` draws predictions."
            )
    elif kind not in NEEDLESS and (kind or hook.rest):
        carry_project_hook(kind, Section(hook.name, entries), project, draft)


def carry_visuals(hook: Section, draft: Draft) -> None:
    if not hook.rest.get("res_name_list"):
        draft.finish("hooks", hook)
        return
    hook.take_type()
    draft.add_hook(
        "visual",
        names=list(hook.take("res_name_list")),
        every=counted(hook.take("interval", 500), "iters"),
        range=[-1, 1] if hook.take("rerange", True) else [0, 1],
        bgr=hook.take("bgr2rgb", True),
        dir=as_setting(hook.take("output_dir", "visuals"), "hooks", draft),
    )
    draft.todo(
        "hooks",
        "`visual` needs its `names` at the top of what `train_step` returns, not under `results`",
    )
    draft.finish("hooks", hook, "filename_tmpl nrow padding")
