"""Pascal VOC's mean average precision."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from parts.scoring.detections import Record, box_iou, is_labelled, names_by_label


def judge_detections(record: Record, iou: float, plus_one: bool) -> tuple[Any, ...]:
    """Labels, scores and verdicts: 1 is right, 0 is wrong, and -1 does not count."""
    order = np.argsort(-record["scores"], kind="stable")
    labels = record["labels"][order]
    verdicts = np.zeros(len(order), np.int8)
    if len(record["true_boxes"]):
        # Where two boxes overlap a detection equally, the one that counts wins.
        truths = np.argsort(record["ignored"], kind="stable")
        boxes = record["boxes"][order]
        true_boxes = record["true_boxes"][truths]
        overlaps = box_iou(boxes.T[:, :, None], true_boxes.T[:, None], plus_one)
        overlaps[labels[:, None] != record["true_labels"][truths]] = -1
        close = np.flatnonzero(overlaps.max(1) >= iou)
        nearest = truths[overlaps[close].argmax(1)]
        verdicts[close[np.unique(nearest, return_index=True)[1]]] = 1
        verdicts[close[record["ignored"][nearest]]] = -1
    return labels, record["scores"][order], verdicts


def average_precision(verdicts: Any, truths: int, mode: str) -> float:
    found = np.cumsum(verdicts[verdicts >= 0])
    recall = found / truths
    precision = found / np.arange(1, len(found) + 1)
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
    return {"mAP": float(np.mean(precisions)) if precisions else math.nan} | details
