"""Images that a table lists, with their labels."""

import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset

from parts.datasets.csv_table import CsvTable
from parts.datasets.pictures import IMAGE_NAME, prepared_image, read_rgb


class ImageFinder:
    """Finds a file whose name may lack its ending, or be in another letter case."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.folders: dict[str, tuple[str, set[str]]] = {}  # with the names in each
        self.spellings: dict[str, dict[str, list[str]]] = {}

    def other_spellings(self, folder: str) -> dict[str, list[str]]:
        if folder not in self.spellings:
            found = self.spellings[folder] = {}
            for name in self.folders[folder][1]:
                if IMAGE_NAME.fullmatch(name):
                    stem = name.casefold().rpartition(".")[0]
                    found.setdefault(stem, []).append(name)
                    found.setdefault(name.casefold(), []).append(name)
        return self.spellings[folder]

    def find(self, cell: str) -> list[str]:
        """All the files that it may mean."""
        written = cell.replace("\\", "/")
        name = written.rpartition("/")[2]
        folder = written.removesuffix(name)
        if folder not in self.folders:
            path = self.root / folder
            if folder.startswith("/data/upload/") and not path.is_dir():
                path = self.root  # Label Studio names its own upload folder.
            names = os.listdir(path) if path.is_dir() else []
            self.folders[folder] = (os.path.join(path, ""), set(names))
        prefix, present = self.folders[folder]
        if name in present:
            return [prefix + name]
        others = self.other_spellings(folder).get(name.casefold(), [])
        return [prefix + other for other in sorted(others)]


class CsvImages(Dataset[Any]):
    """Gives (image, target). A subclass reads the `targets`."""

    targets: Any

    def __init__(
        self,
        file: str,
        image: str,
        columns: Sequence[str],
        root: str = "",
        transform: Callable[..., Any] | None = None,
        exif: bool = True,
    ) -> None:
        self.table = CsvTable(Path(file).expanduser(), [image, *columns])
        self.transform = transform
        self.exif = exif
        finder = ImageFinder(Path(root or self.table.path.parent).expanduser())
        self.paths: list[str] = []
        for row, cell in enumerate(self.table.column(image)):
            found = finder.find(cell)
            if not found:
                self.table.refuse(row, f"there is no image {cell!r} in {finder.root}")
            if len(found) > 1:
                self.table.refuse(row, f"{cell!r} may be any of {found}")
            self.paths.append(found[0])

    def column(self, name: str) -> list[str]:
        return self.table.column(name)

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> tuple[Any, Any]:
        image = read_rgb(Path(self.paths[index]), self.exif)
        target = self.targets[index]
        is_label = isinstance(target, np.integer)
        target = int(target) if is_label else torch.tensor(target, dtype=torch.float32)
        return prepared_image(image, self.transform), target


def listed_classes(table: CsvTable, first_rows: dict[str, int]) -> list[str]:
    """The names in a column, sorted. `first_rows` says where each one comes first."""
    spellings: dict[str, str] = {}
    remedy = "Mend the cell, or list all names in `classes`"
    for name, row in first_rows.items():
        if name.casefold() in ("na", "n/a", "#n/a", "nan", "null", "-", "?"):
            table.refuse(row, f"{name!r} may stand for a missing label. {remedy}")
        other = spellings.setdefault(name.casefold(), name)
        if other != name:
            table.refuse(row, f"{name!r} may be the class {other!r}. {remedy}")
    if all(name.isdecimal() for name in first_rows):
        return sorted(first_rows, key=int)
    return sorted(first_rows, key=str.casefold)


def labels_by_name(
    table: CsvTable, first_rows: dict[str, int], classes: Sequence[str]
) -> dict[str, int]:
    """A name may be in another letter case, and a whole number may end in `.0`."""
    known = {name.casefold(): label for label, name in enumerate(classes)}
    exact = {name: label for label, name in enumerate(classes)}
    labels = {}
    for name, row in first_rows.items():
        number = table.number_in(name)
        as_number = name if number is None else f"{number:.15g}"
        label = exact.get(name, known.get(name.casefold(), known.get(as_number)))
        if label is None:
            remedy = "If it is one, list all names in the `classes` of data.train"
            table.refuse(
                row, f"{name!r} is not among the classes {classes[:30]}. {remedy}"
            )
        labels[name] = label
    return labels


class CsvLabels(CsvImages):
    """One class for each image. With `fractions`, a column that has any gives numbers."""

    def __init__(
        self,
        label: str,
        classes: Sequence[Any] = (),
        fractions: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(columns=[label], **options)
        self.label = label
        self.classes: list[str] = []
        self.first_rows: dict[str, int] = {}
        for row, cell in enumerate(self.column(label)):
            self.first_rows.setdefault(cell, row)
        parsed = map(self.table.number_in, self.first_rows)
        numbers = [number for number in parsed if number is not None]
        is_numeric = 2 * len(numbers) > len(self.first_rows) and not classes
        if is_numeric and fractions and any(number % 1 for number in numbers):
            self.targets = np.array(self.table.numbers(label))
        elif is_numeric:
            self.number_classes(self.counted_classes())
        else:
            self.number_classes(classes or listed_classes(self.table, self.first_rows))

    def counted_classes(self) -> Sequence[int]:
        """Whole numbers are the labels themselves."""
        remedy = "If it is a name, list all names in `classes`"
        highest = 0
        for cell, row in self.first_rows.items():
            number = self.table.number_in(cell)
            if number is None or number % 1 or not 0 <= number < 100_000:
                self.table.refuse(
                    row, f"{cell!r} is no label from 0 to 99999. {remedy}"
                )
            highest = max(highest, int(number))
        return range(highest + 1)

    def number_classes(self, classes: Sequence[Any]) -> None:
        self.classes = [str(name) for name in classes]
        labels = labels_by_name(self.table, self.first_rows, self.classes)
        self.targets = np.array([labels[cell] for cell in self.column(self.label)])

    def use_classes(self, classes: Sequence[str]) -> None:
        if self.classes and self.classes != list(classes):
            self.number_classes(classes)


class CsvTags(CsvImages):
    """A column lists any number of classes for each image. A target has 0s and 1s."""

    def __init__(
        self, label: str, separator: str, classes: Sequence[Any] = (), **options: Any
    ) -> None:
        super().__init__(columns=[label], **options)
        self.rows_by_tag: dict[str, list[int]] = {}
        for row, cell in enumerate(self.table.column(label, may_be_empty=True)):
            for tag in filter(None, map(str.strip, cell.split(separator))):
                self.rows_by_tag.setdefault(tag, []).append(row)
        self.first_rows = {tag: rows[0] for tag, rows in self.rows_by_tag.items()}
        self.use_classes(classes or listed_classes(self.table, self.first_rows))

    def use_classes(self, classes: Sequence[Any]) -> None:
        self.classes = [str(name) for name in classes]
        labels = labels_by_name(self.table, self.first_rows, self.classes)
        self.targets = np.zeros((len(self), len(self.classes)), bool)
        for tag, rows in self.rows_by_tag.items():
            self.targets[rows, labels[tag]] = True


class CsvFlags(CsvImages):
    """A column of 0s and 1s for each class."""

    def __init__(self, label: Sequence[str], **options: Any) -> None:
        super().__init__(columns=label, **options)
        self.classes = list(label)
        self.targets = np.stack([self.flags(name) for name in label], 1)

    def flags(self, name: str) -> Any:
        cells = self.column(name)
        words = {"true": 1, "yes": 1, "false": 0, "no": 0}
        meanings = {}
        for cell in dict.fromkeys(cells):
            meanings[cell] = words.get(cell.lower(), self.table.number_in(cell))
            if meanings[cell] not in (0, 1):
                cause = f"its {name!r} is {cell!r}, and neither 0 nor 1"
                self.table.refuse(cells.index(cell), cause)
        return np.array([meanings[cell] for cell in cells], bool)

    def use_classes(self, classes: Sequence[str]) -> None:
        places = {name.casefold(): place for place, name in enumerate(self.classes)}
        if sorted(places) != sorted(map(str.casefold, classes)):
            found = f"{self.table.path} is read with the labels {self.classes}"
            sys.exit(f"{found}, but training has {list(classes)}.")
        self.targets = self.targets[:, [places[name.casefold()] for name in classes]]
        self.classes = list(classes)


class CsvNumbers(CsvImages):
    """A number for each image, or one from each of several columns."""

    def __init__(self, label: str | Sequence[str], **options: Any) -> None:
        columns = [label] if isinstance(label, str) else label
        super().__init__(columns=columns, **options)
        numbers = np.stack([self.table.numbers(name) for name in columns], 1)
        self.targets = numbers[:, 0] if isinstance(label, str) else numbers
