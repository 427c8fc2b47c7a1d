"""What mmcv's and mmengine's evaluations have in common."""

from typing import Any

from specgen.importer.draft import Draft, counted, listed
from specgen.importer.plain_scores import Block

USUAL_CAPS = (100, 300, 1000)
RECALLS = ("recall", "proposal", "proposal_fast")


def coco_block(metrics: list[str], caps: Any) -> Block:
    wanted = [name for name in ("bbox", "segm") if name in metrics]
    masks = {"iou_types": wanted} if "segm" in wanted else {}
    block = {"type": "coco", **masks, "max_dets": sorted(caps)}
    if any(name in RECALLS for name in metrics):
        block |= {"type": ["coco", "recall"], "proposals": list(caps)}
    return block


def asks_only_recall(metrics: list[str]) -> bool:
    return bool(metrics) and all(name in RECALLS for name in metrics)


def carry_timing(every: Any, start: Any, changes: Any, unit: str, draft: Draft) -> None:
    if every is not None:
        draft.set("eval.every", counted(every, unit))
    if start is not None:
        draft.set("eval.start", counted(start, unit))
    changes = [[int(first), int(interval)] for first, interval in listed(changes)]
    # A last interval as long as the run only asks for a final evaluation.
    if len(changes) == 1 and changes[0][1] == draft.length and unit == draft.unit:
        changes *= changes[0][0] + (every or 1) <= draft.length
    draft.set("eval.dynamic_intervals", changes)
