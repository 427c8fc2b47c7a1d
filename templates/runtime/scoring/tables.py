"""The scorers, each with the table and the convention that it writes into the log."""

from collections.abc import Sequence
from typing import Any

from parts.scoring.coco_scores import score_coco
from parts.scoring.detections import Record
from parts.scoring.proposal_recall import score_recall
from parts.scoring.restoration import Pixels
from parts.scoring.segmentation import PixelCounts
from parts.scoring.voc_scores import score_voc
from runtime.core.world import world
from runtime.scoring.reports import log_table, score_log


def report_coco(
    records: Sequence[Record],
    dataset: Any,
    iou_types: Sequence[str],
    max_dets: Sequence[int],
) -> dict[str, float]:
    if metrics := score_coco(records, dataset, iou_types, max_dets):
        cap = f"at most {max(max_dets)} detections per image and class"
        log_table(f"COCO: IoU 0.50 to 0.95, {cap}", "class", metrics)
    return metrics


def report_voc(
    records: Sequence[Record], dataset: Any, iou: float, mode: str, plus_one: bool
) -> dict[str, float]:
    if metrics := score_voc(records, dataset, iou, mode, plus_one):
        convention = f"VOC: IoU {iou}, mode {mode}, plus_one {plus_one}"
        log_table(f"{convention}; difficult boxes do not count", "class", metrics)
    return metrics


def report_recall(
    records: Sequence[Record], limits: Sequence[int], plus_one: bool
) -> dict[str, float]:
    if metrics := score_recall(records, limits, plus_one):
        pairing = f"pairs by highest IoU, plus_one {plus_one}"
        log_table(f"Recall: classes dropped, {pairing}", "IoU", metrics)
    return metrics


def report_miou(counts: PixelCounts, dataset: Any) -> dict[str, float]:
    if metrics := counts.result(dataset, world.gather):
        convention = "mIoU: pixels pooled over the set; absent classes are left out"
        log_table(convention, "class", metrics)
    return metrics


def log_convention(pixels: Pixels) -> None:
    rounding = "clamped and rounded to 8 bits" if pixels.quantize else "not rounded"
    score_log.info(
        f"Images: mean of each image's score, range {pixels.data_range}, "
        f"channel {pixels.channel}, border {pixels.crop_border} cropped, {rounding}"
    )
