"""Scoring classes."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from runtime.core.world import world
from runtime.slots import spec


def top1_hits(scores: Tensor, targets: Tensor) -> list[bool]:
    """Whether each sample's class has the highest score, but for ignored samples."""
    if scores.dim() != 2 or scores.shape[1] == 1:
        raise ValueError(f"Expected a score per class, but got {scores.shape}.")
    labels = (
        targets.argmax(1)
        if targets.shape == scores.shape
        else targets.view(len(scores))
    )
    return (scores.argmax(1) == labels)[labels != spec.ignored_label].tolist()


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

    def __init__(self, topk: Sequence[int]) -> None:
        self.topk, self.counts = topk, Counter[str]()

    def add(self, predictions: Any, targets: Any) -> None:
        ranked, labels = as_batch(predictions), as_batch(targets)
        if ranked.dim() == 2 and ranked.shape[1] > 1:
            labels = labels.argmax(1) if labels.shape == ranked.shape else labels
            ranked = ranked.argsort(dim=1, descending=True, stable=True)
        elif ranked.dim() != 1 or ranked.is_floating_point():
            raise ValueError(f"Expected a score per class, but got {ranked.shape}.")
        hits = ranked.view(len(ranked), -1).cpu() == labels.view(len(ranked), 1).cpu()
        hits = hits[labels.view(len(ranked)).cpu() != spec.ignored_label]
        self.counts.update({f"top{k}": int(hits[:, :k].sum()) for k in self.topk})
        self.counts["samples"] += len(hits)

    def result(self) -> dict[str, float]:
        counts = sum(world.gather(self.counts), Counter[str]())
        samples = counts["samples"]
        return {f"top{k}": counts[f"top{k}"] / samples for k in self.topk if samples}


def class_record(index: int, scores: Any) -> dict[str, Any]:
    scores = torch.as_tensor(scores)
    label = int(scores.argmax() if scores.dim() else scores)
    return {"index": index, "label": label, "scores": scores.tolist()}
