"""The scores that `policy: plateau` watches."""

import sys
from collections.abc import Mapping

from runtime.core.progress import Progress


def note_scores(progress: Progress, metrics: Mapping[str, float], *names: str) -> None:
    if missing := [name for name in names if name not in metrics]:
        sys.exit(f"`plateau` watches {missing}, but evaluation gives {list(metrics)}.")
    scores = {name: (*progress.scores.get(name, ()), metrics[name]) for name in names}
    progress.scores = scores
