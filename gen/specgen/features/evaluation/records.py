"""What an evaluation keeps or draws of each prediction. A test keeps all of them."""

from dataclasses import dataclass

from specgen.basis.code import Code
from specgen.basis.literals import only_if
from specgen.basis.switches import Switches
from specgen.features.further_sets import output_dir
from specgen.language.nodes import Node


@dataclass(frozen=True)
class Records:
    layout: str  # the template in `records/`
    record: str
    keeps: str  # whether predictions are written; empty if they always are
    wanted: str = ""  # whether the sample `index` is kept or drawn; empty for all
    images: str = ""  # what boxes are drawn on
    min_score: str = ""
    drawn: str = ""  # what else must hold, where a record may turn out to have boxes


def wish_for_predictions(has: Switches, code: Code) -> str:
    """Empty where a test always writes them."""
    if not has.optional_predictions:
        return ""
    node = has.spec["eval.save_predictions"]
    return code.value(
        "eval.save_predictions", node=node if node.written else Node(False)
    )


def keeps_predictions(has: Switches, code: Code) -> str:
    wish = wish_for_predictions(has, code)
    return " and ".join(filter(None, [only_if(has.trains, "args.test"), wish]))


def image_count(has: Switches, code: Code) -> str:
    images = has.spec["eval.save_images"]
    return code.value("eval.save_images", node=images["count"] or images)


def inputs_in_batch(has: Switches, code: Code) -> str:
    key = code.value("select.inputs") if has.spec["select.inputs"] else "0"
    return f"batch[{key}[0]]" if has.named_inputs else f"batch[{key}]"


def min_score(code: Code) -> str:
    return code.value("eval.min_score", default=0.3)


def drawn(has: Switches, code: Code) -> str:
    """Whether the sample `index` is drawn. Empty if every one is."""
    images = has.spec["eval.save_images"]
    if images.value is True and not images.parts:
        return ""
    limit = image_count(has, code)
    return limit if isinstance(images.value, bool) else f"index < {limit}"


def plan_boxes(has: Switches, code: Code, keeps: str) -> Records:
    record = "records_with_masks" if has.scores_masks else "detection_records"
    if not has.draws:
        return Records("boxes", record, keeps)
    images = inputs_in_batch(has, code)
    return Records("boxes", record, keeps, drawn(has, code), images, min_score(code))


def plan_records(has: Switches, code: Code, keeps: str) -> Records:
    """`keeps` holds where predictions are written, and is empty if they always are."""
    if has.prediction_kind == "boxes":
        return plan_boxes(has, code, keeps)
    white = f", {code.value('eval.data_range')}" if has.scores_images else ""
    guess = "picture_record" if has.pictures else "any_record"
    record = {
        "scores": "class_record(index, prediction)",
        "image": f'{{"index": index, "file": save_image(pictures, index, prediction{white})}}',
        "label_map": '{"index": index, "file": save_label_map(pictures, index, prediction)}',
        "plain": f"plain_record({output_dir(has)}, index, prediction)",
        "any": f"{guess}(pictures, index, prediction, target_at(targets, indices.index(index)))",
    }[has.prediction_kind]
    if not has.draws:
        return Records("tested", record, keeps)
    shown = drawn(has, code)
    wanted = keeps and shown and f"{keeps} or {shown}"
    if has.pictures and has.prediction_kind == "any":
        boxes = inputs_in_batch(has, code), min_score(code), shown and f" and {shown}"
        return Records("drawn", record, keeps, wanted, *boxes)
    return Records("drawn", record, keeps, wanted)
