"""The optimizer with its parameter rules, and what surrounds its step."""

from collections.abc import Mapping
from typing import Any

from specgen.importer.draft import Draft, Section, brief, spec_keys
from specgen.importer.projects import Project
from specgen.importer.values import as_data, as_setting
from specgen.language.schema import kinds, root_schema

DECAY_RULES = ("bias_decay_mult", "norm_decay_mult", "dwconv_decay_mult")
DEFAULT_CONSTRUCTORS = ("DefaultOptimizerConstructor", "DefaultOptimWrapperConstructor")
PROJECT_OPTIMIZERS = {
    ("mmcls", "Lamb"): "mmcls.core.optimizers.Lamb",
    ("mmpretrain", "Lamb"): "mmpretrain.engine.optimizers.Lamb",
    ("mmpretrain", "LARS"): "mmpretrain.engine.optimizers.LARS",
}
STEP_HOOKS = (
    "OptimizerHook",
    "DistOptimizerHook",
    "Fp16OptimizerHook",
    "GradientCumulativeOptimizerHook",
    "GradientCumulativeFp16OptimizerHook",
)
SCALER_KEYS = ("init_scale", "growth_factor", "backoff_factor", "growth_interval")


def parameter_rules(rules: Section, decays: bool, key: str, draft: Draft) -> Any:
    rules.take("bypass_duplicate")
    if rules.take("_delete"):
        draft.note(key, f"`{rules.path('_delete')}`, a typo, never had an effect.")
    result = rules.take_all(spec_keys("paramwise"))
    custom_keys = Section(rules.path("custom_keys"), result.get("custom_keys"))
    for name in list(custom_keys.rest):
        multipliers = custom_keys.section(name)
        known = multipliers.take_all(["lr_mult", "decay_mult"])
        result["custom_keys"] = {**result["custom_keys"], name: known}
        draft.finish(key, multipliers)
    draft.finish(key, rules)
    idle = () if decays else DECAY_RULES
    return {
        name: rule for name, rule in result.items() if name not in idle and rule != {}
    }


def is_default(constructor: Any) -> bool:
    return (
        not constructor or str(constructor).rpartition(".")[2] in DEFAULT_CONSTRUCTORS
    )


def constructed_block(
    settings: Section, owner: Section, key: str, project: Project, draft: Draft
) -> dict[str, Any]:
    """The project's own constructor makes the parameter groups."""
    entries = owner.take_all(["constructor", "paramwise_cfg"])
    own = settings.take_all(settings.rest)
    if project.is_engine:
        builder = "mmengine.optim.build_optim_wrapper"
        entries = entries | {"optimizer": own}
    elif project.family in ("mmdet", "mmseg"):  # They have a registry of their own.
        builder = f"{project.package}.core.build_optimizer"
        entries = own | entries
    else:
        builder = "mmcv.runner.build_optimizer"
        entries = own | entries
    return {"_target_": builder, "cfg": as_data(entries, key, draft)}


def optimizer_block(
    settings: Section, owner: Section, key: str, project: Project, draft: Draft
) -> dict[str, Any]:
    """`owner` holds the parameter rules: the optimizer in mmcv, the wrapper later."""
    if not (is_default(owner.rest.get("constructor")) or project.choices.model):
        return constructed_block(settings, owner, key, project, draft)
    name = settings.take_type()
    constructor = owner.take("constructor")
    rules = Section(
        owner.path("paramwise_cfg"), owner.first("paramwise_cfg", "paramwise_options")
    )
    decays = bool(settings.rest.get("weight_decay")) or name == "AdamW"
    if not is_default(constructor):
        draft.todo(
            key,
            f"the optimizer constructor `{constructor}` with {brief(rules.rest)} has no counterpart; give `paramwise` a function that returns its groups",
        )
        rules.rest.clear()
    paramwise = parameter_rules(rules, decays, key, draft)
    if paramwise.keys() & {"bias_lr_mult", *DECAY_RULES}:
        paramwise["convention"] = "mmengine" if project.is_engine else "mmcv"
    if name in kinds(root_schema()["$defs"]["optimizer"]):
        block = {"type": name} | settings.take_all(spec_keys("optimizer", type=name))
    else:
        target = PROJECT_OPTIMIZERS.get((project.package, name))
        if not target:
            draft.todo(
                key, f"`{name}` is not in torch.optim; correct the path in `_target_`"
            )
        if not name.isidentifier():
            name = "Optimizer"
        guess = f"{project.package or 'your_project'}.optimizers.{name}"
        block = {"_target_": target or guess} | settings.take_all(settings.rest)
    draft.finish(key, settings)
    block |= {"paramwise": paramwise} if paramwise else {}
    return dict(as_setting(block, key, draft))


def carry_clipping(clip: Section, draft: Draft) -> None:
    if (kind := clip.take_type("norm")) != "norm":
        draft.todo(
            "grad_clip",
            f"clipping by `{kind}` with {brief(clip.rest)} has no counterpart",
        )
        return
    if (limit := clip.take("max_norm")) is not None:
        order = clip.take("norm_type", 2)
        if order == float("inf"):
            order = "inf"
        draft.set(
            "grad_clip",
            limit if order == 2 else {"max_norm": limit, "norm_type": order},
        )
    draft.finish("grad_clip", clip, "foreach")


def carry_fp16(scale: Any, draft: Draft) -> None:
    if isinstance(scale, Mapping):
        options = Section("loss_scale", scale)
        scale = options.take_all(SCALER_KEYS) or "dynamic"
        draft.finish("fp16", options)
    draft.set("fp16", True if scale == "dynamic" else {"loss_scale": scale})


def carry_accumulation(count: Any, draft: Draft) -> None:
    if count not in (None, 1):
        draft.set("accumulate", count)
        draft.set("weigh_by", "batches")


def carry_step_hook(config: Section, draft: Draft) -> None:
    has_fp16 = config.rest.get("fp16") not in (None, False)
    if config.rest.get("fp16") in (True, False):
        config.take("fp16")
    hook = config.section("optimizer_config")
    fp16 = config.section("fp16")
    if (kind := hook.take_type("OptimizerHook")) not in STEP_HOOKS:
        draft.todo("optimizer", f"the optimizer hook `{kind}` has no counterpart")
    carry_clipping(hook.section("grad_clip"), draft)
    carry_accumulation(hook.first("cumulative_iters", "update_interval"), draft)
    if has_fp16 or "Fp16" in kind or hook.take("use_fp16"):
        carry_fp16(hook.take("loss_scale", fp16.take("loss_scale", 512.0)), draft)
    draft.finish("fp16", fp16)
    harmless = "coalesce bucket_size_mb distributed detect_anomalous_params use_fp16"
    draft.finish("optimizer", hook, harmless)


def is_several(entries: Mapping[str, Any]) -> bool:
    return bool(entries) and all(isinstance(e, Mapping) for e in entries.values())


def carry_mmcv_optimizers(config: Section, project: Project, draft: Draft) -> None:
    source = "optimizers" if config.rest.get("optimizers") else "optimizer"
    settings = config.section(source)
    has_hook = config.rest.get("optimizer_config") is not None
    if not is_several(settings.rest):
        block = optimizer_block(settings, settings, "optimizer", project, draft)
        draft.set("optimizer", block)
        if not has_hook and (
            source == "optimizers" or "optimizer_config" in config.rest
        ):
            draft.todo(
                "optimizer",
                "without an `optimizer_config` the model may step by itself, but the script steps a single `optimizer`; let `train_step` return its loss",
            )
        carry_step_hook(config, draft)
        return
    blocks = {}
    for name in list(settings.rest):
        own = settings.section(name)
        blocks[name] = optimizer_block(own, own, "optimizers", project, draft)
    draft.set("optimizers", blocks)
    draft.set("forward", "train_step")
    if left := {
        k: v
        for k, v in config.take_all(["optimizer_config", "fp16"]).items()
        if k == "fp16" or any(Section(k, v).rest.values())
    }:
        draft.todo(
            "optimizers",
            f"a model that steps by itself cannot have {brief(left)}; give each optimizer a `loss`",
        )


def carry_wrapper(config: Section, project: Project, draft: Draft) -> None:
    wrapper = config.section("optim_wrapper")
    config.take("optimizer")  # By now only a name that the wrapper refers to.
    if "optimizer" not in wrapper.rest:
        carry_several_wrappers(wrapper, project, draft)
        return
    kind = wrapper.take_type("OptimWrapper")
    settings = wrapper.section("optimizer")
    draft.set(
        "optimizer", optimizer_block(settings, wrapper, "optimizer", project, draft)
    )
    carry_clipping(wrapper.section("clip_grad"), draft)
    carry_accumulation(wrapper.take("accumulative_counts"), draft)
    if kind == "AmpOptimWrapper":
        scale = wrapper.take("loss_scale", "dynamic")
        if "bfloat16" in str(wrapper.take("dtype")):
            draft.set("bf16", True)
        else:
            carry_fp16(scale, draft)
    elif kind != "OptimWrapper":
        draft.todo("optimizer", f"the wrapper `{kind}` has no counterpart")
    draft.finish("optimizer", wrapper)
    if draft.spec.get("forward") == "mmengine_step":
        draft.spec.pop("weigh_by", None)
        for key in [
            key for key in ("grad_clip", "accumulate", "fp16") if key in draft.spec
        ]:
            setting = f"`{key}: {brief(draft.spec.pop(key))}`"
            remedy = "do that in its `train_step`"
            draft.todo(
                "forward", f"a model that steps itself cannot have {setting}; {remedy}"
            )


def carry_several_wrappers(wrappers: Section, project: Project, draft: Draft) -> None:
    blocks = {}
    for name in [k for k, v in wrappers.rest.items() if isinstance(v, Mapping)]:
        wrapper = wrappers.section(name)
        settings = wrapper.section("optimizer")
        blocks[name] = optimizer_block(settings, wrapper, "optimizers", project, draft)
        if wrapper.rest.get("type") == "OptimWrapper":
            wrapper.take_type()
        draft.finish("optimizers", wrapper)
    draft.set("optimizers", blocks)
    draft.set("forward", "mmengine_step")
    draft.finish("optimizers", wrappers, "constructor type")


def carry_lr_scaling(config: Section, draft: Draft) -> None:
    scaling = config.section("auto_scale_lr")
    if scaling.take("enable"):
        draft.set("auto_scale_lr", scaling.take("base_batch_size"))
        draft.finish("auto_scale_lr", scaling)
