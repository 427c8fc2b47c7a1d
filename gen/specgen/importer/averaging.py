"""The projects' kinds of moving average."""

from specgen.importer.draft import Draft, Section

AVERAGING_HOOKS = ("EMAHook", "ExpMomentumEMAHook", "LinearMomentumEMAHook")
# mmengine's `ema_type`, with its `ramp` and its default `gamma`.
RAMPS = {"ExpMomentumEMA": ("exp", 2000), "MomentumAnnealingEMA": ("inverse", 100)}


def carry_mmcv_ema(kind: str, hook: Section, draft: Draft) -> None:
    options = hook.take_all(["momentum", "interval", "warm_up", "priority"])
    if kind != "EMAHook" and not hook.take("skip_buffers"):
        options["buffers"] = True
    if kind == "ExpMomentumEMAHook":
        options |= {"ramp": "exp", "gamma": hook.take("total_iter", 2000)}
    elif options.get("interval", 1) > 1:
        draft.note(
            "hooks",
            "mmcv raised `momentum` to the power of `interval`; here it is taken as it is.",
        )
    # Without a momentum, a spec's average would warm up in a way of its own.
    draft.add_hook("ema", **{"momentum": 0.0002} | options)
    hook.drop_unset()
    draft.finish("hooks", hook, "resume_from")


def carry_engine_ema(_: str, hook: Section, draft: Draft) -> None:
    options = hook.take_all(["momentum", "interval", "priority"])
    kind = Section("", {"type": hook.take("ema_type")}).take_type()
    if kind in RAMPS:
        ramp, gamma = RAMPS[kind]
        options |= {"ramp": ramp, "gamma": hook.take("gamma", gamma)}
    else:
        options["warm_up"] = 0
        if kind not in ("", "ExponentialMovingAverage"):
            draft.todo(
                "hooks", f"`{kind}` has no counterpart; the momentum is constant"
            )
    options["copies"] = hook.take("begin_iter") or 1
    if hook.take("update_buffers"):
        options["buffers"] = True
    if not hook.take("evaluate_on_ema", True):
        draft.todo("hooks", "`evaluate_on_ema = False`: the average is what is scored")
    if hook.take("evaluate_on_origin"):
        draft.note("hooks", "Only the average is scored, not the trained weights too.")
    draft.add_hook("ema", **options)
    hook.drop_unset()
    draft.finish("hooks", hook, "strict_load device")
