"""Scoring classes."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from parts.scoring.ranks import Gather, alone


def top1_hits(scores: Tensor, targets: Tensor, ignored: int = -100) -> list[bool]:
    """Whether each sample's class has the highest score. The loss ignores one label."""
    if scores.dim() != 2 or scores.shape[1] == 1:
        raise ValueError(f"Expected a score per class, but got {scores.shape}.")
    if targets.shape == scores.shape:
        targets = targets.argmax(1)
    labels = targets.view(len(scores))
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


class Hits:
    """Counts the samples whose class is among their k highest scores."""

    def __init__(self, topk: Sequence[int], ignored: int) -> None:
        self.topk = topk
        self.ignored = ignored
        self.counts = Counter[str]()

    def add(self, predictions: Any, targets: Any) -> None:
        ranked = as_batch(predictions)
        labels = as_batch(targets)
        if ranked.dim() == 2 and ranked.shape[1] > 1:
            if labels.shape == ranked.shape:
                labels = labels.argmax(1)
            ranked = ranked.argsort(dim=1, descending=True, stable=True)
        elif ranked.dim() != 1 or ranked.is_floating_point():
            raise ValueError(f"Expected a score per class, but got {ranked.shape}.")
        labels = labels.view(len(ranked)).cpu()
        hits = ranked.view(len(ranked), -1).cpu() == labels[:, None]
        hits = hits[labels != self.ignored]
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
