"""What is scored, when, and which checkpoint is the best."""

from collections.abc import Mapping
from typing import Any

from specgen.importer.draft import Draft, Section, brief, counted, listed
from specgen.importer.projects import Project
from specgen.importer.values import as_data
from specgen.metric_names import direction

COCO_DATASETS = ("Coco", "Cityscapes", "DeepFashion")
# These have a protocol of their own, which only their own code knows.
OWN_PROTOCOLS = ("LVIS", "OpenImages", "Panoptic", "Occluded")
HOOK_ONLY = "gpu_collect tmpdir broadcast_bn_buffer pre_eval efficient_test multi_process out_dir file_client_args"
# Their training functions overwrite `by_epoch` with the runner's unit.
FOLLOW_THE_RUN = ("mmcls", "mmdet", "mmdet3d", "mmseg", "mmpose", "mmrotate", "mmocr")
Block = dict[str, Any]


def innermost(dataset: Any) -> Mapping[str, Any]:
    dataset = next(iter(listed(dataset)), {})
    inner = dataset.get("dataset") or dataset.get("datasets")
    return innermost(inner) if inner else dataset


def coco_block(metrics: list[str], caps: Any) -> Block:
    wanted = [name for name in ("bbox", "segm") if name in metrics]
    masks = {"iou_types": wanted} if "segm" in wanted else {}
    return {"type": "coco", **masks, "max_dets": sorted(caps)}


def detection_block(
    options: Section, model: Any, dataset: Any, project: Project
) -> Block:
    """mmdetection's choice: recall for an RPN, COCO for COCO data, otherwise VOC."""
    dataset = innermost(dataset)
    name, metrics = str(dataset.get("type")), listed(options.rest.get("metric"))
    if any(word in name for word in OWN_PROTOCOLS) and not project.is_plain:
        return {}
    options.take("metric")
    caps = options.take("proposal_nums", (100, 300, 1000))
    if model.get("type") == "RPN" or metrics in (
        ["recall"],
        ["proposal_fast"],
        ["proposal"],
    ):
        return {"type": "recall"} | (
            {} if tuple(caps) == (100, 300, 1000) else {"proposals": list(caps)}
        )
    if name.startswith(COCO_DATASETS) or {"bbox", "segm"} & set(metrics):
        options.take("classwise")  # Classes are always listed.
        return coco_block(metrics, caps)
    block: Block = {"type": "voc"}
    if isinstance(options.rest.get("iou_thr"), float):
        block["iou"] = options.take("iou_thr")
    if "VOC2007" in f"{dataset.get('img_prefix')} {dataset.get('ann_file')}":
        block["mode"] = "11points"
    return block | ({"plus_one": True} if name == "VOCDataset" else {})


def plain_block(model: Any, options: Section, project: Project) -> Block:
    """The built-in kind for a model and data that follow specgen's conventions."""
    head: Block = next(iter(listed(model.get("decode_head"))), {})
    if "num_classes" in head:
        options.first("metric", "metrics", "iou_metrics")
        return {"type": "miou", "num_classes": head["num_classes"]}
    if project.family == "mmedit":
        return {"type": ["psnr", "ssim"]}
    if project.family in ("mmcls", "mmaction") or "acc" in str(options.rest).lower():
        options.first("metric", "metrics")
        own = options.section("metric_options")
        ranks = own.take("topk") or options.take("topk", (1, 5))
        return {"type": "accuracy", "topk": listed(ranks)}
    return {"type": "loss"}


def carry_best(owner: Section, draft: Draft) -> None:
    names, rules = listed(owner.first("save_best", "key_indicator")), listed(
        owner.take("rule")
    )
    if not names or names == [False]:
        return
    if len(names) > 1:
        draft.todo("eval", f"one best checkpoint is kept, so not one for {names[1:]}")
    name, kinds = str(names[0]), listed(draft.spec["eval"]["type"])
    if kinds[0] in ("dataset", "evaluator"):
        name = first_metric_name(draft) if names[0] in ("auto", True) else name
    elif names[0] in ("auto", True):
        draft.set("eval.save_best", "auto")
        return
    else:
        name = built_in_name(name, draft.spec["eval"])
    if not name:
        draft.todo(
            "eval", f"`save_best = {names[0]!r}`: name the metric in `save_best`"
        )
        return
    draft.set("eval.save_best", name)
    if rules or not direction(name):
        draft.set(
            "eval.rule", rules[0] if rules else direction(name.rpartition("/")[2])
        )
    if not direction(name) and "rule" not in draft.spec["eval"]:
        draft.set("eval.rule", "greater")
        draft.todo("eval", f"check that a higher `{name}` is better")


def first_metric_name(draft: Draft) -> str:
    block = draft.spec["eval"]
    if block["type"] == "evaluator":
        first = block["evaluator"].get("metrics", [{}])[0]
        ranks = first.get("topk", 1)
        rank = listed(ranks["_tuple_"] if isinstance(ranks, dict) else ranks)[0]
        names = {"Accuracy": f"accuracy/top{rank}", "AccMetric": "acc/top1"}
        return "" if "prefix" in first else names.get(first.get("type"), "")
    options = block.get("options", {})
    metric = next(iter(listed(options.get("metric") or options.get("metrics"))), "")
    names = {"accuracy": "accuracy_top-1", "top_k_accuracy": "top1_acc", "mAP": "mAP"}
    return "" if "metric_options" in options else names.get(str(metric), "")


def built_in_name(name: str, block: Block) -> str:
    """The name that a built-in kind gives to one of the project's metrics."""
    name, kind = name.rpartition("/")[2], listed(block["type"])[0]
    ranks = [f"top{k}" for k in block.get("topk", ()) if str(k) in name]
    known = {
        "coco": [
            f"{part}_mAP{end}"
            for part in block.get("iou_types", ["bbox"])
            for end in ("", "_50", "_75", "_s", "_m", "_l")
        ],
        "recall": [f"AR@{count}" for count in block.get("proposals", (100, 300, 1000))],
        "voc": ["mAP"],
        "miou": ["mIoU", "mAcc", "aAcc"],
        "psnr": ["psnr", "ssim"],
    }.get(kind, [kind])
    if kind == "accuracy":
        return ranks[0] if ranks else ""
    return next((own for own in known if own.lower() == name.lower()), "")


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
            [
                "interval",
                "start",
                "dynamic_intervals",
                "by_epoch",
                "save_best",
                "key_indicator",
                "rule",
            ]
        ),
    )
    options.take_all(HOOK_ONLY.split())
    data, model = original["data"], original["model"]
    block: Block = {}
    if project.family == "mmdet":
        block = detection_block(
            options, model, data.get("val") or data.get("test"), project
        )
    elif project.is_plain:
        block = plain_block(model, options, project)
    if block and project.is_plain and options.take("save_image"):
        block |= {"save_images": True} if block["type"] == ["psnr", "ssim"] else {}
    if not block:
        if project.family == "mmedit":
            block = {"type": "dataset", "predict": "mmedit"}
            if options.take("save_image"):
                draft.note("eval", "`save_image` is left out: no pictures are written.")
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
    if model.get("type") == "RPN" or names in (
        ["proposal_fast"],
        ["proposal"],
        ["recall"],
    ):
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
    best = Section(checkpoint.name, checkpoint.take_all(["save_best", "rule"]))
    has_val = "val" in draft.spec["data"]
    evaluators = config.take_all(["val_evaluator", "test_evaluator"])
    metrics = listed(evaluators.get("val_evaluator" if has_val else "test_evaluator"))
    val_loop = config.section("val_cfg")
    if (kind := val_loop.take_type("ValLoop")) != "ValLoop":
        draft.todo("eval", f"the loop `{kind}` has no counterpart")
    draft.finish("eval", val_loop, "fp16")
    if not metrics or not {"val", "test"} & draft.spec["data"].keys():
        for key in ("val", "test", "val_batch_size"):
            draft.spec["data"].pop(key, None)
        return
    first = Section("val_evaluator", metrics[0])
    block: Block = {}
    if project.family == "mmdet" and (len(metrics) == 1 or project.is_plain):
        block = engine_detection_block(first, model, project)
    if project.is_plain:
        block = block or plain_block(model, first, project)
        first.take_type()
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
