"""mmcv's `evaluation`: what is scored, and when."""

from collections.abc import Mapping
from typing import Any

from specgen.importer.draft import Draft, Section, listed
from specgen.importer.evaluation import (
    RECALLS,
    USUAL_CAPS,
    asks_only_recall,
    carry_timing,
    coco_block,
)
from specgen.importer.plain_scores import Block, name_unscored, plain_block
from specgen.importer.projects import Project
from specgen.importer.values import as_data
from specgen.importer.watching import BEST_KEYS, carry_best

COCO_DATASETS = ("Coco", "Cityscapes", "DeepFashion")
# These have a protocol of their own, which only their own code knows.
OWN_PROTOCOLS = ("LVIS", "OpenImages", "Panoptic", "Occluded")
HOOK_ONLY = "gpu_collect tmpdir broadcast_bn_buffer pre_eval efficient_test multi_process out_dir file_client_args"
# Their training functions overwrite `by_epoch` with the runner's unit.
FOLLOW_THE_RUN = ("mmcls", "mmdet", "mmdet3d", "mmseg", "mmpose", "mmrotate", "mmocr")
BOX_METRICS = ("bbox", "segm", "mAP", *RECALLS)


def innermost(dataset: Any) -> Mapping[str, Any]:
    dataset = next(iter(listed(dataset)), {})
    inner = dataset.get("dataset") or dataset.get("datasets")
    return innermost(inner) if inner else dataset


def has_parts(dataset: Any) -> bool:
    """mmdet scores each part of such a dataset by itself."""
    parts = listed(dataset)
    if len(parts) != 1:
        return len(parts) > 1
    files = parts[0].get("ann_file")
    return isinstance(files, (list, tuple)) or "datasets" in parts[0]


def detection_block(
    options: Section, model: Any, dataset: Any, project: Project, draft: Draft
) -> Block:
    """mmdetection's choice: recall for an RPN, COCO for COCO data, otherwise VOC."""
    if has_parts(dataset) and not project.is_plain:
        return {}
    dataset = innermost(dataset)
    name = str(dataset.get("type"))
    metrics = listed(options.rest.get("metric"))
    unknown = [metric for metric in metrics if metric not in BOX_METRICS]
    has_protocol = any(word in name for word in OWN_PROTOCOLS)
    if (unknown or has_protocol) and not project.is_plain:
        return {}
    name_unscored(unknown, draft)
    if has_protocol:
        draft.todo("eval", f"`{name}` has a protocol of its own, which is not built in")
    if "cityscapes" in metrics:  # Its protocol scores masks.
        metrics.append("segm")
    options.take("metric")
    caps = options.take("proposal_nums", USUAL_CAPS)
    if model.get("type") == "RPN" or asks_only_recall(metrics):
        return {"type": "recall"} | (
            {} if tuple(caps) == USUAL_CAPS else {"proposals": list(caps)}
        )
    if name.startswith(COCO_DATASETS) or {"bbox", "segm"} & set(metrics):
        options.take("classwise")  # Classes are always listed.
        return coco_block(metrics, caps)
    has_recall = any(metric in RECALLS for metric in metrics)
    block: Block = {"type": ["voc", "recall"] if has_recall else "voc"}
    if isinstance(options.rest.get("iou_thr"), float):
        block["iou"] = options.take("iou_thr")
    if "VOC2007" in f"{dataset.get('img_prefix')} {dataset.get('ann_file')}":
        block["mode"] = "11points"
    return block | ({"plus_one": True} if name == "VOCDataset" else {})


def built_in_block(
    config: Section,
    original: Mapping[str, Any],
    options: Section,
    project: Project,
    draft: Draft,
) -> Block:
    """Empty where no built-in kind scores as the project does."""
    data = original["data"]
    model = original["model"]
    if project.family == "mmdet":
        dataset = data.get("val") or data.get("test")
        return detection_block(options, model, dataset, project, draft)
    if not project.is_plain:
        return {}
    testing = model.get("test_cfg") or original.get("test_cfg")
    if project.family == "mmedit":  # There, it is the model that scores.
        scoring = Section("test_cfg", testing or config.take("eval_cfg"))
        options.rest |= scoring.take_all(["metrics", "crop_border", "convert_to"])
        draft.finish("eval", scoring)
    return plain_block({**model, "test_cfg": testing}, options, project, draft)


def dataset_block(options: Section, project: Project, draft: Draft) -> Block:
    """Scoring by the dataset's own `evaluate`."""
    if project.family == "mmedit":
        if options.take("save_image"):
            draft.note("eval", "`save_image` is left out: no images are written.")
        if options.take("ensemble"):
            draft.todo(
                "eval",
                "`eval.ensemble` cannot go with `predict: mmedit`; it needs a model "
                "that maps an image to an image (--model and --dataset)",
            )
        return {"type": "dataset", "predict": "mmedit"}
    if project.family in ("mmpose", "mmgen") or "optimizers" in draft.spec:
        draft.todo(
            "eval",
            "this project's models are tested by a call of their own; give "
            "`eval.predict` a function that makes it",
        )
        return {"type": "dataset"}
    arguments = as_data(options.take_all(options.rest), "eval", draft)
    return {"type": "dataset"} | ({"options": arguments} if arguments else {})


def carry_interval(timing: Section, project: Project, draft: Draft) -> None:
    usually_by_epoch = draft.unit == "epochs" and "optimizers" not in draft.spec
    unit = "epochs" if timing.take("by_epoch", usually_by_epoch) else "iters"
    if project.family in FOLLOW_THE_RUN:
        unit = draft.unit
    every = timing.take("interval", 1 if unit == "epochs" else None)
    start = timing.take("start")
    changes = timing.take("dynamic_intervals")
    carry_timing(every, start, changes, unit, draft)


def carry_mmcv_evaluation(
    config: Section, original: Mapping[str, Any], project: Project, draft: Draft
) -> None:
    options = config.section("evaluation")
    if not {"val", "test"} & draft.spec["data"].keys():
        if options.rest:
            draft.note("eval", "There is no `data.val`, so nothing is evaluated.")
        return
    when = ["interval", "start", "dynamic_intervals", "by_epoch", *BEST_KEYS]
    timing = Section(options.name, options.take_all(when))
    options.take_all(HOOK_ONLY.split())
    block = built_in_block(config, original, options, project, draft)
    if block and project.is_plain and options.take("save_image"):
        draft.note("eval", "`save_image` is left out; see `eval.save_images`.")
    block = block or dataset_block(options, project, draft)
    if project.family in ("mmdet", "mmdet3d", "mmrotate") and not project.is_plain:
        block["predict"] = "mmdet"
    draft.set("eval", block)
    options.drop_unset()
    draft.finish("eval", options)
    if "val" in draft.spec["data"]:
        carry_interval(timing, project, draft)
        carry_best(timing, draft)
