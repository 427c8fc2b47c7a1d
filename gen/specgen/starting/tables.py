"""A CSV file that lists images and their labels."""

import csv
import itertools
import re
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from specgen.starting.survey import (
    Dataset,
    Survey,
    by_role,
    entries,
    files_near,
    is_image,
    refusal,
    role_of,
    subfolders,
)

LABEL = re.compile(
    r"(?i)(labels?|class(es)?|categor(y|ies)|target|tags?|choice|diagnosis|y)([ _]?(id|name))?"
)
GROUP = re.compile(r"(?i)(patient|subject|case|study|scene|video|group|site)([ _]?id)?")
FLAGS = frozenset({"0", "1", "0.0", "1.0", "true", "false", "yes", "no"})
NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?")
MOST_NUMBERED_CLASSES = 20  # More numbers, with gaps between them, are measures.


@dataclass(frozen=True)
class Table:
    file: Path
    root: Path  # of its images
    image: str
    columns: dict[str, list[str]]


@cache
def image_names(folder: Path) -> frozenset[str]:
    images = list(filter(is_image, entries(folder)))
    return frozenset(name.casefold() for p in images for name in (p.name, p.stem))


def is_listed_image(cell: str, root: Path) -> bool:
    folder, _, name = cell.replace("\\", "/").rpartition("/")
    if not name or not cell.isprintable() or len(cell.encode()) > 250:
        return False
    is_upload = folder.startswith("/data/upload/")  # as Label Studio names it
    return name.casefold() in image_names(root if is_upload else root / folder)


def rows_of(file: Path, delimiter: str, count: int | None = None) -> list[list[str]]:
    with file.open(encoding="utf-8-sig", newline="") as text:
        rows = csv.reader(text, delimiter=delimiter, skipinitialspace=True)
        stripped = ([cell.strip() for cell in row] for row in rows)
        return list(itertools.islice(filter(any, stripped), count))


def image_roots(file: Path) -> list[Path]:
    """Those whose names have the file's role come first, as `train_images` may."""
    home = file.parent
    inner = [*subfolders(home), *(b for a in subfolders(home) for b in subfolders(a))]
    role = role_of(file, home) or "train"
    return [home, *sorted(inner, key=lambda p: role_of(p, home) != role), home.parent]


def read_table(file: Path) -> Table | None:
    """The header is the row above the first that names an image."""
    for root, delimiter in itertools.product(image_roots(file), ",;\t|"):
        first_rows = rows_of(file, delimiter, 40)
        for above, (header, row) in enumerate(itertools.pairwise(first_rows)):
            named = [p for p, cell in enumerate(row) if is_listed_image(cell, root)]
            if not named or len(header) < max(len(row), 2):
                continue
            if is_listed_image(header[named[0]], root):
                hint = "add a first line such as `image,label`"
                raise refusal(f"`{file}` has no header", hint)
            rows = rows_of(file, delimiter)[above + 1 :]
            cells = itertools.zip_longest(*rows, fillvalue="")
            columns = {n: list(own) for n, own in zip(header, cells, strict=False) if n}
            image = max(named, key=lambda place: is_image(Path(row[place])))
            return Table(file, root, header[image], columns)
    return None


def label_columns(table: Table) -> list[str]:
    others = [n for n in table.columns if n != table.image and not GROUP.fullmatch(n)]
    if named := [name for name in others if LABEL.fullmatch(name)]:
        return named[:1]
    flags = [n for n in others if {cell.lower() for cell in table.columns[n]} <= FLAGS]
    if flags or len(others) < 2:
        return flags or others
    hint = "call the column of the labels `label`"
    raise refusal(f"any of {others} may be the labels in `{table.file}`", hint)


def separator_in(name: str, cells: list[str]) -> str:
    """Tags repeat more than their combinations do. A space may also be part of a name."""
    whole = set(cells)
    for separator in "|;, ":
        tags = {tag.strip() for cell in whole for tag in cell.split(separator)} - {""}
        is_plural = name.lower().endswith("s") and tags & whole
        is_likely = separator in "|;" or len(tags) < len(whole) or is_plural
        if is_likely and any(separator in cell for cell in whole):
            return separator
    return ""


def one_column(name: str, cells: list[str]) -> tuple[str, list[str], Dataset]:
    """The task, the names of the outputs, and the dataset's keys that tell of those."""
    distinct = set(cells) - {""}
    if distinct and all(map(NUMBER.fullmatch, distinct)):
        numbers = sorted({float(cell.replace(",", ".")) for cell in distinct})
        has_gaps = numbers[-1] - numbers[0] + 1 != len(numbers) or numbers[0] > 1
        is_many = len(numbers) > MOST_NUMBERED_CLASSES and has_gaps
        if is_many or any(number % 1 for number in numbers):
            return "regression", [name], {}
        classes = [str(int(number)) for number in numbers]
        return "accuracy", classes, {"classes": classes}
    if separator := separator_in(name, cells):
        tags = {tag.strip() for cell in distinct for tag in cell.split(separator)}
        classes = one_spelling_each(tags - {""})
        return "multilabel", classes, {"separator": separator, "classes": classes}
    classes = one_spelling_each(distinct)
    return "accuracy", classes, {"classes": classes}


def one_spelling_each(names: set[str]) -> list[str]:
    """Single letters aside, names that differ only in their case are one class."""
    spellings = {n.casefold() if len(n) > 1 else n: n for n in sorted(names)}
    return [spellings[key] for key in sorted(spellings)]


def survey_tables(path: Path) -> Survey | None:
    is_table = path.suffix.lower() in (".csv", ".tsv")
    files = [path] if is_table else files_near(path, ".csv", ".tsv", depth=1)
    read = (read_table(file) for file in files if "submission" not in file.name.lower())
    tables = {table.file: table for table in read if table}
    chosen = by_role(list(tables), path.parent if is_table else path)
    train = tables[chosen["train"]] if chosen else None
    if not train or not (labels := label_columns(train)):
        return None
    labelled = {
        role: tables[file]
        for role, file in chosen.items()
        if set(labels) <= tables[file].columns.keys()
    }
    if labels[1:]:
        rows = zip(*(train.columns[name] for name in labels), strict=True)
        is_one_hot = all(sum(c.lower()[0] in "1ty" for c in row) == 1 for row in rows)
        task = "accuracy" if is_one_hot else "multilabel"
        outputs = labels
        keys: Dataset = {"label": labels}
    else:
        task, outputs, keys = one_column(labels[0], train.columns[labels[0]])
        keys = {"label": labels[0]} | keys
    datasets = {
        role: {"type": "csv", "file": t.file, "root": t.root, "image": t.image} | keys
        for role, t in labelled.items()
    }
    return Survey(
        task,
        f"a table with the images in `{train.image}` and the labels in {labels}",
        datasets,
        outputs,
        [train.root / cell for cell in train.columns[train.image]],
        group=next(filter(GROUP.fullmatch, train.columns), ""),
    )
