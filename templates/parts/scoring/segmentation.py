"""Scoring label maps."""

import sys
from typing import Any

import torch
from torch import Tensor

from parts.base.warning import warn_once
from parts.datasets.labels import classes_of
from parts.scoring.ranks import Gather, alone


def label_map(prediction: Tensor) -> Tensor:
    """A class per pixel, from such a map, from scores by class, or from one logit."""
    if prediction.isnan().any():
        raise ValueError("Expected a score per class, but got NaN.")
    if prediction.dim() > 2 and len(prediction) > 1:
        return prediction.argmax(0)
    if prediction.is_floating_point():
        prediction = (prediction > 0).long()
    return prediction.reshape(prediction.shape[-2:])


def warn_of_sigmoid(prediction: Tensor) -> None:
    """Above 0 is the object, so a sigmoid's output would make it every pixel's class."""
    if not prediction.is_floating_point():
        return
    has_fractions = bool(prediction.frac().any())
    if has_fractions and prediction.min() >= 0 and prediction.max() <= 1:
        advice = "`miou` takes logits, so the model must not end in a sigmoid."
        warn_once(f"All outputs for an image lie between 0 and 1. {advice}")


class PixelCounts:
    """Pixels by true and predicted class."""

    def __init__(self, classes: int, ignore_index: int, ignored: int) -> None:
        self.classes = max(classes, 2)  # One logit tells two classes apart.
        self.ignore_index = ignore_index
        self.ignored = ignored  # by the loss
        self.counts = torch.zeros(self.classes**2, dtype=torch.long)
        self.has_left_out = False  # any pixel, for its `ignore_index`

    def add(self, predictions: Any, targets: Any) -> None:
        for prediction, target in zip(predictions, targets, strict=True):
            predicted = label_map(prediction)
            has_one_logit = prediction.numel() == predicted.numel()
            if has_one_logit and prediction.is_floating_point() and self.classes > 2:
                raise ValueError(
                    f"Expected a score per class, but got {prediction.shape}."
                )
            if has_one_logit:
                warn_of_sigmoid(prediction)
            target = torch.as_tensor(target, device=predicted.device)
            true = target.long()
            if (true != target).any():
                raise ValueError(
                    "`eval.type: miou` takes whole labels. Has a transform scaled the masks?"
                )
            if true.squeeze().shape != predicted.squeeze().shape:
                raise ValueError(
                    f"The output is {predicted.shape}, the target {true.shape}."
                )
            true = true.reshape(predicted.shape)
            counted = (true != self.ignore_index) & (true != self.ignored)
            self.has_left_out |= bool((true == self.ignore_index).any())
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
        if any(gather(self.has_left_out)) and not true[1:].any():
            sys.exit(
                f"The masks hold only 0 and {self.ignore_index}, which is `eval.ignore_index`. "
                "Give the objects the label 1; `type: masks` does with `values: [0, 255]`."
            )
        iou = right / (true + predicted - right)
        for label in {self.ignore_index, self.ignored} & set(range(self.classes)):
            iou[label] = torch.nan  # It is in no mean, though it may be predicted.
        accuracy = right / true
        dice = 2 * iou / (1 + iou)
        metrics = {
            "mIoU": iou.nanmean(),
            "mDice": dice.nanmean(),
            "mAcc": accuracy.nanmean(),
            "aAcc": right.sum() / true.sum(),
        }
        names = classes_of(dataset) or range(self.classes)
        for name, label in zip(names, range(self.classes), strict=False):
            metrics[f"IoU/{name}"] = iou[label]
            metrics[f"Dice/{name}"] = dice[label]
            metrics[f"Acc/{name}"] = accuracy[label]
        return {name: float(value) for name, value in metrics.items()}
