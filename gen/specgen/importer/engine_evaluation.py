"""mmengine's evaluators and validation loop."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from specgen.importer.draft import Draft, Section, brief, listed
from specgen.importer.evaluation import (
    USUAL_CAPS,
    asks_only_recall,
    carry_timing,
    coco_block,
)
from specgen.importer.plain_scores import (
    Block,
    join_image_metrics,
    plain_block,
)
from specgen.importer.projects import Project
from specgen.importer.values import as_data
from specgen.importer.watching import BEST_KEYS, carry_best

# An evaluator's keys that only say what it reads and writes.
FILE_KEY = re.compile(
    r"_(file|prefix|dir|path|root)$|format_only|(backend|client)_args"
)


def engine_detection_block(metric: Section, model: Any, project: Project) -> Block:
    kind = metric.take_type()
    names = listed(metric.take("metric"))
    if kind not in ("CocoMetric", "VOCMetric") or metric.rest.get("format_only"):
        return {}
    block: Block
    if model.get("type") == "RPN" or asks_only_recall(names):
        block = {
            "type": "recall",
            "proposals": list(metric.take("proposal_nums", USUAL_CAPS)),
        }
    elif kind == "CocoMetric":
        block = coco_block(names, metric.take("proposal_nums", USUAL_CAPS))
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


def evaluator_block(metrics: list[Any], project: Project, draft: Draft) -> Block:
    """Scoring by the project's own metrics."""
    first = metrics[0] if isinstance(metrics[0], Mapping) else {}
    if "metrics" in first and "Evaluator" in str(first.get("type")):
        call = project.built("registry.EVALUATOR.build", first, "eval", draft)
    else:
        scoped = [{"_scope_": project.package, **metric} for metric in metrics]
        call = {
            "_target_": "mmengine.evaluator.Evaluator",
            "metrics": as_data(scoped, "eval", draft),
        }
    return {"type": "evaluator", "evaluator": call, "predict": "mmengine"}


def scores_the_datasets_file(metric: Any, draft: Draft) -> bool:
    """The built-in kinds read the truth there, whatever file a metric names."""
    data = draft.spec["data"]
    dataset = data.get("val") or data["test"]
    if "CocoMetric" not in str(metric.get("type")) or "cfg" not in dataset:
        return True
    parts = (str(dataset["cfg"].get(key) or "") for key in ("data_root", "ann_file"))
    return Path(*parts) == Path(str(metric.get("ann_file")))


def scoring_block(
    metrics: list[Any], model: Any, project: Project, draft: Draft
) -> Block:
    if project.is_plain and project.family == "mmedit":
        metrics = join_image_metrics(metrics)
    first = Section("val_evaluator", metrics[0])
    block: Block = {}
    is_usual = len(metrics) == 1 and scores_the_datasets_file(metrics[0], draft)
    if project.family == "mmdet" and (is_usual or project.is_plain):
        block = engine_detection_block(first, model, project)
    if not project.is_plain:
        return block or evaluator_block(metrics, project, draft)
    if not block:
        first = Section(first.name, metrics[0])
        block = plain_block(model, first, project, draft)
    first.drop_unset()
    draft.finish("eval", first)
    for metric in metrics[1:]:
        draft.todo("eval", f"the metric {brief(metric)} has no counterpart")
    return block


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
    draft.set("eval", scoring_block(metrics, model, project, draft))
    if has_val:
        every = timing.take("val_interval", 1 if draft.unit == "epochs" else 1000)
        # mmengine skips the multiples of the interval that come before `val_begin`.
        start = -(-timing.take("val_begin", 1) // every) * every
        if start <= every:
            start = None
        # It picks the interval after it has counted the epoch or the iteration.
        changes = [(max(n - 1, 0), k) for n, k in timing.take("dynamic_intervals", [])]
        if start and any(first < start or start % k for first, k in changes):
            draft.todo(
                "eval", "check `dynamic_intervals`, which count from `start` here"
            )
        carry_timing(every, start, changes, draft.unit, draft)
        carry_best(best, draft)
