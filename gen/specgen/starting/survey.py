"""What a look at the user's data has found, and what all such looks need."""

import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from specgen.language.diagnostics import Problem, SpecError

IMAGE_SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp"}
    | {".avif", ".ppm", ".pgm"}
)
ROLES = {
    "train": ("train", "training", "trainval"),
    "val": ("val", "valid", "validation", "dev"),
    "test": ("test", "testing"),
}
Dataset = dict[str, Any]  # as in a spec, but a `Path` stands for a file of the user's


@dataclass
class Survey:
    task: str  # binary, multilabel and regression are kinds of classification here
    description: str
    datasets: dict[str, Dataset]  # by role
    outputs: list[str]  # the names of the classes, or of the numbers to predict
    images: list[Path]  # some of those that are trained on
    remarks: list[str] = field(default_factory=list)
    group: str = ""  # the column by which a holdout keeps samples together
    files: dict[str, str] = field(default_factory=dict)  # to add to the project


def refusal(message: str, hint: str | None = None) -> SpecError:
    return SpecError(Problem(message, help=hint))


def entries(folder: Path) -> list[Path]:
    """Those that are not hidden, nor left by an archiver."""
    names = sorted(os.listdir(folder)) if folder.is_dir() else []
    return [folder / name for name in names if not name.startswith((".", "__MACOSX"))]


def subfolders(folder: Path) -> list[Path]:
    return [path for path in entries(folder) if path.is_dir()]


def is_image(path: Path) -> bool:
    return path.suffix.lower() in IMAGE_SUFFIXES


def images_below(folder: Path) -> Iterator[Path]:
    for path in entries(folder):
        if is_image(path):
            yield path
        else:
            yield from images_below(path)


def has_images(folder: Path) -> bool:
    return any(images_below(folder))


def files_near(folder: Path, *suffixes: str, depth: int = 2) -> list[Path]:
    """In the folder, and then in those a little further down."""
    found = [path for path in entries(folder) if path.suffix.lower() in suffixes]
    if depth:
        for inner in subfolders(folder):
            found += files_near(inner, *suffixes, depth=depth - 1)
    return found


def role_of(path: Path, root: Path) -> str:
    """The role that a word in its name, or in its folders' names, gives it."""
    for part in reversed(path.relative_to(root).parts):
        words = "".join(c if c.isalpha() else " " for c in part.lower()).split()
        for role, spellings in ROLES.items():
            if set(words) & set(spellings):
                return role
    return ""


def by_role(paths: Sequence[Path], root: Path) -> dict[str, Path]:
    """The first for each role. Without one for training, one that has no role serves."""
    found: dict[str, Path] = {}
    for path in paths:
        found.setdefault(role_of(path, root), path)
    if "" in found:
        found.setdefault("train", found.pop(""))
    if "train" not in found and len(found) == 1:
        return {"train": paths[0]}
    return {role: found[role] for role in ROLES if role in found and "train" in found}


def unused(paths: Iterable[Path], used: Iterable[Path]) -> list[str]:
    """A remark on each file or folder that might have served as well."""
    return [f"The spec does not use {path}." for path in sorted({*paths} - {*used})]
