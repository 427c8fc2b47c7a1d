"""The conventions of OpenMMLab's models and datasets."""

import importlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from torch.nn.functional import pad
from torch.utils.data import default_collate

from runtime.devices import to_cpu
from runtime.evaluation import in_dataset_order
from runtime.user_metrics import named_numbers
from runtime.world import world


def import_modules(names: Sequence[str]) -> None:
    """Importing a module registers its classes with the project's builders."""
    for name in names:
        importlib.import_module(name)


def collate_containers(samples: Sequence[Any]) -> Any:
    """Unwrap mmcv's DataContainers: padded and stacked if they ask for it, else listed."""
    first = samples[0]
    if isinstance(first, Mapping):
        return {key: collate_containers([s[key] for s in samples]) for key in first}
    if isinstance(first, (list, tuple)):
        return [collate_containers(field) for field in zip(*samples, strict=True)]
    if not hasattr(first, "cpu_only"):
        return default_collate(list(samples))
    values = [sample.data for sample in samples]
    if first.cpu_only or not first.stack:
        return values
    for axis in range(1, (first.pad_dims or 0) + 1):
        size, later_axes = max(v.shape[-axis] for v in values), [0, 0] * (axis - 1)
        values = [
            pad(v, [*later_axes, 0, size - v.shape[-axis]], value=first.padding_value)
            for v in values
        ]
    return default_collate(values)


def mmengine_losses(model: Any, batch: Any) -> Any:
    """The forward half of mmengine's `train_step`. The script does the rest."""
    data = model.data_preprocessor(batch, model.training)
    if isinstance(data, Mapping):
        return model(**data, mode="loss")
    return model(*data, mode="loss")


def mmengine_groups(dataset: Any) -> list[bool]:
    """Tall and wide images, as mmdet's AspectRatioBatchSampler tells them apart."""
    sizes = map(dataset.get_data_info, range(len(dataset)))
    return [size["width"] < size["height"] for size in sizes]


def predict_mmengine(model: Any, batch: Any) -> tuple[Any, Any]:
    """Each data sample holds both the prediction and the truth."""
    samples = [
        s.to_dict() if hasattr(s, "to_dict") else s for s in model.val_step(batch)
    ]
    return samples, samples


class EvaluatorScores:
    """Each rank feeds an mmengine Evaluator, and rank 0 computes its metrics."""

    def __init__(self, evaluator: Any, dataset: Any) -> None:
        evaluator.dataset_meta = getattr(dataset, "metainfo", None)
        self.evaluator = evaluator
        self.kept: dict[int, list[Any]] = {}

    def add(self, indices: range, predictions: Any, batch: Any) -> None:
        self.evaluator.process(data_samples=predictions, data_batch=batch)
        self.kept[indices.start] = [to_cpu(m.results) for m in self.evaluator.metrics]
        for metric in self.evaluator.metrics:
            metric.results = []

    def compute(self, batches: list[Any]) -> dict[str, float]:
        scores: dict[str, Any] = {}
        for place, metric in enumerate(self.evaluator.metrics):
            own = metric.compute_metrics([r for batch in batches for r in batch[place]])
            scores |= {metric.prefix: own} if metric.prefix else own
        return named_numbers(scores, "score")

    def result(self) -> dict[str, float]:
        batches = in_dataset_order(self.kept)
        return world.on_main(lambda: self.compute(batches))


def predict_mmdet(model: Any, batch: Any) -> tuple[Any, Any]:
    """Results in the original image's pixels, as `dataset.evaluate` takes them."""

    def encoded(pair: Any) -> Any:
        boxes, masks = pair
        return boxes, importlib.import_module("mmdet.core").encode_mask_results(masks)

    results = model(return_loss=False, rescale=True, **batch)
    for place, result in enumerate(results):
        if isinstance(result, tuple):
            results[place] = encoded(result)
        elif isinstance(result, dict) and "ins_results" in result:
            result["ins_results"] = encoded(result["ins_results"])
    return results, None


def predict_mmedit(model: Any, batch: Any) -> tuple[Any, Any]:
    """mmedit's models score one sample at a time, and the dataset takes the mean."""
    return [model(test_mode=True, **batch)], None


def adopt_classes(dataset: Any, names: Sequence[str] | None) -> None:
    """Scores are reported by name, and predictions with COCO's own category ids."""
    dataset.classes = list(names or ())
    dataset.category_by_label = dict(enumerate(getattr(dataset, "cat_ids", ()), 1))


def mmdet_detections(result: Any) -> dict[str, Any]:
    """mmdet gives rows of a box and its score for each class, or one array from an RPN."""
    rows, masks = result if isinstance(result, tuple) else (result, [])
    rows = rows if isinstance(rows, list) else [rows]
    masks = masks[0] if isinstance(masks, tuple) else masks  # Its scores are left out.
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
    image_id = dataset.data_infos[index]["id"]
    objects = dataset.coco.imgToAnns.get(image_id, [])
    objects = [o for o in objects if o["category_id"] in dataset.cat2label]
    return {
        "image_id": image_id,
        "boxes": [[x, y, x + w, y + h] for x, y, w, h in (o["bbox"] for o in objects)],
        "labels": [dataset.cat2label[o["category_id"]] + 1 for o in objects],
        "iscrowd": [o.get("iscrowd", 0) for o in objects],
        "area": [o["area"] for o in objects],
        "masks": [dataset.coco.annToMask(o) for o in objects if with_masks],
    }


def detect_mmdet(
    dataset: Any, indices: range, with_masks: bool, model: Any, batch: Any
) -> tuple[Any, Any]:
    """An mmdet 2 detector's output and its dataset's truth, in torchvision's form."""
    results = model(return_loss=False, rescale=True, **batch)
    adopt_classes(dataset, getattr(dataset, "CLASSES", None))
    truths = [mmdet_truth(dataset, index, with_masks) for index in indices]
    return [mmdet_detections(result) for result in results], truths


def outline_mask(outline: Any, height: int, width: int) -> Any:
    """COCO's polygons or run lengths as a picture. mmdet depends on pycocotools."""
    tools = importlib.import_module("pycocotools.mask")
    if isinstance(outline, list):
        outline = tools.merge(tools.frPyObjects(outline, height, width))
    elif isinstance(outline["counts"], list):
        outline = tools.frPyObjects(outline, height, width)
    return tools.decode(outline)


def detect_mmengine(
    dataset: Any, indices: range, with_masks: bool, model: Any, batch: Any
) -> tuple[Any, Any]:
    """An mmdet 3 detector's output and its dataset's truth, in torchvision's form."""
    adopt_classes(dataset, getattr(dataset, "metainfo", {}).get("classes"))
    predictions, truths = [], []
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
        objects, size = info["instances"], (info.get("height"), info.get("width"))
        truth = {
            "image_id": info.get("img_id", index),
            "boxes": [o["bbox"] for o in objects],
            "labels": [o["bbox_label"] + 1 for o in objects],
            "iscrowd": [o.get("ignore_flag", 0) for o in objects],
            "masks": [outline_mask(o["mask"], *size) for o in objects if with_masks],
        }
        truths.append(truth)
    return predictions, truths
