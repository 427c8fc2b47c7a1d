"""From the paths on a command line to the specs that they stand for."""

import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path, PurePath
from typing import TypeVar

from specgen.language.diagnostics import Problem, SpecError

T = TypeVar("T")
AnyPath = str | os.PathLike[str]
Paths = AnyPath | Iterable[AnyPath]


def as_paths(paths: Paths) -> list[Path]:
    if isinstance(paths, (str, os.PathLike)):
        return [Path(paths)]
    return [Path(path) for path in paths]


def is_hidden(name: str) -> bool:
    return name.startswith(("_", "."))


def is_spec(relative: PurePath) -> bool:
    """Whether a folder stands for the file that lies at `relative` below it."""
    is_yaml = relative.suffix.lower() in (".yaml", ".yml")
    return is_yaml and not any(map(is_hidden, relative.parts))


def specs_below(folder: Path, output: Path | None = None) -> Iterator[Path]:
    def refuse(error: OSError) -> None:
        raise SpecError(Problem(f"cannot read `{error.filename}`: {error.strerror}"))

    skipped = output and os.path.realpath(output)
    for parent, folders, files in os.walk(folder, onerror=refuse):
        folders[:] = [
            name
            for name in sorted(folders)
            if not is_hidden(name) and os.path.realpath(Path(parent, name)) != skipped
        ]
        yield from (Path(parent, name) for name in sorted(files) if is_spec(Path(name)))


def find_specs(paths: Paths, output: Path | None = None) -> list[Path]:
    """Each spec once. A folder stands for the specs below it."""
    files: dict[str, Path] = {}
    for path in as_paths(paths):
        found = list(specs_below(path, output)) if os.path.isdir(path) else [path]
        if not found:
            hint = "a folder stands for its `.yaml` files, except names that start with `_` or `.`"
            raise SpecError(Problem(f"there is no spec below `{path}`", help=hint))
        for file in found:
            files.setdefault(os.path.abspath(file), file)
    return list(files.values())


def attempt(work: Callable[[Path], T], file: Path) -> T | SpecError:
    try:
        return work(file)
    except SpecError as error:
        return error


def all_or_errors(results: Iterable[T | SpecError]) -> list[T]:
    """Raises the mistakes of all specs at once."""
    done = []
    problems = []
    for result in results:
        if isinstance(result, SpecError):
            problems += result.problems
        else:
            done.append(result)
    if problems:
        raise SpecError(*problems)
    return done
