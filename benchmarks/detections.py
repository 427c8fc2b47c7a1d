"""A made-up detector's output, and the truth."""

from typing import Any

import numpy as np
import torch

CLASSES = 80
DETECTIONS = 100
LIMITS = [100, 300, 1000]
Image = tuple[dict[str, Any], dict[str, Any]]  # a prediction and its target


def make_image(image_id: int, rng: np.random.Generator) -> Image:
    """About 7 boxes, as in COCO. Half of the detections are near one of them."""

    def random_boxes(count: int) -> Any:
        corners = rng.uniform(0, 400, (count, 2))
        return np.hstack([corners, corners + 8 * 30 ** rng.random((count, 2))])

    true = random_boxes(int(rng.integers(1, 14)))
    true_labels = rng.integers(1, CLASSES + 1, len(true))
    half = DETECTIONS // 2
    near = rng.integers(len(true), size=half)
    shifts = rng.uniform(-0.2, 0.2, (half, 4))
    moved = true[near] + shifts * np.tile(true[near, 2:] - true[near, :2], 2)
    scores = np.r_[1 - abs(shifts).sum(1), rng.uniform(0, 0.8, half)]
    prediction = {
        "boxes": torch.tensor(np.vstack([moved, random_boxes(half)])).float(),
        "scores": torch.tensor(scores).float(),
        "labels": torch.tensor(
            np.r_[true_labels[near], rng.integers(1, CLASSES + 1, half)]
        ),
    }
    target = {"boxes": torch.tensor(true).float(), "labels": torch.tensor(true_labels)}
    return prediction, target | {"image_id": image_id}
