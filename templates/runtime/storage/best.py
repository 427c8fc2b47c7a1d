"""Watching a metric, for the best checkpoint and for early stopping."""

import math
import sys
from collections.abc import Mapping
from dataclasses import dataclass

from runtime.core.names import State
from runtime.slots import has


@dataclass
class Best:
    """The best value of a metric so far. A tie keeps the older one."""

    metric: str
    rule: str
    if has.early_stopping:
        min_delta: float = 0.0
    score: float | None = None
    waited: int = 0  # evaluations since the last improvement

    def improves(self, metrics: Mapping[str, float]) -> bool:
        if self.metric not in metrics:
            sys.exit(f"Evaluation gives no `{self.metric}`, only {list(metrics)}.")
        value, sign = metrics[self.metric], 1 if self.rule == "greater" else -1
        gain = math.inf if self.score is None else sign * (value - self.score)
        if math.isfinite(value) and gain > (
            self.min_delta if has.early_stopping else 0
        ):
            self.score, self.waited = value, 0
        else:
            self.waited += 1
        return self.waited == 0

    def state(self) -> State:
        return {"metric": self.metric, "score": self.score, "waited": self.waited}

    def restore(self, saved: State) -> None:
        if saved.get("metric") == self.metric:
            vars(self).update(saved)
