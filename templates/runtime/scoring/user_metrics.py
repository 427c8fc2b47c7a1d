"""Metrics that the user supplies: torchmetrics objects, functions and datasets."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from parts.base.devices import to_cpu
from parts.scoring.user_metrics import FedMetric, flattened, without_ignored
from runtime.core.world import gather_on_main, on_main
from runtime.folder.text_logs import describe
from runtime.scoring.reports import score_log


def named_numbers(result: Any, name: str) -> dict[str, float]:
    numbers = flattened(result, name)
    # An evaluation's own line leaves out the names with a `/`.
    if details := {key: value for key, value in numbers.items() if "/" in key}:
        score_log.info(describe(details))
    return numbers


def each_on_cpu(predictions: Any) -> list[Any]:
    # A row of a tensor would take the whole batch along when it is sent to rank 0.
    return [p.clone() if isinstance(p, Tensor) else p for p in to_cpu(predictions)]


class UserMetric:
    """Feeds a metric on rank 0 in the dataset's order, whatever the process count."""

    def __init__(self, metric: Any, name: str, ignored: int) -> None:
        self.metric = FedMetric(metric)
        self.name = name
        self.ignored = ignored

    def add(self, indices: Sequence[int], predictions: Any, targets: Any) -> None:
        own = without_ignored(predictions, targets, self.ignored)
        for batch in filter(None, gather_on_main(to_cpu(own) if indices else None)):
            self.metric.add(*batch)

    def result(self) -> dict[str, float]:
        return dict(on_main(lambda: named_numbers(self.metric.compute(), self.name)))
