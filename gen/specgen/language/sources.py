"""The text of a spec, from the disk or from git."""

import io
from pathlib import Path

from specgen.language.diagnostics import Place, Problem, SpecError

MAX_BYTES = 2**20


def spec_text(content: bytes, path: Path) -> str:
    if len(content) > MAX_BYTES:
        raise SpecError(Problem("the spec is larger than 1 MiB", Place(str(path))))
    try:
        return io.TextIOWrapper(io.BytesIO(content), "utf-8-sig").read()
    except UnicodeDecodeError as error:
        place = Place(str(path), error.object[: error.start].count(b"\n") + 1)
        problem = Problem("the file is not UTF-8 text", place, "save it as UTF-8")
        raise SpecError(problem) from None


def read_text(path: Path, named_at: Place | None = None) -> str:
    try:
        with path.open("rb") as file:
            return spec_text(file.read(MAX_BYTES + 1), path)
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", error)
        raise SpecError(Problem(f"cannot read `{path}`: {cause}", named_at)) from None
