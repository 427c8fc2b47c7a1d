"""The scores of a model that the user puts in place of the project's."""

from collections.abc import Mapping
from typing import Any

from specgen.importer.draft import Draft, Section, brief, listed
from specgen.importer.projects import Project

Block = dict[str, Any]
HEADS = ("head", "cls_head", "decode_head")
ACCURACIES = ("accuracy", "top_k_accuracy", "Accuracy")
IMAGE_METRICS = ("PSNR", "SSIM")
IGNORED_LABEL = 255  # mmseg's default, and that of `miou`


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
    if kind != "IoUMetric":
        names = [kind]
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
