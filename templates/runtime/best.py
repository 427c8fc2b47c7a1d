"""Watching a metric: the best checkpoint and early stopping."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from runtime.aliases import State
from runtime.errors import RunError, log
from runtime.progress import Progress
from runtime.run import Run


@dataclass
class Best:
    """The best value of a metric so far. A tie keeps the older one."""

    key: str
    metric: str
    rule: str
    min_delta: float = 0.0
    score: float | None = None
    waited: int = 0  # evaluations since the last improvement

    def improves(self, metrics: Mapping[str, float]) -> bool:
        if self.metric not in metrics:
            names = list(metrics)
            raise RunError(f"Evaluation gives no `{self.metric}`, only {names}.")
        value, sign = metrics[self.metric], 1 if self.rule == "greater" else -1
        gain = math.inf if self.score is None else sign * (value - self.score)
        if math.isfinite(value) and gain > self.min_delta:
            self.score, self.waited = value, 0
        else:
            self.waited += 1
        return self.waited == 0

    def save(self) -> State:
        state = {"metric": self.metric, "score": self.score, "waited": self.waited}
        return {self.key: state}

    def restore(self, checkpoint: State) -> None:
        if checkpoint.get(self.key, {}).get("metric") == self.metric:
            vars(self).update(checkpoint[self.key])


def save_best(run: Run, best: Best) -> None:
    log.info(f"val best {best.metric} so far: {best.score:.4g}")
    run.evaluation_owed = False
    run.checkpoints.write(run.checkpoints.folder / "best.pth", run.state(), [])


def stop_if_stalled(
    watched: Best, metrics: Mapping[str, float], patience: int, progress: Progress
) -> None:
    if not watched.improves(metrics) and watched.waited >= patience:
        stalled = f"{watched.metric} has not improved in {patience} evaluations"
        log.info(f"val {stalled}: stopping early.")
        progress.ended_early = True
