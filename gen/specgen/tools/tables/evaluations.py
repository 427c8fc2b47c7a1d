"""The scores that a work folder holds."""

import math
import re
from collections.abc import Iterator, Mapping
from typing import Any

from specgen.tools.runs.folders import WorkFolder, mapping_in

Scores = dict[str, float]
NOT_SCORES = frozenset({"epoch", "iter", "step", "lr"})  # in a line of the log


def numbers_in(record: Mapping[str, Any]) -> Scores:
    return {k: float(v) for k, v in record.items() if type(v) in (int, float)}


def last_scores(folder: WorkFolder) -> Scores:
    return numbers_in(mapping_in(folder.read("metrics.json")))


def watched_metric(folder: WorkFolder) -> str | None:
    """The one that picks `best.pth`."""
    names = re.findall(rb"val best (.+) so far: ", folder.read("train.log"))
    return names[-1].decode(errors="replace") if names else None


def logged_scores(folder: WorkFolder) -> Iterator[Scores]:
    """Each evaluation. The far more lines of training are not parsed."""
    log, end = folder.read("train.log.json") + b"\n", 0
    while (found := log.find(b'"val"', end)) >= 0:
        start, end = log.rfind(b"\n", 0, found) + 1, log.find(b"\n", found)
        record = mapping_in(log[start:end])
        if record.get("mode") == "val":
            yield {k: v for k, v in numbers_in(record).items() if k not in NOT_SCORES}


def best_scores(evaluations: list[Scores], metric: str, rule: str) -> Scores:
    """All of one evaluation. As for `best.pth`, a tie keeps the earlier."""
    usable = [s for s in evaluations if math.isfinite(s.get(metric, math.nan))]
    pick = max if rule == "greater" else min
    return pick(usable, key=lambda scores: scores[metric], default={})
