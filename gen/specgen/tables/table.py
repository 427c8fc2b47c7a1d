"""A table of results, before it has a format."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Score:
    """`std` is the sample standard deviation, which one run does not have."""

    mean: float
    std: float | None


@dataclass(frozen=True)
class Row:
    """`values` has those of the table's `columns` that its script has."""

    experiment: str
    values: dict[str, Any]
    scores: dict[str, Score]
    runs: list[Path]
    seeds: list[int | None]
    is_best: bool = False

    @property
    def n(self) -> int:
        return len(self.runs)


@dataclass(frozen=True)
class LeftOut:
    path: Path
    reason: str


@dataclass(frozen=True)
class Table:
    """The first of `metrics` picks the best row and evaluation, by `rule`."""

    rows: list[Row]
    columns: list[str]  # the vars, settings and modules that differ
    metrics: list[str]
    evaluation: str
    rule: str | None
    left_out: list[LeftOut]
    warnings: list[str]
    over: tuple[str, ...] = ()  # the vars that are averaged over, beside the seed
