"""Predictions whose kind the spec does not say."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from runtime.detections import coco_results, detection_record
from runtime.images import save_image


def keep_any(folder: Path, index: int, prediction: Any, target: Any) -> Any:
    """What to keep of a prediction of unknown kind: boxes, an image's file, or itself."""
    if isinstance(prediction, Mapping) and {"boxes", "scores"} <= prediction.keys():
        return detection_record(
            index, prediction, target if isinstance(target, dict) else None
        )
    is_image = isinstance(prediction, Tensor) and prediction.dim() in (3, 4)
    if is_image and prediction.shape[-3] in (1, 3):
        return {"index": index, "file": save_image(folder, index, prediction)}
    return {"index": index, "prediction": as_plain(prediction)}


def as_plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {str(key): as_plain(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [as_plain(item) for item in value]
    return value.tolist() if hasattr(value, "tolist") else value


def any_results(kept: list[Any], dataset: Any) -> list[Any]:
    return coco_results(kept, dataset) if kept and "boxes" in kept[0] else kept
