"""Pascal VOC's mean average precision, and the recall of proposals."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from runtime.detections import Record, box_iou, is_labelled, names_by_label
from runtime.reports import log_table


def judge_detections(record: Record, iou: float, plus_one: bool) -> tuple[Any, ...]:
    """Labels, scores and verdicts: 1 is right, 0 is wrong, and -1 does not count."""
    order = np.argsort(-record["scores"], kind="stable")
    labels, verdicts = record["labels"][order], np.zeros(len(order), np.int8)
    if len(record["true_boxes"]):
        # Where two boxes overlap a detection equally, the one that counts wins.
        truths = np.argsort(record["ignored"], kind="stable")
        boxes, true_boxes = record["boxes"][order], record["true_boxes"][truths]
        overlaps = box_iou(boxes, true_boxes, plus_one)
        overlaps[labels[:, None] != record["true_labels"][truths]] = -1
        close = np.flatnonzero(overlaps.max(1) >= iou)
        nearest = truths[overlaps[close].argmax(1)]
        verdicts[close[np.unique(nearest, return_index=True)[1]]] = 1
        verdicts[close[record["ignored"][nearest]]] = -1
    return labels, record["scores"][order], verdicts


def average_precision(verdicts: Any, truths: int, mode: str) -> float:
    found = np.cumsum(verdicts[verdicts >= 0])
    recall, precision = found / truths, found / np.arange(1, len(found) + 1)
    envelope = np.maximum.accumulate(precision[::-1])[::-1]
    if mode == "area":
        return float(np.diff(recall, prepend=0) @ envelope)
    # These levels carry mmdet's rounding (0.30000000000000004), as published scores do.
    reached = np.searchsorted(recall, np.arange(11) * 0.1)
    return float(np.append(envelope, 0)[reached].mean())


def score_voc(
    records: Sequence[Record], dataset: Any, iou: float, mode: str, plus_one: bool
) -> dict[str, float]:
    if not is_labelled(records):
        return {}
    judged = [judge_detections(record, iou, plus_one) for record in records]
    labels, scores, verdicts = (
        np.concatenate(column) for column in zip(*judged, strict=True)
    )
    true_labels = np.concatenate([r["true_labels"][~r["ignored"]] for r in records])
    details: dict[str, float] = {}
    for label, name in names_by_label(records, dataset).items():
        own = np.flatnonzero(labels == label)
        ranked = verdicts[own[np.argsort(-scores[own], kind="stable")]]
        truths = int((true_labels == label).sum())
        details |= {f"gts/{name}": truths, f"dets/{name}": len(own)}
        if truths:
            details[f"recall/{name}"] = int((ranked == 1).sum()) / truths
            details[f"AP/{name}"] = average_precision(ranked, truths, mode)
    precisions = [value for name, value in details.items() if name.startswith("AP/")]
    convention = f"VOC: IoU {iou}, mode {mode}, plus_one {plus_one}"
    log_table(f"{convention}; difficult boxes do not count", "class", details)
    return {"mAP": float(np.mean(precisions)) if precisions else math.nan} | details


def matched_overlaps(
    record: Record, limits: Sequence[int], plus_one: bool
) -> list[list[float]]:
    """For each limit, pair boxes with the best proposals, highest overlap first."""
    best = np.argsort(-record["scores"], kind="stable")[: max(limits)]
    overlaps = box_iou(
        record["true_boxes"][~record["ignored"]], record["boxes"][best], plus_one
    )
    boxes, proposals = np.nonzero(overlaps >= 0.5)
    values = overlaps[boxes, proposals]
    order = np.argsort(-values, kind="stable")
    columns = (column[order].tolist() for column in (boxes, proposals, values))
    pairs = list(zip(*columns, strict=True))
    matches = []
    for limit in limits:
        matched: dict[int, float] = {}
        used = set()
        for box, proposal, value in pairs:
            if proposal < limit and box not in matched and proposal not in used:
                matched[box] = value
                used.add(proposal)
        matches.append(list(matched.values()))
    return matches


def score_recall(
    records: Sequence[Record], limits: Sequence[int], plus_one: bool
) -> dict[str, float]:
    if not is_labelled(records):
        return {}
    matches = [matched_overlaps(record, limits, plus_one) for record in records]
    truths = sum(int((~record["ignored"]).sum()) for record in records) or math.nan
    metrics = {}
    for limit, by_image in zip(limits, zip(*matches, strict=True), strict=True):
        overlaps = np.concatenate(by_image)
        recalls = {
            iou: int((overlaps >= iou).sum()) / truths
            for iou in np.linspace(0.5, 0.95, 10)
        }
        metrics[f"AR@{limit}"] = sum(recalls.values()) / len(recalls)
        metrics |= {
            f"recall@{limit}/{iou:.2f}": recall for iou, recall in recalls.items()
        }
    convention = f"Recall: classes dropped, pairs by highest IoU, plus_one {plus_one}"
    log_table(convention, "IoU", metrics)
    return metrics
