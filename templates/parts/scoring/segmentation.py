"""Scoring label maps."""

from typing import Any

import torch
from torch import Tensor

from parts.scoring.ranks import Gather, alone


def label_map(prediction: Tensor) -> Tensor:
    """A class per pixel, from such a map or from scores by class."""
    if prediction.dim() > 2 and len(prediction) > 1:
        return prediction.argmax(0)
    if prediction.is_floating_point():
        raise ValueError(f"Expected a score per class, but got {prediction.shape}.")
    return prediction.reshape(prediction.shape[-2:])


class PixelCounts:
    """Pixels by true and predicted class."""

    def __init__(self, classes: int, ignore_index: int, ignored: int) -> None:
        self.classes = classes
        self.ignore_index = ignore_index
        self.ignored = ignored  # by the loss
        self.counts = torch.zeros(classes * classes, dtype=torch.long)

    def add(self, predictions: Any, targets: Any) -> None:
        for prediction, target in zip(predictions, targets, strict=True):
            predicted = label_map(prediction)
            true = torch.as_tensor(target, device=predicted.device).long()
            if true.squeeze().shape != predicted.squeeze().shape:
                raise ValueError(
                    f"The output is {predicted.shape}, the target {true.shape}."
                )
            true = true.reshape(predicted.shape)
            counted = (true != self.ignore_index) & (true != self.ignored)
            pairs = torch.stack([true[counted], predicted[counted].long()])
            if len(outside := pairs[(pairs < 0) | (pairs >= self.classes)]):
                raise ValueError(
                    f"Label {int(outside[0])} is neither below `eval.num_classes` "
                    f"({self.classes}) nor `eval.ignore_index` ({self.ignore_index})."
                )
            cells = pairs[0] * self.classes + pairs[1]
            self.counts += cells.bincount(minlength=len(self.counts)).cpu()

    def result(self, dataset: Any, gather: Gather = alone) -> dict[str, float]:
        counts = torch.stack(gather(self.counts)).sum(0).double()
        if not counts.any():
            return {}
        counts = counts.view(self.classes, self.classes)
        right = counts.diagonal()
        true = counts.sum(1)
        predicted = counts.sum(0)
        iou = right / (true + predicted - right)
        accuracy = right / true
        metrics = {
            "mIoU": iou.nanmean(),
            "mAcc": accuracy.nanmean(),
            "aAcc": right.sum() / true.sum(),
        }
        names = getattr(dataset, "classes", range(self.classes))
        for name, own_iou, own_accuracy in zip(names, iou, accuracy, strict=False):
            metrics |= {f"IoU/{name}": own_iou, f"Acc/{name}": own_accuracy}
        return {name: float(value) for name, value in metrics.items()}
