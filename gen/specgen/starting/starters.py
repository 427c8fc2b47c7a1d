"""Small projects to start from, kept in `templates/starters/`."""

import os
from pathlib import Path

from specgen.language.assets import asset_dir
from specgen.language.diagnostics import Problem, SpecError, listing
from specgen.language.schema import schema_text
from specgen.output.discover import AnyPath
from specgen.output.transaction import change_files

KINDS = ("classification", "detection", "segmentation", "restoration", "gan", "text")
SCHEMA_FILE = "specgen.schema.json"  # Each starter's spec points editors at it.
IGNORED = b"__pycache__/\nwork_dirs/\n"


def init(kind: str, folder: AnyPath = ".") -> list[Path]:
    """Write the project, whose spec is `<kind>.yaml`, and return its files."""
    if kind not in KINDS:
        hint = f"choose from {listing(KINDS)}"
        raise SpecError(Problem(f"there is no starter `{kind}`", help=hint))
    sources = sorted((asset_dir("templates") / "starters" / kind).iterdir())
    return write_project(
        {p.name: p.read_bytes() for p in sources if p.is_file()}, folder
    )


def write_project(files: dict[str, bytes], folder: AnyPath) -> list[Path]:
    contents = {Path(folder, name): content for name, content in files.items()}
    contents[Path(folder, SCHEMA_FILE)] = schema_text().encode()
    taken = [
        path
        for path, content in contents.items()
        if os.path.lexists(path)
        and not (path.is_file() and path.read_bytes() == content)
    ]
    if taken:
        hint = "name a new folder as the last argument"
        raise SpecError(Problem(f"refusing to overwrite {listing(taken)}", help=hint))
    if not os.path.lexists(Path(folder, ".gitignore")):
        contents[Path(folder, ".gitignore")] = IGNORED
    change_files(contents)
    return list(contents)
