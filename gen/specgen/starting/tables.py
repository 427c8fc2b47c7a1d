"""A CSV file that lists images and their labels."""

import re
from pathlib import Path

from specgen.starting.survey import (
    Dataset,
    Survey,
    by_role,
    files_near,
    refusal,
    unused,
)
from specgen.starting.table_files import Table, read_table, split_by_column, text_of

LABEL = re.compile(
    r"(?i)(labels?|class(es)?|categor(y|ies)|target|tags?|choice|diagnosis|y)([ _]?(id|name))?"
)
GROUP = re.compile(r"(?i)(patient|subject|case|study|scene|video|group|site)([ _]?id)?")
BOX = re.compile(r"(?i)[xy]_?(min|max)|bbox(es)?|bbox_\w+|boxes")
FEWEST_GROUPS = 5  # to hold a fifth of them out
FLAGS = frozenset({"0", "1", "0.0", "1.0", "true", "false", "yes", "no"})
NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?")
MOST_NUMBERED_CLASSES = 20  # More numbers, with gaps between them, are measures.


def label_columns(table: Table) -> list[str]:
    if boxes := list(filter(BOX.fullmatch, table.columns)):
        hint = "export them as YOLO, COCO or VOC"
        raise refusal(f"`{table.file}` lists boxes, in {boxes}", hint)
    others = [n for n in table.columns if n != table.image and not GROUP.fullmatch(n)]
    if named := [name for name in others if LABEL.fullmatch(name)]:
        return named[:1]
    flags = [n for n in others if {cell.lower() for cell in table.columns[n]} <= FLAGS]
    if len(others) < 2:
        return others
    if len(flags) > len(others) / 2:
        return flags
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


def has_labels(table: Table, labels: list[str]) -> bool:
    return all(any(table.columns.get(name, ())) for name in labels)


def task_of(table: Table, labels: list[str]) -> tuple[str, list[str], Dataset]:
    """The task, the names of the outputs, and the dataset's keys that tell of those."""
    if len(labels) == 1:
        task, outputs, keys = one_column(labels[0], table.columns[labels[0]])
        return task, outputs, {"label": labels[0]} | keys
    rows = zip(*(table.columns[name] for name in labels), strict=True)
    is_one_hot = all(sum(c.lower()[0] in "1ty" for c in row) == 1 for row in rows)
    return "accuracy" if is_one_hot else "multilabel", labels, {"label": labels}


def group_column(table: Table) -> str:
    named = filter(GROUP.fullmatch, table.columns)
    return next((n for n in named if len(set(table.columns[n])) >= FEWEST_GROUPS), "")


def survey_tables(path: Path) -> Survey | None:
    is_table = path.suffix.lower() in (".csv", ".tsv")
    files = [path] if is_table else files_near(path, ".csv", ".tsv", depth=1)
    read = (read_table(file) for file in files if "submission" not in file.name.lower())
    tables = {table.file: table for table in read if table}
    chosen = by_role(list(tables), path.parent if is_table else path)
    if not chosen:
        return None
    remarks = unused(tables, chosen.values())
    by_file = {role: tables[file] for role, file in chosen.items()}
    parts = split_by_column(by_file["train"])
    copies = {part.file.name: text_of(part) for part in parts.values()}
    if parts:
        remarks.append(
            f"A column splits its rows, so the project has copies: {', '.join(copies)}."
        )
    sets = by_file | parts
    train = sets["train"]
    if not (labels := label_columns(train)):
        return None
    task, outputs, keys = task_of(train, labels)
    datasets = {}
    for role, table in sets.items():
        file = table.file.name if role in parts else table.file
        place = {"file": file, "root": table.root, "image": table.image}
        if role == "train" or has_labels(table, labels):
            datasets[role] = {"type": "csv"} | place | keys
    group = group_column(train)
    for name in filter(GROUP.fullmatch, train.columns):
        if not group and "val" not in datasets:
            remarks.append(f"`{name}` has too few values to split by.")
    description = (
        f"a table with the images in `{train.image}` and the labels in {labels}"
    )
    images = [train.root / cell for cell in train.columns[train.image]]
    return Survey(task, description, datasets, outputs, images, remarks, group, copies)
