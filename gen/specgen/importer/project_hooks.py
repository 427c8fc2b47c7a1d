"""Hooks that the project's own code builds, and that the script calls unchanged."""

from specgen.features.hooks import PRIORITIES
from specgen.importer.draft import Draft, Section, brief
from specgen.importer.projects import Project

# What these use of a runner is known to be there.
SERVED = (
    "YOLOXModeSwitchHook", "SyncNormHook", "PipelineSwitchHook", "MeanTeacherHook",
    "SyncBuffersHook", "SwitchRecipeHook",
)  # fmt: skip
BACKWARD_PRIORITY = PRIORITIES["ABOVE_NORMAL"]  # that of mmcv's OptimizerHook


def carry_receptive_fields(hook: Section, project: Project, draft: Draft) -> None:
    """mmdet's train.py has this hook rebuild the model. Only a search acts after that."""
    if hook.rest.get("mode", "search") == "search":
        cause = (
            "the dilations that it finds are in no checkpoint, so no run could resume"
        )
        draft.todo("hooks", f"`RFSearchHook` does not search here: {cause}")
    settings = project.config({"custom_hooks": [hook.rest]}, "prepare_model", draft)
    call = {"_target_": "mmdet.utils.rfnext_init_model", "_partial_": True}
    draft.set("prepare_model", call | {"cfg": settings})


def carry_project_hook(
    kind: str, hook: Section, project: Project, draft: Draft
) -> None:
    if project.choices.model or project.choices.dataset or not kind:
        remedy = f"port it and name it by `_target_`: {brief(hook.rest)}"
        draft.todo(
            "hooks", f"the hook `{kind or hook.name}` has no counterpart; {remedy}"
        )
        return
    if kind == "RFSearchHook":
        carry_receptive_fields(hook, project, draft)
        return
    priority = hook.take("priority")
    registry = "mmengine.registry" if project.is_engine else "mmcv.runner"
    call = {
        "_target_": f"{registry}.HOOKS.build",
        "cfg": project.config(hook.rest, "hooks", draft),
    }
    placed = {} if priority is None else {"priority": priority}
    draft.spec.setdefault("hooks", []).append(call | placed)
    rank = PRIORITIES.get(str(priority or "NORMAL").upper(), priority)
    if kind in SERVED:
        return
    if not project.is_engine and (priority == 0 or rank < BACKWARD_PRIORITY):
        order = "came before the backward pass, and comes after the update here"
        draft.todo("hooks", f"at its priority, `{kind}.after_train_iter` {order}")
    else:
        draft.note(
            "hooks",
            f"`{kind}` runs unchanged, and fails if it needs more of a runner than the script has. Checkpoints keep its state if it has `state_dict` and `load_state_dict`.",
        )
