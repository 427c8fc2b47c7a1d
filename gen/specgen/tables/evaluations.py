"""The scores that a work folder holds."""

import math
import re
from collections.abc import Mapping
from typing import Any

from specgen.runs.folders import WorkFolder
from specgen.runs.plain_logs import after_damage, mapping_in, without_repeats

Scores = dict[str, float]
NOT_SCORES = frozenset({"epoch", "iter", "step", "lr"})  # in a line of the log


def numbers_in(record: Mapping[str, Any]) -> Scores:
    return {k: float(v) for k, v in record.items() if type(v) in (int, float)}


def last_scores(folder: WorkFolder) -> Scores:
    return numbers_in(mapping_in(folder.read("metrics.json")))


def watched_metric(folder: WorkFolder) -> tuple[str, str] | None:
    """The one that picks `best.pth`, and its rule."""
    start = folder.starts[-1] if folder.starts else {}
    if best := start.get("best"):
        return best[0], best[1]
    if "settings" in start or folder.plain_ending:
        return None
    # The runs of earlier releases have it in their log alone.
    pattern = rb"val best (.+) so far: \S+ \((greater|less) is better\)"
    found = re.findall(pattern, folder.read("train.log"))
    return (
        (found[-1][0].decode(errors="replace"), found[-1][1].decode())
        if found
        else None
    )


def logged_scores(folder: WorkFolder) -> list[Scores]:
    """Each evaluation. The far more lines of training are not parsed."""
    log = folder.read("train.log.json")
    lines = re.findall(rb'\{"mode": "(?:val|start)"[^\n]*', log)
    records = without_repeats(
        filter(None, (mapping_in(after_damage(line)) for line in lines))
    )
    return [
        {k: v for k, v in numbers_in(record).items() if k not in NOT_SCORES}
        for record in records
    ]


def best_scores(evaluations: list[Scores], metric: str, rule: str) -> Scores:
    """All of one evaluation. As for `best.pth`, a tie keeps the earlier."""
    usable = [s for s in evaluations if math.isfinite(s.get(metric, math.nan))]
    pick = max if rule == "greater" else min
    return pick(usable, key=lambda scores: scores[metric], default={})
