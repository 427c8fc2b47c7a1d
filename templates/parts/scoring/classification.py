"""Scoring classes."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from parts.scoring.ranks import Gather, alone


def true_classes(targets: Tensor, scores: Tensor, ignored: int = -100) -> Tensor:
    """A label for each row of `scores`, from labels, or from rows that add up to 1."""
    if scores.dim() != 2 or scores.shape[1] == 1 or scores.isnan().any():
        found = "NaN" if scores.isnan().any() else scores.shape
        raise ValueError(f"Expected a score per class, but got {found}.")
    if targets.shape == scores.shape:
        if ((targets.double().sum(1) - 1).abs() > 0.02).any():
            remedy = "set `eval.type: multilabel`"
            raise ValueError(f"A sample has several classes, or none: {remedy}.")
        targets = targets.double().argmax(1)
    labels = targets.flatten().long()
    is_class = (labels >= 0) & (labels < scores.shape[1]) | (labels == ignored)
    is_whole = labels == targets.flatten()
    if len(labels) != len(scores) or not (is_class & is_whole).all():
        expected = f"a label from 0 to {scores.shape[1] - 1} for each sample"
        raise ValueError(f"`eval.type` takes {expected}, but got {targets}.")
    return labels


def top1_hits(scores: Tensor, targets: Tensor, ignored: int = -100) -> list[bool]:
    """Whether each sample's class has the highest score. The loss ignores one label."""
    labels = true_classes(targets, scores, ignored)
    return (scores.argmax(1) == labels)[labels != ignored].tolist()


def as_batch(entries: Any) -> Tensor:
    if isinstance(entries, Tensor):
        return entries
    return torch.stack([torch.as_tensor(entry) for entry in entries])


def chosen_class(scores: Any) -> int:
    """From a score or a share for each class, or from a label."""
    scores = torch.as_tensor(scores).squeeze()
    if scores.dim() > 1 or (scores.dim() == 0 and scores % 1):
        raise ValueError(f"Expected a score per class, but got {scores.shape}.")
    return int(scores.argmax() if scores.dim() else scores)


def ranked_classes(
    predictions: Any, targets: Any, ignored: int
) -> tuple[Tensor, Tensor]:
    """For the samples that count: the classes from the best on, and the true one."""
    scores = as_batch(predictions).cpu()
    truth = as_batch(targets).cpu()
    if scores.dim() == 1 and not scores.is_floating_point():  # predicted labels
        ranked = scores.long()[:, None]
        classes = max(2, int(truth.max()) + 1)
        if truth.dim() == 2 and truth.shape[1] > 1:
            classes = truth.shape[1]
        labels = true_classes(
            truth, torch.zeros(1).expand(len(scores), classes), ignored
        )
    else:
        labels = true_classes(truth, scores, ignored)
        ranked = scores.argsort(dim=1, descending=True, stable=True)
    return ranked[labels != ignored], labels[labels != ignored]


class Hits:
    """Counts the samples whose class is among their k highest scores."""

    def __init__(self, topk: Sequence[int], ignored: int) -> None:
        self.topk = topk
        self.ignored = ignored
        self.counts = Counter[str]()

    def add(self, predictions: Any, targets: Any) -> None:
        ranked, labels = ranked_classes(predictions, targets, self.ignored)
        hits = ranked == labels[:, None]
        if ranked.shape[1] == 1 and max(self.topk) > 1:
            raise ValueError("`eval.topk` needs a score per class, and not labels.")
        self.counts.update({f"top{k}": int(hits[:, :k].sum()) for k in self.topk})
        self.counts["samples"] += len(hits)

    def result(self, gather: Gather = alone) -> dict[str, float]:
        counts = sum(gather(self.counts), Counter[str]())
        samples = counts["samples"]
        return {f"top{k}": counts[f"top{k}"] / samples for k in self.topk if samples}


def class_record(index: int, scores: Any) -> dict[str, Any]:
    scores = torch.as_tensor(scores)
    label = int(scores.argmax() if scores.dim() else scores)
    return {"index": index, "label": label, "scores": scores.tolist()}
