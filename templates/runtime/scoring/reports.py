"""Writing down the result of an evaluation."""

import math
import shutil
from collections.abc import Mapping
from pathlib import Path

from runtime.core.names import log

score_log = log.getChild("scores")


def remove_earlier_outputs(folder: Path, are_numbered: bool = True) -> None:
    """The files of another test must not pass for this one's."""
    (folder / "predictions.json").unlink(missing_ok=True)
    for name in ("images", "arrays"):
        if are_numbered:
            for path in folder.glob(f"{name}/{'[0-9]' * 6}*"):
                path.unlink()
        else:
            shutil.rmtree(folder / name, ignore_errors=True)


def log_table(convention: str, heading: str, metrics: Mapping[str, float]) -> None:
    """Lay out the metrics whose names have the form `column/row`."""
    cells = [name.split("/", 1) for name in metrics if "/" in name]
    columns = dict.fromkeys(column for column, _ in cells)
    rows = dict.fromkeys(row for _, row in cells)
    width = max(map(len, [heading, *rows]))
    score_log.info(convention)
    score_log.info(f"{heading:{width}}" + "".join(f"{name:>13}" for name in columns))
    for row in rows:
        values = [metrics.get(f"{column}/{row}", math.nan) for column in columns]
        texts = [f"{v:13}" if isinstance(v, int) else f"{v:13.4f}" for v in values]
        score_log.info(f"{row:{width}}" + "".join(texts).replace("nan", "  -"))
