"""Metrics that the user supplies: torchmetrics objects and functions."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn


def flattened(result: Any, name: str) -> dict[str, float]:
    """Flatten a metric's result. Entries that are not numbers are left out."""
    if hasattr(result, "tolist"):
        result = result.tolist()
    if isinstance(result, (list, tuple)):
        suffixes = [f"/{i}" for i in range(len(result))] if len(result) != 1 else [""]
        result = {name + end: item for end, item in zip(suffixes, result, strict=True)}
    if not isinstance(result, Mapping):
        return {name: float(result)} if isinstance(result, (int, float)) else {}
    numbers: dict[str, float] = {}
    for key, value in result.items():
        if isinstance(value, Mapping):
            value = {f"{key}/{inner}": item for inner, item in value.items()}
        numbers |= flattened(value, str(key))
    return numbers


class Pile:
    """Batches, end to end: one tensor where the samples have one shape, else a list."""

    def __init__(self) -> None:
        # Unlike a list of tensors, this need not be copied to be joined.
        self.memory = bytearray()
        self.form: Any = ()  # the type and the shape of the samples in `memory`
        self.others: list[Any] = []
        self.fields: dict[Any, Pile] = {}

    def add(self, batch: Any) -> None:
        if isinstance(batch, Mapping):
            for key, value in batch.items():
                self.fields.setdefault(key, Pile()).add(value)
            return
        is_dense = isinstance(batch, Tensor) and batch.layout == torch.strided
        form: Any = (batch.dtype, batch.shape[1:]) if is_dense and batch.numel() else ()
        if form and not self.others and self.form in (form, ()):
            flat = (
                batch.detach().reshape(-1).clone(memory_format=torch.contiguous_format)
            )
            self.memory += flat.view(torch.uint8).numpy().data
            self.form = form
        else:
            self.others.append(batch)

    def joined(self) -> Any:
        if self.fields:
            return {key: field.joined() for key, field in self.fields.items()}
        batches = self.others
        if self.form:
            dtype, shape = self.form
            batches = [
                torch.frombuffer(self.memory, dtype=dtype).view(-1, *shape),
                *batches,
            ]
        shapes = {b.shape[1:] if isinstance(b, Tensor) else None for b in batches}
        if None in shapes or len(shapes) > 1:
            return [entry for batch in batches for entry in batch]
        return torch.cat(batches) if batches[1:] else batches[0]


def without_ignored(
    predictions: Any, targets: Any, ignored: int
) -> tuple[Any, Any] | None:
    """The batch without the samples that the loss ignores, or None if none is left."""
    if targets is None:
        return None
    if isinstance(targets, Tensor) and isinstance(predictions, Tensor):
        is_label = targets.dim() == 1 and not targets.is_floating_point()
        if is_label and (targets.long() == ignored).any():
            kept = targets.long() != ignored
            return (predictions[kept], targets[kept]) if kept.any() else None
    return predictions, targets


class LogitsTogether:
    """Joins batches for a classification metric of torchmetrics.

    In each update it takes scores for probabilities if they all lie between 0 and 1,
    as a few logits may. So a batch waits for one that shows what the scores are.
    """

    def __init__(self, metric: Any) -> None:
        self.metric = metric
        self.held: list[tuple[Tensor, Tensor]] = []
        self.holds_logits = False

    def update(self, scores: Any, targets: Any) -> None:
        if not (torch.is_tensor(scores) and scores.is_floating_point()):
            self.metric.update(scores, targets)
            return
        are_logits = bool(((scores < 0) | (scores > 1)).any())
        fits = not self.held or self.held[0][0].shape[1:] == scores.shape[1:]
        if (are_logits and self.holds_logits) or not fits:
            self.hand_over()
        self.held.append((scores, targets))
        self.holds_logits |= are_logits

    def hand_over(self) -> None:
        if self.held:
            self.metric.update(*map(torch.cat, zip(*self.held, strict=True)))
        self.held = []
        self.holds_logits = False

    def compute(self) -> Any:
        self.hand_over()
        return self.metric.compute()


class FedMetric:
    """Feeds a torchmetrics object batch by batch, or a function all at once."""

    def __init__(self, metric: Any) -> None:
        self.metric = metric
        self.streams = hasattr(metric, "update") and hasattr(metric, "compute")
        self.predictions = Pile()
        self.targets = Pile()
        self.is_fed = False
        if self.streams:
            metric.reset()
        if isinstance(metric, nn.Module):
            # One rank sees every sample, so torchmetrics must not wait for the others.
            for module in metric.modules():
                vars(module)["distributed_available_fn"] = lambda: False
            kinds = [kind for each in metric.modules() for kind in type(each).__mro__]
            if any(
                k.__module__.startswith("torchmetrics.classification") for k in kinds
            ):
                self.metric = LogitsTogether(metric)

    def add(self, predictions: Any, targets: Any) -> None:
        self.is_fed = True
        if self.streams:
            self.metric.update(predictions, targets)
        else:
            self.predictions.add(predictions)
            self.targets.add(targets)

    def compute(self) -> Any:
        if not self.is_fed:
            return {}
        if self.streams:
            return self.metric.compute()
        return self.metric(self.predictions.joined(), self.targets.joined())
