"""Writing down the result of an evaluation."""

import logging
import math
from collections.abc import Mapping
from pathlib import Path

from runtime.errors import log
from runtime.files import write_json, write_status
from runtime.history import History, describe
from runtime.world import world


def log_evaluations(path: Path) -> None:
    handler = logging.FileHandler(path, encoding="utf-8", delay=True)
    handler.addFilter(lambda record: record.getMessage().startswith("val "))
    log.addHandler(handler)


def write_metrics(
    folder: Path, metrics: Mapping[str, float]
) -> tuple[dict[str, float], str]:
    """Write the metrics that have a value, and return them with a line of the main ones."""
    numbers = {name: value for name, value in metrics.items() if math.isfinite(value)}
    world.on_main(lambda: write_json(folder / "metrics.json", numbers))
    return numbers, describe({k: v for k, v in metrics.items() if "/" not in k})


def record_evaluation(history: History, metrics: Mapping[str, float]) -> None:
    numbers, text = write_metrics(history.folder, metrics)
    history.record("val", {"lr": history.rates["lr"]} | numbers, text)


def report_test(folder: Path, metrics: Mapping[str, float]) -> None:
    log.info(f"test {write_metrics(folder, metrics)[1]}  (written to {folder})")
    write_status(folder, "finished")


def log_table(heading: str, metrics: Mapping[str, float]) -> None:
    """Lay out the metrics whose names have the form `column/row`."""
    cells = [name.split("/", 1) for name in metrics if "/" in name]
    columns, rows = (
        list(dict.fromkeys(cell[axis] for cell in cells)) for axis in (0, 1)
    )
    width = max(map(len, [heading, *rows]))
    log.info(f"val {heading:{width}}" + "".join(f"{column:>13}" for column in columns))
    for row in rows:
        values = [metrics.get(f"{column}/{row}", math.nan) for column in columns]
        texts = [f"{v:13}" if isinstance(v, int) else f"{v:13.4f}" for v in values]
        log.info(f"val {row:{width}}" + "".join(texts))
