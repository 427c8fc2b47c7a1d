"""Pairing what a detector found with the truth, to show its mistakes."""

from typing import Any

import numpy as np

from parts.scoring.detections import Record, box_iou


def paired_boxes(
    record: Record, min_score: float, least_overlap: float
) -> list[tuple[Any, Any]]:
    """Places of a true and a found box, with None for a miss or for a false alarm.

    Pairs of one class go first, the surest detections before the others. What lies on
    a crowd or a difficult box does not count.
    """
    order = np.argsort(-record["scores"], kind="stable")
    left = [int(place) for place in order if record["scores"][place] >= min_score]
    truths = record["true_boxes"]
    ignored = record["ignored"]
    overlaps = box_iou(record["boxes"].T[:, :, None], truths.T[:, None], False)
    is_close = overlaps >= least_overlap
    is_free = ~ignored
    pairs: list[tuple[Any, Any]] = []
    for allowed in (record["labels"][:, None] == record["true_labels"], True):
        for found in left.copy():
            if (choices := (is_close & allowed)[found] & is_free).any():
                true = int((overlaps[found] * choices).argmax())
                pairs.append((true, found))
                is_free[true] = False
                left.remove(found)
    pairs += [(None, found) for found in left if not is_close[found, ignored].any()]
    return pairs + [(int(true), None) for true in np.flatnonzero(is_free)]


def paired_labels(record: Record, pair: tuple[Any, Any]) -> tuple[int, int]:
    """The true label and the found one, with 0 where there is no box."""
    true, found = pair
    true_label = 0 if true is None else int(record["true_labels"][true])
    return true_label, 0 if found is None else int(record["labels"][found])
