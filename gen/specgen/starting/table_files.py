"""Reading a CSV file of which no column's name is known."""

import csv
import io
import itertools
import re
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

from specgen.starting.survey import (
    ROLES,
    entries,
    is_image,
    refusal,
    role_of,
    subfolders,
)

SPLIT = re.compile(r"(?i)split|(sub|data[ _]?)?set|partition|phase|usage")


@dataclass(frozen=True)
class Table:
    file: Path
    root: Path  # of its images
    image: str
    columns: dict[str, list[str]]
    delimiter: str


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
    try:
        with file.open(encoding="utf-8-sig", newline="") as text:
            is_whole = count is None  # Before that, the delimiter is only a guess.
            rows = csv.reader(
                text, delimiter=delimiter, skipinitialspace=True, strict=is_whole
            )
            stripped = ([cell.strip() for cell in row] for row in rows)
            return list(itertools.islice(filter(any, stripped), count))
    except UnicodeDecodeError as error:
        raise refusal(
            f"cannot read `{file}`: {error}", "save it as CSV in UTF-8"
        ) from None
    except csv.Error as error:
        hint = "a quotation mark may be left open"
        raise refusal(f"cannot read `{file}`: {error}", hint) from None


def image_roots(file: Path) -> list[Path]:
    """Those whose names have the file's role come first, as `train_images` may."""
    home = file.parent
    inner = [*subfolders(home), *(b for a in subfolders(home) for b in subfolders(a))]
    role = role_of(file, home) or "train"
    return [home, *sorted(inner, key=lambda p: role_of(p, home) != role), home.parent]


def image_column(names: list[str], columns: dict[str, list[str]]) -> str:
    """Where images are called 0.jpg, 1.jpg and so on, a label may name one too."""
    with_endings = [name for name in names if is_image(Path(columns[name][0]))]
    return max(with_endings or names, key=lambda name: len(set(columns[name])))


def read_table(file: Path) -> Table | None:
    """The header is the row above the first that names an image."""
    for root, delimiter in itertools.product(image_roots(file), ",;\t|"):
        first_rows = rows_of(file, delimiter, 40)
        for above, (header, row) in enumerate(itertools.pairwise(first_rows)):
            named = [p for p, cell in enumerate(row) if is_listed_image(cell, root)]
            if len(header) < max(len(row), 2):
                continue
            if not (named := [place for place in named if header[place]]):
                continue
            if is_listed_image(header[named[0]], root):
                hint = "add a first line such as `image,label`"
                raise refusal(f"`{file}` has no header", hint)
            rows = rows_of(file, delimiter)[above + 1 :]
            cells = itertools.zip_longest(*rows, fillvalue="")
            columns = {n: list(own) for n, own in zip(header, cells, strict=False) if n}
            image = image_column([header[place] for place in named], columns)
            return Table(file, root, image, columns, delimiter)
    return None


def split_by_column(table: Table) -> dict[str, Table]:
    """A table for each role, where a column says which rows have which."""
    name = next(filter(SPLIT.fullmatch, table.columns), "")
    cells = table.columns.get(name, [])
    role_by_cell = {cell: role_of(Path(cell), Path()) for cell in set(cells)}
    if "train" not in role_by_cell.values():
        return {}
    if unknown := sorted(cell for cell, role in role_by_cell.items() if not role):
        hint = "write train, val or test in each row"
        raise refusal(
            f"the column `{name}` of `{table.file}` holds {unknown[:5]}", hint
        )
    parts = {}
    for role in filter(set(role_by_cell.values()).__contains__, ROLES):
        is_own = [role_by_cell[cell] == role for cell in cells]
        columns = {
            head: list(itertools.compress(own, is_own))
            for head, own in table.columns.items()
            if head != name
        }
        parts[role] = replace(table, file=Path(f"{role}.csv"), columns=columns)
    return parts


def text_of(table: Table) -> str:
    text = io.StringIO()
    writer = csv.writer(text, delimiter=table.delimiter, lineterminator="\n")
    writer.writerow(table.columns)
    writer.writerows(zip(*table.columns.values(), strict=True))
    return text.getvalue()
