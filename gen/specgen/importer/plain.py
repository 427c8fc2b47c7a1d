"""The loss and the scores of a model that the user puts in place of the project's."""

from collections.abc import Mapping
from typing import Any

from specgen.importer.draft import Draft, Section, brief, listed
from specgen.importer.projects import Project
from specgen.importer.values import as_setting

Block = dict[str, Any]
HEADS = ("head", "cls_head", "decode_head")
MIXING = ("augments", "batch_augments", "blending", "mixup", "cutmix")
ACCURACIES = ("accuracy", "top_k_accuracy", "Accuracy")
IMAGE_METRICS = ("PSNR", "SSIM")
IGNORED_LABEL = 255  # mmseg's default, and that of `miou`
DUTIES = {
    "loss_dict": "Your model is called with the batch, and must return a dict of losses.",
    "mmengine": "Your model must be an mmengine model: a `data_preprocessor`, `mode='loss'` and `val_step`.",
    "train_step": "Your model needs `train_step(batch, optimizer)`, which returns `loss`, `log_vars` and `num_samples`.",
}


def head_of(model: Mapping[str, Any]) -> Section:
    """The head that predicts, which in a cascade is the last."""
    key = next((key for key in HEADS if model.get(key)), "head")
    return Section(f"model.{key}", (listed(model.get(key)) or [None])[-1])


def name_unscored(names: list[Any], draft: Draft) -> None:
    for name in names:
        draft.todo(
            "eval",
            f"the metric `{name}` is not built in; add a function or a torchmetrics object to `eval.type`",
        )


def segmentation_block(head: Section, options: Section, draft: Draft) -> Block:
    kind = options.take_type("IoUMetric")
    names = listed(options.first("metric", "metrics", "iou_metrics"))
    names = names if kind == "IoUMetric" else [kind]
    name_unscored([name for name in names if name != "mIoU"], draft)
    block = {"type": "miou", "num_classes": head.take("num_classes")}
    ignored = options.take("ignore_index", head.take("ignore_index", IGNORED_LABEL))
    return block | ({} if ignored == IGNORED_LABEL else {"ignore_index": ignored})


def image_block(options: Section, draft: Draft) -> Block:
    kind = options.take_type()
    names = listed(options.first("metric", "metrics") or kind or IMAGE_METRICS)
    name_unscored([name for name in names if name not in IMAGE_METRICS], draft)
    kinds = [name.lower() for name in names if name in IMAGE_METRICS]
    block: Block = {"type": kinds or ["psnr", "ssim"]}
    if border := options.take("crop_border"):
        block["crop_border"] = border
    if str(options.rest.get("convert_to")).lower() == "y":
        block["channel"] = options.take("convert_to").lower()
    for theirs, own in (("save_image", "save_images"), ("ensemble", "ensemble")):
        if options.take(theirs):
            block[own] = True
    return block


def accuracy_block(head: Section, options: Section, draft: Draft) -> Block:
    kind = options.take_type()
    usual = "mAP" if "MultiLabel" in head.take_type() else "accuracy"
    if kind == "AccMetric":
        names = options.take("metric_list", ["top_k_accuracy", "mean_class_accuracy"])
    else:
        names = options.first("metric", "metrics") or kind or usual
    name_unscored([name for name in listed(names) if name not in ACCURACIES], draft)
    if not any(name in ACCURACIES for name in listed(names)):
        return {"type": "loss"}
    own = options.section("metric_options")
    nested = own.section("top_k_accuracy")
    ranks = nested.take("topk") or own.take("topk") or options.take("topk")
    for section in (own, nested):
        draft.finish("eval", section)
    usual_ranks = 1 if kind == "Accuracy" else (1, 5)
    return {"type": "accuracy", "topk": listed(ranks or usual_ranks)}


def plain_block(model: Any, options: Section, project: Project, draft: Draft) -> Block:
    """The built-in kind for a model and data that follow specgen's conventions."""
    head = head_of(model)
    if "decode_head" in model and "num_classes" in head.rest:
        if (testing := model.get("test_cfg") or {}).get("mode", "whole") != "whole":
            draft.todo(
                "eval",
                f"whole images are scored; `test_cfg = {brief(testing)}` needs a function in `eval.predict`",
            )
        return segmentation_block(head, options, draft)
    if project.family == "mmedit":
        return image_block(options, draft)
    if project.family in ("mmcls", "mmaction") or "acc" in str(options.rest).lower():
        return accuracy_block(head, options, draft)
    name_unscored(listed(options.take_type() or None), draft)
    return {"type": "loss"}


def join_image_metrics(metrics: list[Any]) -> list[Any]:
    """mmagic's PSNR and SSIM as one first entry, where their options agree."""
    metrics = [part for each in metrics for part in listed(each.get("metrics", each))]
    images = [metric for metric in metrics if metric.get("type") in IMAGE_METRICS]
    alike = [m for m in images if {**m, "type": ""} == {**images[0], "type": ""}]
    joined = [{**first, "metrics": [m["type"] for m in alike]} for first in alike[:1]]
    return joined + [metric for metric in metrics if metric not in alike]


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
    share = share if mode == "original" else share / (1 + share)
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
    model, forward = config["model"], draft.spec.get("forward")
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
                    f"`{settings.path(name)} = {brief(value)}` is not applied; do it in `data.collate` or in a `forward` function",
                )
