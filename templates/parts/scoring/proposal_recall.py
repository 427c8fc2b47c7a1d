"""The recall of proposals, as mmdetection pairs them with the truth."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from parts.scoring.detections import Record, box_iou, is_labelled, joined


def best_proposals(records: Sequence[Record], limit: int) -> Any:
    """Corners by image and rank. NaN fills the places of an image that has fewer."""
    width = min(limit, max(len(record["scores"]) for record in records))
    proposals = np.full((len(records), width, 4), np.nan, np.float32)
    for own, record in zip(proposals, records, strict=True):
        best = (-record["scores"]).argsort(kind="stable")[:width]
        own[: len(best)] = record["boxes"].take(best, axis=0)
    return proposals


def close_pairs(records: Sequence[Record], limit: int, plus_one: bool) -> Any:
    """Overlaps from 0.5 up, highest first, with each one's box, proposal and rank."""
    proposals = best_proposals(records, limit)
    counted = ~joined(records, "ignored")
    images = np.arange(len(records)).repeat([len(r["ignored"]) for r in records])
    images = images[counted]
    true = joined(records, "true_boxes")[counted]
    width = proposals.shape[1]
    touching = np.ones((len(true), width), bool)  # Most pairs need no IoU.
    for low, high in ((0, 2), (1, 3)):
        touching &= proposals[images, :, low] <= true[:, high, None] + 1
        touching &= proposals[images, :, high] >= true[:, low, None] - 1
    boxes, ranks = np.divmod(np.flatnonzero(touching), width)
    places = images[boxes] * width + ranks
    found = proposals.reshape(-1, 4).take(places, axis=0)
    overlaps = box_iou(true.take(boxes, axis=0).T, found.T, plus_one)
    close = np.flatnonzero(overlaps >= 0.5)
    close = close[np.argsort(-overlaps[close], kind="stable")]
    return overlaps[close], boxes[close], places[close], ranks[close]


def matched_overlaps(overlaps: Any, boxes: Any, proposals: Any) -> Any:
    """Greedy matching, in rounds: a pair that leads for both of its members wins."""
    matched = [overlaps[:0]]
    while len(overlaps):
        places = np.arange(len(overlaps))
        leaders = []
        for members in (boxes, proposals):
            first = np.full(members.max() + 1, len(places))
            np.minimum.at(first, members, places)
            leaders.append(first[members])
        wins = (leaders[0] == places) & (leaders[1] == places)
        matched.append(overlaps[wins])
        free = ~(wins[leaders[0]] | wins[leaders[1]])
        overlaps = overlaps[free]
        boxes = boxes[free]
        proposals = proposals[free]
    return np.concatenate(matched)


def score_recall(
    records: Sequence[Record], limits: Sequence[int], plus_one: bool
) -> dict[str, float]:
    if not is_labelled(records):
        return {}
    ious = np.linspace(0.5, 0.95, 10)
    found = np.zeros((len(limits), len(ious)))
    for start in range(0, len(records), 100):  # NumPy is slow on a single image.
        *pairs, ranks = close_pairs(records[start : start + 100], max(limits), plus_one)
        for counts, limit in zip(found, limits, strict=True):
            overlaps = matched_overlaps(*(column[ranks < limit] for column in pairs))
            counts += (overlaps >= ious[:, None]).sum(1)
    truths = int((~joined(records, "ignored")).sum()) or math.nan
    metrics = {}
    for limit, recalls in zip(limits, found / truths, strict=True):
        metrics[f"AR@{limit}"] = float(recalls.mean())
        for iou, recall in zip(ious, recalls.tolist(), strict=True):
            metrics[f"recall@{limit}/{iou:.2f}"] = recall
    return metrics
