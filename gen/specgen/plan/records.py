"""What an evaluation keeps or draws of each prediction. A test keeps all of them."""

from dataclasses import dataclass

from specgen.checks.traits import is_on
from specgen.plan.code import Code
from specgen.plan.switches import Switches


@dataclass(frozen=True)
class Records:
    layout: str  # the template in `records/`
    record: str
    wanted: str = ""  # whether the sample `index` is kept or drawn; empty for all
    images: str = ""  # what boxes are drawn on
    min_score: str = ""


def draws(has: Switches) -> bool:
    is_drawable = has.predicts and has.prediction_kind != "scores"
    return is_drawable and is_on(has.spec["eval.save_images"])


def drawn(has: Switches, code: Code) -> str:
    """Whether the sample `index` is drawn. Empty if every one is."""
    images = has.spec["eval.save_images"]
    if images.value is True and not images.parts:
        return ""
    limit = code.value("eval.save_images")
    return limit if isinstance(images.value, bool) else f"index < {limit}"


def plan_boxes(has: Switches, code: Code) -> Records:
    record = "records_with_masks" if has.scores_masks else "detection_records"
    if not draws(has):
        return Records("boxes", record)
    key = code.value("select.inputs") if has.spec["select.inputs"] else "0"
    min_score = code.value("eval.min_score", default=0.3)
    return Records("boxes", record, drawn(has, code), f"batch[{key}]", min_score)


def plan_records(has: Switches, code: Code) -> Records:
    if has.prediction_kind == "boxes":
        return plan_boxes(has, code)
    white = f", {code.value('eval.data_range')}" if has.scores_images else ""
    record = {
        "scores": "class_record(index, prediction)",
        "image": f'{{"index": index, "file": save_image(pictures, index, prediction{white})}}',
        "label_map": '{"index": index, "file": save_label_map(pictures, index, prediction)}',
        "plain": "plain_record(args.work_dir, index, prediction)",
        "any": "any_record(pictures, index, prediction, target_at(targets, indices.index(index)))",
    }[has.prediction_kind]
    if not has.trains:
        return Records("drawn", record)
    if not draws(has):
        return Records("tested", record)
    wanted = drawn(has, code)
    return Records("drawn", record, wanted and f"args.test or {wanted}")
