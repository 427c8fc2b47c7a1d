"""Predictions whose kind the spec does not say."""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from parts.datasets.class_names import without_background
from parts.scoring.classification import class_record
from parts.scoring.coco_results import coco_results
from parts.scoring.detections import detection_record
from parts.scoring.images import save_image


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
    is_image = isinstance(prediction, Tensor) and prediction.dim() in (3, 4)
    if is_image and prediction.shape[-3] in (1, 3):
        return {"index": index, "file": save_image(pictures, index, prediction)}
    return plain_record(pictures.parent, index, prediction)


def picture_record(pictures: Path, index: int, prediction: Any, target: Any) -> Any:
    """Of an image without a label, several numbers are taken for class scores."""
    if isinstance(prediction, Tensor) and prediction.dim() == 1 and len(prediction) > 1:
        return class_record(index, prediction)
    return any_record(pictures, index, prediction, target)


def target_at(targets: Any, place: int) -> Any:
    is_listed = isinstance(targets, list) and isinstance(targets[0], Mapping)
    return targets[place] if is_listed else None


def any_results(records: Iterable[Any], dataset: Any) -> Iterator[Any]:
    records = iter(records)
    for first in records:  # Runs once at most, and not before rank 0 asks.
        whole = itertools.chain([first], records)
        yield from coco_results(whole, dataset) if "boxes" in first else whole


def with_names(records: Iterable[Any], pictures: Any) -> Iterator[Any]:
    """Each prediction names its `file` and, where that is known, its `class`."""
    for record in records:
        if "file" in record:
            record["output"] = record["file"]
        record["file"] = pictures.picture_name(
            record.get("index", record.get("image_id"))
        )
        if "category_id" in record:
            names = dict(enumerate(without_background(pictures.classes), 1))
        else:
            names = dict(enumerate(pictures.classes))
        if (label := record.get("category_id", record.get("label"))) in names:
            record["class"] = names[label]
        yield record
