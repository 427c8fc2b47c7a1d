"""What is scored, when, and which checkpoint is the best."""

import re
from collections.abc import Mapping
from typing import Any

from specgen.importer.draft import Draft, Section, brief, counted, listed
from specgen.importer.plain import Block, join_image_metrics, name_unscored, plain_block
from specgen.importer.projects import Project
from specgen.importer.values import as_data
from specgen.importer.watching import BEST_KEYS, carry_best

COCO_DATASETS = ("Coco", "Cityscapes", "DeepFashion")
# These have a protocol of their own, which only their own code knows.
OWN_PROTOCOLS = ("LVIS", "OpenImages", "Panoptic", "Occluded")
HOOK_ONLY = "gpu_collect tmpdir broadcast_bn_buffer pre_eval efficient_test multi_process out_dir file_client_args"
# Their training functions overwrite `by_epoch` with the runner's unit.
FOLLOW_THE_RUN = ("mmcls", "mmdet", "mmdet3d", "mmseg", "mmpose", "mmrotate", "mmocr")
RECALLS = ("recall", "proposal", "proposal_fast")
BOX_METRICS = ("bbox", "segm", "mAP", *RECALLS)
# An evaluator's keys that only say what it reads and writes.
FILE_KEY = re.compile(
    r"_(file|prefix|dir|path|root)$|format_only|(backend|client)_args"
)


def innermost(dataset: Any) -> Mapping[str, Any]:
    dataset = next(iter(listed(dataset)), {})
    inner = dataset.get("dataset") or dataset.get("datasets")
    return innermost(inner) if inner else dataset


def coco_block(metrics: list[str], caps: Any) -> Block:
    wanted = [name for name in ("bbox", "segm") if name in metrics]
    masks = {"iou_types": wanted} if "segm" in wanted else {}
    block = {"type": "coco", **masks, "max_dets": sorted(caps)}
    if any(name in RECALLS for name in metrics):
        block |= {"type": ["coco", "recall"], "proposals": list(caps)}
    return block


def asks_only_recall(metrics: list[str]) -> bool:
    return bool(metrics) and all(name in RECALLS for name in metrics)


def detection_block(
    options: Section, model: Any, dataset: Any, project: Project, draft: Draft
) -> Block:
    """mmdetection's choice: recall for an RPN, COCO for COCO data, otherwise VOC."""
    dataset = innermost(dataset)
    name, metrics = str(dataset.get("type")), listed(options.rest.get("metric"))
    unknown = [metric for metric in metrics if metric not in BOX_METRICS]
    has_protocol = any(word in name for word in OWN_PROTOCOLS)
    if (unknown or has_protocol) and not project.is_plain:
        return {}
    name_unscored(unknown, draft)
    if has_protocol:
        draft.todo("eval", f"`{name}` has a protocol of its own, which is not built in")
    metrics += ["segm"] * ("cityscapes" in metrics)  # Its protocol scores masks.
    options.take("metric")
    caps = options.take("proposal_nums", (100, 300, 1000))
    if model.get("type") == "RPN" or asks_only_recall(metrics):
        return {"type": "recall"} | (
            {} if tuple(caps) == (100, 300, 1000) else {"proposals": list(caps)}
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


def carry_timing(every: Any, start: Any, changes: Any, unit: str, draft: Draft) -> None:
    if every is not None:
        draft.set("eval.every", counted(every, unit))
    if start is not None:
        draft.set("eval.start", counted(start, unit))
    # A last interval as long as the run only asks for a final evaluation.
    changes = [list(change) for change in listed(changes)]
    if changes and not (
        len(changes) == 1
        and changes[0][1] == draft.length
        and changes[0][0] + (every or 1) > draft.length + 1
    ):
        draft.todo(
            "eval",
            f"`dynamic_intervals = {changes}` has no counterpart, so the interval stays the same",
        )


def carry_mmcv_evaluation(
    config: Section, original: Mapping[str, Any], project: Project, draft: Draft
) -> None:
    options = config.section("evaluation")
    if not {"val", "test"} & draft.spec["data"].keys():
        if options.rest:
            draft.note("eval", "There is no `data.val`, so nothing is evaluated.")
        return
    timing = Section(
        options.name,
        options.take_all(
            ["interval", "start", "dynamic_intervals", "by_epoch", *BEST_KEYS]
        ),
    )
    options.take_all(HOOK_ONLY.split())
    data, model = original["data"], original["model"]
    block: Block = {}
    if project.family == "mmdet":
        block = detection_block(
            options, model, data.get("val") or data.get("test"), project, draft
        )
    elif project.is_plain:
        testing = model.get("test_cfg") or original.get("test_cfg")
        if project.family == "mmedit":  # There, it is the model that scores.
            scoring = Section("test_cfg", testing or config.take("eval_cfg"))
            options.rest |= scoring.take_all(["metrics", "crop_border", "convert_to"])
            draft.finish("eval", scoring)
        block = plain_block({**model, "test_cfg": testing}, options, project, draft)
    if block and project.is_plain and options.take("save_image"):
        draft.note("eval", "`save_image` is left out; see `eval.save_images`.")
    if not block:
        if project.family == "mmedit":
            block = {"type": "dataset", "predict": "mmedit"}
            if options.take("save_image"):
                draft.note("eval", "`save_image` is left out: no pictures are written.")
            if options.take("ensemble"):
                draft.todo(
                    "eval",
                    "`eval.ensemble` cannot go with `predict: mmedit`; it needs a model that maps an image to an image (--model and --dataset)",
                )
        elif project.family in ("mmpose", "mmgen") or "optimizers" in draft.spec:
            block = {"type": "dataset"}
            draft.todo(
                "eval",
                "this project's models are tested by a call of their own; give `eval.predict` a function that makes it",
            )
        else:
            arguments = as_data(options.take_all(options.rest), "eval", draft)
            block = {"type": "dataset"} | ({"options": arguments} if arguments else {})
    if project.family in ("mmdet", "mmdet3d", "mmrotate") and not project.is_plain:
        block["predict"] = "mmdet"
    draft.set("eval", block)
    options.rest = {key: value for key, value in options.rest.items() if value}
    draft.finish("eval", options)
    if "val" in draft.spec["data"]:
        by_epoch = timing.take(
            "by_epoch", draft.unit == "epochs" and "optimizers" not in draft.spec
        )
        unit = (
            draft.unit
            if project.family in FOLLOW_THE_RUN
            else "epochs" if by_epoch else "iters"
        )
        every = timing.take("interval", 1 if unit == "epochs" else None)
        carry_timing(
            every, timing.take("start"), timing.take("dynamic_intervals"), unit, draft
        )
        carry_best(timing, draft)


def engine_detection_block(metric: Section, model: Any, project: Project) -> Block:
    kind, names = metric.take_type(), listed(metric.take("metric"))
    if kind not in ("CocoMetric", "VOCMetric") or metric.rest.get("format_only"):
        return {}
    block: Block
    if model.get("type") == "RPN" or asks_only_recall(names):
        block = {
            "type": "recall",
            "proposals": list(metric.take("proposal_nums", (100, 300, 1000))),
        }
    elif kind == "CocoMetric":
        block = coco_block(names, metric.take("proposal_nums", (100, 300, 1000)))
    else:
        block = {
            "type": "voc",
            "mode": metric.take("eval_mode", "11points"),
            "plus_one": True,
        }
    harmless = (
        "ann_file",
        "classwise",
        "backend_args",
        "outfile_prefix",
        "use_mp_eval",
    )
    if (
        any(value for key, value in metric.rest.items() if key not in harmless)
        and not project.is_plain
    ):
        return {}
    metric.take_all(harmless)
    return block | ({} if project.is_plain else {"predict": "mmengine"})


def without_files(evaluator: Any) -> list[dict[str, Any]]:
    return [
        {k: v for k, v in metric.items() if v is not None and not FILE_KEY.search(k)}
        for metric in listed(evaluator)
    ]


def compare_evaluators(val: Any, test: Any, draft: Draft) -> None:
    """A spec has one evaluation, for both `data.val` and `--test`."""
    if not test or listed(test) == listed(val):
        return
    text = f"`--test` scores as `val_evaluator` does, not by `test_evaluator = {brief(test)}`"
    if without_files(test) == without_files(val):
        draft.note("eval", f"{text}.")
    else:
        draft.todo("eval", text)


def carry_engine_evaluation(
    config: Section,
    loop: Section,
    checkpoint: Section,
    model: Any,
    project: Project,
    draft: Draft,
) -> None:
    timing = Section(
        loop.name, loop.take_all(["val_interval", "val_begin", "dynamic_intervals"])
    )
    best = Section(checkpoint.name, checkpoint.take_all(BEST_KEYS))
    has_val = "val" in draft.spec["data"]
    evaluators = config.take_all(["val_evaluator", "test_evaluator"])
    metrics = listed(evaluators.get("val_evaluator" if has_val else "test_evaluator"))
    if has_val:
        compare_evaluators(metrics, evaluators.get("test_evaluator"), draft)
    val_loop = config.section("val_cfg")
    if (kind := val_loop.take_type("ValLoop")) != "ValLoop":
        draft.todo("eval", f"the loop `{kind}` has no counterpart")
    draft.finish("eval", val_loop, "fp16")
    if not metrics or not {"val", "test"} & draft.spec["data"].keys():
        for key in ("val", "test", "val_batch_size"):
            draft.spec["data"].pop(key, None)
        return
    if project.is_plain and project.family == "mmedit":
        metrics = join_image_metrics(metrics)
    first = Section("val_evaluator", metrics[0])
    block: Block = {}
    if project.family == "mmdet" and (len(metrics) == 1 or project.is_plain):
        block = engine_detection_block(first, model, project)
    if project.is_plain:
        if not block:
            first = Section(first.name, metrics[0])
            block = plain_block(model, first, project, draft)
        first.rest = {key: value for key, value in first.rest.items() if value}
        draft.finish("eval", first)
        for metric in metrics[1:]:
            draft.todo("eval", f"the metric {brief(metric)} has no counterpart")
    elif not block:
        if (
            isinstance(metrics[0], Mapping)
            and "metrics" in metrics[0]
            and "Evaluator" in str(metrics[0].get("type"))
        ):
            call = project.built("registry.EVALUATOR.build", metrics[0], "eval", draft)
        else:
            scoped = [{"_scope_": project.package, **metric} for metric in metrics]
            call = {
                "_target_": "mmengine.evaluator.Evaluator",
                "metrics": as_data(scoped, "eval", draft),
            }
        block = {"type": "evaluator", "evaluator": call, "predict": "mmengine"}
    draft.set("eval", block)
    if has_val:
        every = timing.take("val_interval", 1 if draft.unit == "epochs" else 1000)
        # mmengine skips the multiples of the interval that come before `val_begin`.
        start = -(-timing.take("val_begin", 1) // every) * every
        carry_timing(
            every,
            start if start > every else None,
            timing.take("dynamic_intervals"),
            draft.unit,
            draft,
        )
        carry_best(best, draft)
