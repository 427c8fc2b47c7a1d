"""Checkpoints, logs and the other hooks."""

from specgen.tools.importer.draft import Draft, Section, brief, counted
from specgen.tools.importer.values import as_setting
from specgen.tools.importer.watching import carry_early_stopping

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
    interval, keep = hook.take("interval", -1), hook.take("max_keep_ckpts", -1)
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


def carry_ema(hook: Section, is_engine: bool, draft: Draft) -> None:
    options = hook.take_all(["momentum", "interval", "warm_up", "priority"])
    if is_engine:
        options["warm_up"] = 0
        kind = hook.take("ema_type", "ExponentialMovingAverage")
        if kind != "ExponentialMovingAverage":
            draft.todo(
                "hooks",
                f"`{kind}` changes its momentum as it goes; here it is constant",
            )
    elif options.get("interval", 1) > 1:
        draft.note(
            "hooks",
            "mmcv raised `momentum` to the power of `interval`; here it is taken as it is.",
        )
    draft.add_hook("ema", **options)
    hook.drop_unset()
    draft.finish("hooks", hook, "resume_from strict_load")


def carry_profiler(hook: Section, draft: Draft) -> None:
    schedule = hook.section("schedule")
    count = hook.first("profile_times", "profile_iters")
    by_epoch, skipped = hook.take("by_epoch", True), schedule.take("skip_first", 0)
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


def carry_hook(hook: Section, is_engine: bool, draft: Draft) -> None:
    original, kind = brief(hook.rest), hook.take_type()
    if kind == "EMAHook":
        carry_ema(hook, is_engine, draft)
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
    elif kind not in NEEDLESS:
        draft.todo(
            "hooks",
            f"the hook `{kind or hook.name}` has no counterpart; port it and name it by `_target_`: {original}",
        )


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
