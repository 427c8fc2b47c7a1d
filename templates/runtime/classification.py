"""Scoring classes, of images and of pixels."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from runtime.errors import log
from runtime.reports import log_table
from runtime.world import world


def as_batch(entries: Any) -> Tensor:
    return (
        entries
        if isinstance(entries, Tensor)
        else torch.stack([torch.as_tensor(e) for e in entries])
    )


def top_k(predictions: Any, targets: Any, topk: Sequence[int]) -> dict[str, float]:
    """The share of samples whose class is among the k highest scores."""
    scores, labels = as_batch(predictions), as_batch(targets)
    if scores.dim() > 1 and labels.shape == scores.shape:
        labels = labels.argmax(1)
    ranked = (
        scores.argsort(dim=1, descending=True) if scores.dim() > 1 else scores[:, None]
    )
    hits = ranked == labels.to(ranked.device).view(len(ranked), 1)
    return {f"top{k}": int(hits[:, :k].sum()) / len(hits) for k in topk}


def class_records(indices: range, predictions: Any) -> dict[int, Any]:
    return {
        index: {
            "index": index,
            "label": int(row.argmax() if row.dim() else row),
            "scores": row.tolist(),
        }
        for index, row in zip(indices, as_batch(predictions).cpu(), strict=True)
    }


def label_map(prediction: Tensor) -> Tensor:
    """A class per pixel, from such a map or from scores by class."""
    return prediction.argmax(0) if prediction.dim() == 3 else prediction


class PixelCounts:
    """Pixels by true and predicted class."""

    def __init__(self, classes: int, ignore_index: int) -> None:
        self.classes, self.ignore_index = classes, ignore_index
        self.counts = torch.zeros(classes * classes, dtype=torch.long)

    def add(self, predictions: Any, targets: Any) -> None:
        for prediction, target in zip(predictions, targets, strict=True):
            predicted = label_map(prediction)
            true = target.to(predicted.device).long().view(predicted.shape)
            counted = true != self.ignore_index
            pairs = torch.stack([true[counted], predicted[counted].long()])
            if len(outside := pairs[(pairs < 0) | (pairs >= self.classes)]):
                raise ValueError(
                    f"Label {int(outside[0])} is neither below `eval.num_classes` "
                    f"({self.classes}) nor `eval.ignore_index` ({self.ignore_index})."
                )
            cells = pairs[0] * self.classes + pairs[1]
            self.counts += cells.bincount(minlength=len(self.counts)).cpu()

    def result(self, dataset: Any) -> dict[str, float]:
        counts = torch.stack(world.gather(self.counts)).sum(0).double()
        if not counts.any():
            return {}
        counts = counts.view(self.classes, self.classes)
        right, true, predicted = counts.diagonal(), counts.sum(1), counts.sum(0)
        iou, accuracy = right / (true + predicted - right), right / true
        metrics = {
            "mIoU": iou.nanmean(),
            "mAcc": accuracy.nanmean(),
            "aAcc": right.sum() / true.sum(),
        }
        names = getattr(dataset, "classes", range(self.classes))
        for name, own_iou, own_accuracy in zip(names, iou, accuracy, strict=False):
            metrics |= {f"IoU/{name}": own_iou, f"Acc/{name}": own_accuracy}
        numbers = {name: float(value) for name, value in metrics.items()}
        log.info(
            "val mIoU: pixels pooled over the set; classes that never occur are left out"
        )
        log_table("class", numbers)
        return numbers
