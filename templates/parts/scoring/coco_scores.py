"""COCO's figures, from hotcoco or pycocotools."""

import io
import math
from collections.abc import Sequence
from contextlib import redirect_stdout
from typing import Any

import numpy as np
from hotcoco import COCO, COCOeval

from parts.scoring.detections import (
    Record,
    as_xywh,
    is_labelled,
    joined,
    names_by_label,
)


def coco_truth(records: Sequence[Record], names: dict[int, str]) -> Any:
    """Images and annotations are numbered again, so no id of the user's can mislead."""
    images: list[Record] = []
    annotations: list[Record] = []
    for number, record in enumerate(records, 1):
        masks = record.get("true_masks") or record.get("masks")
        height, width = masks[0]["size"] if masks else (1, 1)
        images.append({"id": number, "height": height, "width": width})
        boxes = as_xywh(record["true_boxes"])
        labels = record["true_labels"]
        areas = record.get("area", boxes[:, 2] * boxes[:, 3])
        for place, box in enumerate(boxes.tolist()):
            annotation = {
                "id": len(annotations) + 1,
                "image_id": number,
                "category_id": int(labels[place]),
                "bbox": box,
                "area": float(areas[place]),
                "iscrowd": int(record["ignored"][place]),
            }
            if "true_masks" in record:
                annotation["segmentation"] = record["true_masks"][place]
            annotations.append(annotation)
    truth = COCO()
    categories = [{"id": label, "name": name} for label, name in names.items()]
    truth.dataset = {
        "info": {},
        "images": images,
        "annotations": annotations,
        "categories": categories,
    }
    truth.createIndex()
    return truth


def coco_detections(records: Sequence[Record], iou_type: str) -> Any:
    # Rows of an array load far quicker than mappings.
    counts = [len(record["scores"]) for record in records]
    images = np.arange(1, len(records) + 1).repeat(counts)
    scores = joined(records, "scores")
    labels = joined(records, "labels")
    if iou_type == "bbox":
        boxes = as_xywh(joined(records, "boxes"))
        return np.column_stack([images, boxes, scores, labels])
    masks = [mask for record in records for mask in record["masks"]]
    rows = zip(images.tolist(), labels.tolist(), scores.tolist(), masks, strict=True)
    keys = ("image_id", "category_id", "score", "segmentation")
    return [dict(zip(keys, row, strict=True)) for row in rows]


def coco_mean(values: Any) -> float:
    """COCO marks with -1 what has no ground truth."""
    return float(values[values > -1].mean()) if (values > -1).any() else math.nan


def coco_figures(scorer: Any, names: Sequence[str]) -> dict[str, float]:
    # The axes are IoU, recall (of precision alone), class, object size and cap.
    precision = np.asarray(scorer.eval["precision"])[..., -1]
    recall = np.asarray(scorer.eval["recall"])
    sizes = dict(enumerate("sml", 1))
    caps = dict(enumerate(scorer.params.maxDets))
    figures = {
        "mAP": precision[..., 0],
        "mAP_50": precision[0, ..., 0],
        "mAP_75": precision[5, ..., 0],
        **{f"mAP_{size}": precision[..., i] for i, size in sizes.items()},
        **{f"AR@{cap}": recall[..., 0, i] for i, cap in caps.items()},
        **{f"AR_{size}": recall[..., i, -1] for i, size in sizes.items()},
        **{f"AP/{name}": precision[:, :, i, 0] for i, name in enumerate(names)},
        **{f"AP_50/{name}": precision[0, :, i, 0] for i, name in enumerate(names)},
    }
    return {name: coco_mean(values) for name, values in figures.items()}


def score_coco(
    records: Sequence[Record],
    dataset: Any,
    iou_types: Sequence[str],
    max_dets: Sequence[int],
) -> dict[str, float]:
    if not is_labelled(records):
        return {}
    # COCO breaks ties between scores by image id.
    records = sorted(records, key=lambda r: (type(r["image_id"]) is str, r["image_id"]))
    names = names_by_label(records, dataset)
    metrics: dict[str, float] = {}
    for kind in iou_types:
        with redirect_stdout(io.StringIO()):
            truth = coco_truth(records, names)
            detections = coco_detections(records, kind)
            found = truth.loadRes(detections) if len(detections) else COCO()
            scorer = COCOeval(truth, found, kind)
            scorer.params.maxDets = sorted(max_dets)
            scorer.evaluate()
            scorer.accumulate()
        figures = coco_figures(scorer, list(names.values()))
        metrics |= {f"{kind}_{name}": value for name, value in figures.items()}
    return metrics
