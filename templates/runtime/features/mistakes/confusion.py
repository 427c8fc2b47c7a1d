"""The confusion matrix, and precision and recall by class."""

import csv
import io
import math
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from parts.scoring.classification import ranked_classes
from parts.scoring.detections import Record
from runtime.core.world import world
from runtime.features.mistakes.matching import paired_boxes, paired_labels
from runtime.folder.files import write_bytes, write_file
from runtime.scoring.reports import log_table, score_log


class ClassPairs:
    """Samples by true and predicted class."""

    def __init__(self, ignored: int) -> None:
        self.ignored = ignored
        self.counts = Counter[tuple[int, int]]()

    def add(self, predictions: Any, targets: Any) -> None:
        ranked, labels = ranked_classes(predictions, targets, self.ignored)
        self.counts.update(zip(labels.tolist(), ranked[:, 0].tolist(), strict=True))

    def total(self) -> Counter[tuple[int, int]]:
        return sum(world.gather(self.counts), Counter())


def pixel_pairs(pixels: Any) -> Counter[tuple[int, int]]:
    cells = enumerate(sum(world.gather(pixels.counts)).tolist())  # type: ignore[union-attr]
    return Counter({divmod(cell, pixels.classes): n for cell, n in cells if n})


def box_pairs(
    records: Sequence[Record], min_score: float, least_overlap: float
) -> Counter[tuple[int, int]]:
    return Counter(
        paired_labels(record, pair)
        for record in records
        if "true_boxes" in record
        for pair in paired_boxes(record, min_score, least_overlap)
    )


def axis_strip(title: str, names: Sequence[str], side: int, length: int) -> Image.Image:
    """A title, and beside it a name for each `side` pixels. The columns' is turned later."""
    font = ImageFont.load_default(13)
    width = int(max(map(font.getlength, names), default=0)) + 36
    strip = Image.new("RGB", (length, width), "white")
    middle = 12 if title == "true" else width - 12
    angle = 90 if title == "true" else -90
    ImageDraw.Draw(strip).text((length / 2, middle), title, "black", font, "mm")
    strip = strip.rotate(angle, expand=True)
    for place, name in enumerate(names):
        spot = (width - 6, side * (place + 0.5))
        ImageDraw.Draw(strip).text(spot, name, "black", font, "rm")
    return strip


def draw_matrix(matrix: Any, names: Sequence[str]) -> Image.Image:
    """The darker a cell, the greater its share of its row. Many classes get no text."""
    shown = names if len(names) <= 40 else []
    side = max(48, 9 * len(str(matrix.max()))) if shown else math.ceil(800 / len(names))
    depths = np.sqrt(matrix / matrix.sum(1, keepdims=True).clip(1))
    colours = (255 - depths[..., None] * np.array([245, 190, 110])).astype(np.uint8)
    cells = Image.fromarray(colours.repeat(side, 0).repeat(side, 1))
    pen = ImageDraw.Draw(cells)
    font = ImageFont.load_default(13)
    numbered: Any = np.argwhere(matrix) if shown else []
    for row, column in numbered:
        ink = "white" if depths[row, column] > 0.6 else "black"
        middle = (side * (column + 0.5), side * (row + 0.5))
        pen.text(middle, str(matrix[row, column]), ink, font, "mm")
    rows, columns = (
        axis_strip(t, shown, side, cells.width) for t in ("true", "predicted")
    )
    picture = Image.new("RGB", (rows.width + cells.width,) * 2, "white")
    picture.paste(rows)
    picture.paste(cells, (rows.width, 0))
    picture.paste(columns.rotate(90, expand=True), (rows.width, cells.height))
    return picture


def write_matrix(matrix: Any, names: Sequence[str], folder: Path) -> None:
    rows = [[name, *map(str, row)] for name, row in zip(names, matrix, strict=True)]
    rows = [["true/predicted", *names], *rows]
    table = io.StringIO()
    csv.writer(table).writerows(rows)
    write_bytes(folder / "confusion.csv", table.getvalue().encode())
    picture = draw_matrix(matrix, names)
    write_file(folder / "confusion.png", lambda file: picture.save(file, "PNG"))
    if len(names) > 20:
        return
    widths = [max(map(len, column)) + 2 for column in zip(*rows, strict=True)]
    for row in rows:
        cells = "".join(map(str.rjust, row[1:], widths[1:]))
        score_log.info(row[0].ljust(widths[0]) + cells)


def score_confusion(
    pairs: Counter[Any],
    classes: Sequence[str],
    folder: Path,
    ignored: Sequence[int] = (),
    of_boxes: bool = False,
) -> dict[str, float]:
    """As scikit-learn's figures: over the classes that occur, with 0 for 0 / 0."""
    if not pairs:
        return {}
    if (lowest := min(map(min, pairs))) < 0:
        raise ValueError(f"`confusion` counts labels from 0, but got {lowest}.")
    count = max(len(classes), max(map(max, pairs)) + 1)
    names = [*classes, *map(str, range(len(classes), count))]
    names = [f"{n} ({i})" if names.count(n) > 1 else n for i, n in enumerate(names)]
    matrix = np.zeros((count, count), int)
    for cell, samples in pairs.items():
        matrix[cell] = samples
    write_matrix(matrix, names, folder)
    right = matrix.diagonal()
    true = matrix.sum(1)
    predicted = matrix.sum(0)
    present = np.setdiff1d(np.flatnonzero(true + predicted), ignored)
    figures = {
        "precision": right / predicted.clip(1),
        "recall": right / true.clip(1),
        "f1": 2 * right / (true + predicted).clip(1),
    }
    if of_boxes:
        # The background is no class, and `voc` has a `recall` of its own.
        present = present[present > 0]
        figures = {f"box_{name}": values for name, values in figures.items()}
    metrics = {f"macro_{k}": float(v[present].mean()) for k, v in figures.items()}
    for name, values in figures.items():
        metrics |= {f"{name}/{names[i]}": float(values[i]) for i in present}
    log_table("Confusion: the matrix is in confusion.csv and .png", "class", metrics)
    return metrics
