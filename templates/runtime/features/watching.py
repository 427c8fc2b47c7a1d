"""Watching the scores of evaluations"""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from parts.scoring.best import Best
from runtime.core.names import log
from runtime.core.progress import Progress


@dataclass
class BestScore(Best):
    """A score counts only on the same data, and by the same measure."""

    data_keys: Sequence[str] = ()  # whatever else decides the validation data

    def is_outdated_by(self, key: str) -> bool:
        is_timing = key.startswith(("eval.every", "eval.start", "eval.dynamic"))
        is_measure = key.startswith("eval.") and not is_timing
        is_data = (
            key.endswith(("data.val", "data.val_collate")) or key in self.data_keys
        )
        return is_measure or is_data


def announce_best(best: Best) -> None:
    log.info(f"val best {best.metric} so far: {best.score:.4g} ({best.rule} is better)")


def stop_if_stalled(
    stalling: Best, metrics: Mapping[str, float], patience: int, progress: Progress
) -> None:
    if not stalling.improves(metrics) and stalling.waited >= patience:
        stalled = f"{stalling.metric} has not improved in {stalling.waited} evaluations"
        log.info(f"val {stalled}: stopping early.")
        progress.end_early()


def note_scores(progress: Progress, metrics: Mapping[str, float], *names: str) -> None:
    """Those that `policy: plateau` watches."""
    if missing := [name for name in names if name not in metrics]:
        sys.exit(f"`plateau` watches {missing}, but evaluation gives {list(metrics)}.")
    scores = {name: (*progress.scores.get(name, ()), metrics[name]) for name in names}
    progress.scores = scores
