"""Watching a metric, for the best checkpoint and for early stopping."""

import math
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any


@dataclass
class Best:
    """The best value of a metric so far. A tie keeps the older one."""

    metric: str
    rule: str
    min_delta: float = 0.0
    score: float | None = None
    waited: int = 0  # evaluations since the last improvement

    def improves(self, metrics: Mapping[str, float]) -> bool:
        if self.metric not in metrics:
            sys.exit(f"Evaluation gives no `{self.metric}`, only {list(metrics)}.")
        value = metrics[self.metric]
        sign = 1 if self.rule == "greater" else -1
        is_better = self.score is None or sign * (value - self.score) > self.min_delta
        self.waited += 1
        if is_better and math.isfinite(value):
            self.score = value
            self.waited = 0
        return self.waited == 0

    def state_dict(self) -> dict[str, Any]:
        return {"metric": self.metric, "score": self.score, "waited": self.waited}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if state.get("metric") == self.metric:
            self.score = state["score"]
            self.waited = state["waited"]
