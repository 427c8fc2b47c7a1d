"""Predictions whose kind the spec does not say."""

import itertools
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from runtime.scoring.classification import class_record
from runtime.scoring.coco_results import coco_results
from runtime.scoring.detections import detection_record
from runtime.scoring.images import save_image
from runtime.slots import has


def as_plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {str(key): as_plain(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [as_plain(item) for item in value]
    return value.tolist() if hasattr(value, "tolist") else value


def plain_record(folder: Path, index: int, prediction: Any) -> dict[str, Any]:
    """A tensor of several axes is too large for JSON, and gets a file of its own."""
    if not isinstance(prediction, Tensor) or prediction.dim() < 2:
        return {"index": index, "prediction": as_plain(prediction)}
    name = f"arrays/{index:06}.npy"
    (folder / "arrays").mkdir(exist_ok=True)
    np.save(folder / name, prediction.numpy(force=True))
    return {"index": index, "file": name}


def any_record(pictures: Path, index: int, prediction: Any, target: Any) -> Any:
    """Boxes and images are known by their form."""
    if isinstance(prediction, Mapping) and {"boxes", "scores"} <= prediction.keys():
        return detection_record(index, prediction, target)
    if has.pictures:
        is_vector = isinstance(prediction, Tensor) and prediction.dim() == 1
        if is_vector and len(prediction) > 1:  # a score for each class
            return class_record(index, prediction)
    is_image = isinstance(prediction, Tensor) and prediction.dim() in (3, 4)
    if is_image and prediction.shape[-3] in (1, 3):
        return {"index": index, "file": save_image(pictures, index, prediction)}
    return plain_record(pictures.parent, index, prediction)


def target_at(targets: Any, place: int) -> Any:
    is_listed = isinstance(targets, list) and isinstance(targets[0], Mapping)
    return targets[place] if is_listed else None


def any_results(records: Iterator[Any], dataset: Any) -> Iterator[Any]:
    for first in records:  # Runs once at most, and not before rank 0 asks.
        whole = itertools.chain([first], records)
        yield from coco_results(whole, dataset) if "boxes" in first else whole
