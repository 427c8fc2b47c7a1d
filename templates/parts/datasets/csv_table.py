"""Reading a table as a spreadsheet saves it."""

import csv
import itertools
import math
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NoReturn


def csv_rows(
    path: Path, delimiter: str, strict: bool = False
) -> Iterator[tuple[int, list[str]]]:
    """Those that are not empty, each with the number of its line."""
    line = 0
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            reader = csv.reader(
                file, delimiter=delimiter, skipinitialspace=True, strict=strict
            )
            for row in reader:
                line = reader.line_num
                cells = [cell.strip() for cell in row]
                if any(cells):
                    yield line, cells
    except UnicodeDecodeError as error:
        sys.exit(f"Cannot read {path}: {error}. Save it as CSV in UTF-8.")
    except csv.Error as error:
        sys.exit(f"{path}, line {line + 1}: {error}. Is a quotation mark left open?")
    except OSError as error:
        sys.exit(f"Cannot read {path}: {error}")


def find_header(path: Path, columns: Sequence[str]) -> tuple[str, int]:
    """The delimiter, and how many rows of a title stand above the header."""
    wanted = {name.casefold() for name in columns}
    candidates = []
    for delimiter in ",;\t|":
        first_rows = itertools.islice(csv_rows(path, delimiter), 30)
        for above, (_, cells) in enumerate(first_rows):
            lacking = wanted.difference(map(str.casefold, cells))
            if not lacking:
                return delimiter, above
            candidates.append((len(lacking), -len(cells), above, cells))
    nearest = min(candidates)[3] if candidates else []
    sys.exit(f"{path} has no header with {list(columns)}. The nearest is {nearest}.")


class CsvTable:
    """The cells of a file by column. The header is the first row with `columns`."""

    def __init__(self, path: Path, columns: Sequence[str]) -> None:
        self.path = path
        self.delimiter, above = find_header(path, columns)
        # Else a quotation mark that is left open would swallow the rows below it.
        all_rows = csv_rows(path, self.delimiter, strict=True)
        rows = itertools.islice(all_rows, above, None)
        _, self.header = next(rows)
        self.lines: list[int] = []
        self.cells: list[list[str]] = [[] for _ in self.header]
        width = len(self.header)
        for line, row in rows:
            self.lines.append(line)
            if any(row[width:]):
                self.refuse(-1, f"it has {len(row)} cells, and the header {width}")
            for cells, cell in itertools.zip_longest(self.cells, row[:width]):
                cells.append(cell or "")
        if not self.lines:
            sys.exit(f"{path} has no rows below its header.")

    def refuse(self, row: int, cause: str) -> NoReturn:
        sys.exit(f"{self.path}, line {self.lines[row]}: {cause}.")

    def column(self, name: str, may_be_empty: bool = False) -> list[str]:
        named = list(enumerate(self.header))
        places = [place for place, head in named if head == name]
        places = places or [
            p for p, head in named if head.casefold() == name.casefold()
        ]
        if len(places) != 1:
            found = f"{self.path} has {len(places)} columns called {name!r}"
            sys.exit(f"{found}. Its header is {self.header}.")
        cells = self.cells[places[0]]
        if "" in cells and not may_be_empty:
            self.refuse(cells.index(""), f"its {name!r} is empty")
        return cells

    def number_in(self, cell: str) -> float | None:
        """Spreadsheets put semicolons between cells where the comma marks decimals."""
        try:
            number = float(cell.replace(",", ".") if self.delimiter == ";" else cell)
        except ValueError:
            return None
        return number if math.isfinite(number) and "_" not in cell else None

    def numbers(self, name: str) -> list[float]:
        cells = self.column(name)
        has_commas = self.delimiter == ";" and any("," in cell for cell in cells)
        numbers = []
        for row, cell in enumerate(cells):
            number = self.number_in(cell)
            if number is None:
                self.refuse(row, f"its {name!r} is {cell!r}, and not a plain number")
            if has_commas and "." in cell:
                self.refuse(row, f"{cell!r} has a point, where others have a comma")
            numbers.append(number)
        return numbers
