"""Metrics that the user supplies: torchmetrics objects, functions and datasets."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from runtime.core.devices import to_cpu
from runtime.core.world import gather_on_main, on_main
from runtime.scoring.reports import score_log
from runtime.slots import spec
from runtime.storage.log_files import describe


def flattened(result: Any, name: str) -> dict[str, float]:
    """Flatten a metric's result. Entries that are not numbers are left out."""
    result = result.tolist() if hasattr(result, "tolist") else result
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


def named_numbers(result: Any, name: str) -> dict[str, float]:
    numbers = flattened(result, name)
    # An evaluation's own line leaves out the names with a `/`.
    if details := {key: value for key, value in numbers.items() if "/" in key}:
        score_log.info(describe(details))
    return numbers


def each_on_cpu(predictions: Any) -> list[Any]:
    # A row of a tensor would take the whole batch along when it is sent to rank 0.
    return [p.clone() if isinstance(p, Tensor) else p for p in to_cpu(predictions)]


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


class UserMetric:
    """Feeds a metric on rank 0 in the dataset's order, whatever the process count."""

    def __init__(self, metric: Any, name: str) -> None:
        self.metric, self.name = metric, name
        self.streams = hasattr(metric, "update") and hasattr(metric, "compute")
        self.predictions, self.targets = Pile(), Pile()
        self.fed = False
        if self.streams:
            metric.reset()
        # Rank 0 sees every sample, so torchmetrics must not wait for the others.
        for module in metric.modules() if isinstance(metric, nn.Module) else ():
            vars(module)["distributed_available_fn"] = lambda: False

    def add(self, indices: range, predictions: Any, targets: Any) -> None:
        counts = indices and targets is not None
        if isinstance(targets, Tensor) and isinstance(predictions, Tensor):
            is_label = targets.dim() == 1 and not targets.is_floating_point()
            if is_label and not (kept := targets != spec.ignored_label).all():
                predictions, targets = predictions[kept], targets[kept]
                counts = counts and len(targets) > 0
        own = to_cpu((predictions, targets)) if counts else None
        for batch in filter(None, gather_on_main(own)):
            self.fed = True
            if self.streams:
                self.metric.update(*batch)
            else:
                self.predictions.add(batch[0])
                self.targets.add(batch[1])

    def compute(self) -> dict[str, float]:
        if not self.fed:
            return {}
        if self.streams:
            return named_numbers(self.metric.compute(), self.name)
        predictions, targets = self.predictions.joined(), self.targets.joined()
        return named_numbers(self.metric(predictions, targets), self.name)

    def result(self) -> dict[str, float]:
        return dict(on_main(self.compute))
