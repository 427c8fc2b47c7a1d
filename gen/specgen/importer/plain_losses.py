"""The loss of a model that the user puts in place of the project's."""

from collections.abc import Mapping
from typing import Any

from specgen.importer.draft import Draft, Section, brief
from specgen.importer.plain_scores import IGNORED_LABEL, Block, head_of
from specgen.importer.projects import Project
from specgen.importer.values import as_setting

MIXING = ("augments", "batch_augments", "blending", "mixup", "cutmix")
DUTIES = {
    "loss_dict": "Your model is called with the batch, and must return a dict of losses.",
    "mmengine": "Your model must be an mmengine model: a `data_preprocessor`, `mode='loss'` and `val_step`.",
    "mmengine_step": "Your model must be an mmengine model, whose `train_step(data, optim_wrapper)` steps the optimizers.",
    "train_step": "Your model needs `train_step(batch, optimizer)`, which returns `loss`, `log_vars` and `num_samples`.",
}


def torch_loss(loss: Section) -> Block:
    """The same loss in torch, if there is one. What it cannot do stays in `loss`."""
    kind = loss.take_type()
    if kind in ("L1Loss", "MSELoss", "CrossEntropyLoss"):
        return {"_target_": f"torch.nn.{kind}"}
    mode = loss.take("mode", "original")
    if kind != "LabelSmoothLoss" or mode not in ("original", "classy_vision"):
        return {}
    loss.take("num_classes")
    share = loss.take("label_smooth_val", 0)
    if mode != "original":
        share = share / (1 + share)
    return {"_target_": "torch.nn.CrossEntropyLoss", "label_smoothing": share}


def carry_loss(model: Mapping[str, Any], draft: Draft) -> None:
    """The script computes the loss, so the head's own has to be written out."""
    head = head_of(model)
    call: Block = {}
    losses = [
        loss
        for owner in (head, Section("model", model))
        for key, value in list(owner.rest.items())
        if "loss" in str(key) and isinstance(value, (Mapping, list, tuple))
        for loss in owner.sections(key)
    ]
    for loss in losses:
        original = f"`{loss.name.removesuffix('[0]')} = {brief(loss.rest)}`"
        if call or not (call := torch_loss(loss)):
            draft.todo("loss", f"{original} is not computed; name yours in `loss`")
            continue
        usual = {"loss_weight": 1, "reduction": "mean"}
        loss.rest = {k: v for k, v in loss.rest.items() if v and usual.get(k) != v}
        loss.name = loss.name.removesuffix("[0]")
        draft.finish("loss", loss, "loss_name avg_non_ignore")
    if not losses and "MultiLabel" in (kind := head.take_type()):
        draft.todo("loss", f"the loss of `{kind}` is not computed; name it in `loss`")
    default = {"_target_": "torch.nn.CrossEntropyLoss"}
    call = call or dict(default)
    if call["_target_"] == default["_target_"]:
        if "decode_head" in model:
            call["ignore_index"] = head.take("ignore_index", IGNORED_LABEL)
            draft.note(
                "loss",
                "The mean leaves out ignored pixels, as under mmseg's `avg_non_ignore=True`.",
            )
        if share := head.take("label_smooth_eps"):
            call["label_smoothing"] = share
    if call != default:
        draft.set("loss", as_setting(call, "loss", draft))
    extras = head.take_all(["multi_class", "sampler"])
    draft.finish("loss", Section(head.name, {k: v for k, v in extras.items() if v}))
    if model.get("auxiliary_head"):
        draft.todo(
            "loss",
            "the loss of `model.auxiliary_head` is not computed; see `forward: loss_dict`",
        )


def carry_training(config: Mapping[str, Any], project: Project, draft: Draft) -> None:
    """What the project's model did in a training step, and who does it now."""
    if not project.choices.model:
        return
    model = config["model"]
    forward = draft.spec.get("forward")
    if forward == "train_step" and "optimizers" in draft.spec:
        parts = ", ".join(f"`{name}`" for name in draft.spec["optimizers"])
        draft.note(
            "forward",
            f"Your model needs the submodules {parts}, and `train_step(batch, optimizers)`, which computes the losses, steps the optimizers and returns `log_vars` and `num_samples`. For a plain model, remove `forward`, and write `loss` and one `optimizer`.",
        )
    elif forward:
        draft.note("forward", DUTIES[forward])
    else:
        carry_loss(model, draft)
    if forward and project.choices.keep_arguments:
        return  # The model gets its settings, and makes the step.
    for key in ("train_cfg", "data_preprocessor"):
        settings = Section(key, model.get(key) or config.get(key))
        for name, value in settings.take_all(MIXING).items():
            if value:
                draft.todo(
                    "loss",
                    f"`{settings.path(name)} = {brief(value)}` is not applied; name a function for it in `data.batch_transform`",
                )
