"""The output and the truth of mmdet's detectors, in torchvision's form."""

import importlib
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np


def adopt_classes(dataset: Any, names: Sequence[str] | None) -> None:
    """Scores are reported by name, and predictions with COCO's own category ids."""
    dataset.classes = list(names or ())
    dataset.category_by_label = dict(enumerate(getattr(dataset, "cat_ids", ()), 1))


def mmdet_detections(result: Any) -> dict[str, Any]:
    """mmdet gives rows of a box and its score for each class, or one array from an RPN."""
    rows, masks = result if isinstance(result, tuple) else (result, [])
    if not isinstance(rows, list):
        rows = [rows]
    if isinstance(masks, tuple):  # Its scores are left out.
        masks = masks[0]
    labels = np.repeat(np.arange(len(rows)) + 1, [len(own) for own in rows])
    found = np.concatenate(rows)
    return {
        "boxes": found[:, :4],
        "scores": found[:, 4],
        "labels": labels,
        "masks": [np.asarray(mask) for own in masks for mask in own],
    }


def mmdet_truth(dataset: Any, index: int, with_masks: bool) -> dict[str, Any]:
    if not hasattr(dataset, "coco"):
        info = dataset.get_ann_info(index)
        hard = info.get("labels_ignore", [])
        return {
            "boxes": np.array(
                [*info["bboxes"], *info.get("bboxes_ignore", [])[: len(hard)]]
            ),
            "labels": np.array([*info["labels"], *hard]) + 1,
            "difficult": [False] * len(info["labels"]) + [True] * len(hard),
        }
    return annotated_truth(
        dataset, dataset.coco, dataset.data_infos[index]["id"], with_masks
    )


def annotated_truth(
    dataset: Any, coco: Any, image_id: Any, masks: bool
) -> dict[str, Any]:
    objects = coco.imgToAnns.get(image_id, [])
    objects = [o for o in objects if o["category_id"] in dataset.cat2label]
    return {
        "image_id": image_id,
        "boxes": [[x, y, x + w, y + h] for x, y, w, h in (o["bbox"] for o in objects)],
        "labels": [dataset.cat2label[o["category_id"]] + 1 for o in objects],
        "iscrowd": [o.get("iscrowd", 0) for o in objects],
        "area": [o["area"] for o in objects],
        "masks": [coco.annToMask(o) for o in objects if masks],
    }


def detect_mmdet(
    dataset: Any, indices: Sequence[int], with_masks: bool, model: Any, batch: Any
) -> tuple[Any, Any]:
    """An mmdet 2 detector's output and its dataset's truth, in torchvision's form."""
    results = model(return_loss=False, rescale=True, **batch)
    adopt_classes(dataset, getattr(dataset, "CLASSES", None))
    truths = [mmdet_truth(dataset, index, with_masks) for index in indices]
    return [mmdet_detections(result) for result in results], truths


def outline_mask(outline: Any, height: int, width: int) -> Any:
    """COCO's polygons or run lengths as an image. mmdet depends on pycocotools."""
    tools = importlib.import_module("pycocotools.mask")
    if isinstance(outline, list):
        outline = tools.merge(tools.frPyObjects(outline, height, width))
    elif isinstance(outline["counts"], list):
        outline = tools.frPyObjects(outline, height, width)
    return tools.decode(outline)


@cache
def annotation_file(reader: Any, path: str) -> Any:
    """mmdet 3's datasets drop the areas, and boxes that its metric counts."""
    return reader(path)


def detect_mmengine(
    dataset: Any, indices: Sequence[int], with_masks: bool, model: Any, batch: Any
) -> tuple[Any, Any]:
    """An mmdet 3 detector's output and its dataset's truth, in torchvision's form."""
    adopt_classes(dataset, getattr(dataset, "metainfo", {}).get("classes"))
    predictions = []
    truths = []
    for sample in model.val_step(batch):
        found = sample.pred_instances
        own = {
            "boxes": found.bboxes,
            "scores": found.scores,
            "labels": found.labels + 1,
        }
        predictions.append(own | {"masks": found.get("masks", [])})
    for index in indices:
        info = dataset.get_data_info(index)
        if hasattr(dataset, "COCOAPI"):
            coco = annotation_file(dataset.COCOAPI, dataset.ann_file)
            truths.append(annotated_truth(dataset, coco, info["img_id"], with_masks))
            continue
        objects = info["instances"]
        size = (info.get("height"), info.get("width"))
        truth = {
            "image_id": info.get("img_id", index),
            "boxes": [o["bbox"] for o in objects],
            "labels": [o["bbox_label"] + 1 for o in objects],
            "iscrowd": [o.get("ignore_flag", 0) for o in objects],
            "masks": [outline_mask(o["mask"], *size) for o in objects if with_masks],
        }
        truths.append(truth)
    return predictions, truths
