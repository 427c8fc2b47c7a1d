"""A detector's output and the truth for one image, as all detection kinds take them."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from hotcoco import mask as coco_masks
from torch import Tensor, nn
from torch.nn.functional import interpolate

from parts.base.warning import warn_once
from parts.datasets.class_names import class_names

Record = dict[str, Any]


def as_array(value: Any, dtype: Any) -> Any:
    if isinstance(value, Tensor):  # Forcing is slow, even where it changes nothing.
        value = value.numpy(force=value.requires_grad or not value.is_cpu)
    return np.array(value, dtype)


def original_boxes(boxes: Any, target: Mapping[str, Any]) -> Any:
    """The boxes in the pixels of the image as it was before any resizing."""
    corners = as_array(boxes, np.float32).reshape(-1, 4)
    if "to_original" in target:
        corners *= np.tile(target["to_original"], 2)
    return corners


def detection_record(
    index: int, prediction: Mapping[str, Any], target: Mapping[str, Any] | None
) -> Record:
    target = target or {}
    image_id = target.get("image_id", index)
    scores = as_array(prediction["scores"], np.float32)
    labels = prediction.get("labels")
    record = {
        "image_id": image_id.item() if hasattr(image_id, "item") else image_id,
        "boxes": original_boxes(prediction["boxes"], target),
        "scores": scores,
        "labels": as_array([1] * len(scores) if labels is None else labels, np.int64),
    }
    labels = as_array(target["labels"] if "boxes" in target else [], np.int64)
    if (lowest := labels.min(initial=1)) < 1:
        raise ValueError(f"Sample {index} has label {lowest}; labels start at 1.")
    if "boxes" not in target:
        return record
    record["true_boxes"] = original_boxes(target["boxes"], target)
    record["true_labels"] = labels
    record["ignored"] = np.zeros(len(labels), bool)
    for flag in {"iscrowd", "difficult"} & target.keys():
        record["ignored"] |= as_array(target[flag], bool)
    if "area" in target:
        record["area"] = as_array(target["area"], float)
    return record


def detection_records(
    indices: Sequence[int], predictions: Any, targets: Any
) -> dict[int, Record]:
    rows = zip(indices, predictions, targets or [None] * len(indices), strict=True)
    return {row[0]: detection_record(*row) for row in rows}


def scores_background(model: nn.Module) -> bool:
    """torchvision's RetinaNet and FCOS score label 0 too, though they count from 1."""
    kinds = {kind for module in model.modules() for kind in type(module).__mro__}
    homes = [f"torchvision.models.detection.{name}" for name in ("retinanet", "fcos")]
    return any(kind.__module__ in homes for kind in kinds)


def refuse_background(records: Mapping[int, Record], model: nn.Module) -> None:
    labelled = {index: r["labels"] for index, r in records.items() if "labels" in r}
    wrong = [index for index, labels in labelled.items() if labels.min(initial=1) < 1]
    if wrong and not scores_background(model):
        rule = "labels start at 1. `eval.predict` can shift or drop them"
        raise ValueError(f"The model gives sample {wrong[0]} label 0; {rule}.")


def encode_masks(masks: Any, scale: Sequence[float]) -> list[Record]:
    encoded = []
    for mask in masks:
        mask = mask.reshape(1, 1, *mask.shape[-2:])
        size = [round(mask.shape[2] * scale[1]), round(mask.shape[3] * scale[0])]
        if size != list(mask.shape[2:]):
            mask = interpolate(mask.float(), size, mode="bilinear")
        pixels = as_array(mask[0, 0] > 0.5, np.uint8)
        runs = coco_masks.encode(np.asfortranarray(pixels))
        encoded.append({"size": size, "counts": runs["counts"].decode()})
    return encoded


def records_with_masks(
    indices: Sequence[int], predictions: Any, targets: Any
) -> dict[int, Record]:
    """Masks are run-length encoded at once: a set of them would not fit in memory."""
    records = detection_records(indices, predictions, targets)
    for place, record in enumerate(records.values()):
        target = targets[place] if targets else {}
        scale = target.get("to_original", (1, 1))
        record["masks"] = encode_masks(predictions[place]["masks"], scale)
        if "boxes" in target:
            record["true_masks"] = encode_masks(target["masks"], scale)
            areas = [coco_masks.area(mask) for mask in record["true_masks"]]
            record.setdefault("area", areas)
    return records


def names_by_label(records: Sequence[Record], dataset: Any) -> dict[int, str]:
    seen = {label for record in records for label in record["true_labels"].tolist()}
    numbers = {label: str(label) for label in sorted(seen)}
    names = dict(enumerate(class_names(dataset), 1))
    highest = max(record["labels"].max(initial=0) for record in records)
    if names and highest > len(names):
        warn_once(f"The model gives label {highest}, but `classes` has {len(names)}.")
    return dict(sorted((numbers | names).items()))


def is_labelled(records: Sequence[Record]) -> bool:
    return all("true_boxes" in record for record in records)


def joined(records: Sequence[Record], key: str) -> Any:
    return np.concatenate([record[key] for record in records])


def as_xywh(boxes: Any) -> Any:
    corners = boxes.astype(float)
    return np.hstack([corners[:, :2], corners[:, 2:] - corners[:, :2]])


def box_iou(a: Any, b: Any, plus_one: bool) -> Any:
    """The first axis holds the 4 corners, and the rest broadcast. In mmdet's float32."""
    extra = np.float32(plus_one)
    width = np.minimum(a[2], b[2]) - np.maximum(a[0], b[0]) + extra
    height = np.minimum(a[3], b[3]) - np.maximum(a[1], b[1]) + extra
    shared = np.maximum(width, 0) * np.maximum(height, 0)
    area_a, area_b = ((c[2] - c[0] + extra) * (c[3] - c[1] + extra) for c in (a, b))
    return shared / np.maximum(area_a + area_b - shared, 1e-6)
