"""Writing down the result of an evaluation."""

import logging
import math
from collections.abc import Mapping
from pathlib import Path

from runtime.errors import log
from runtime.files import write_json, write_status
from runtime.history import History, describe
from runtime.world import world

score_log = log.getChild("scores")


def log_evaluations(path: Path) -> None:
    handler = logging.FileHandler(path, encoding="utf-8", delay=True)
    # It takes the tables of scores, and the lines that `History` starts with "val".
    handler.addFilter(lambda r: r.name != log.name or r.getMessage()[:4] == "val ")
    log.addHandler(handler)


def write_metrics(
    folder: Path, metrics: Mapping[str, float]
) -> tuple[dict[str, float], str]:
    """Write and return the metrics that have a value, with a line of the main ones."""
    numbers = {name: value for name, value in metrics.items() if math.isfinite(value)}
    world.on_main(lambda: write_json(folder / "metrics.json", numbers))
    return numbers, describe({k: v for k, v in numbers.items() if "/" not in k})


def record_evaluation(history: History, metrics: Mapping[str, float]) -> None:
    numbers, text = write_metrics(history.folder, metrics)
    history.record("val", {"lr": history.rates["lr"]} | numbers, text)


def remove_earlier_outputs(folder: Path) -> None:
    """The files of another test must not pass for this one's."""
    for name in ("images", "arrays"):
        for path in folder.glob(f"{name}/{'[0-9]' * 6}*"):
            path.unlink()


def report_test(folder: Path, metrics: Mapping[str, float]) -> None:
    log.info(f"test {write_metrics(folder, metrics)[1]}  (written to {folder})")
    write_status(folder, "finished")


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
