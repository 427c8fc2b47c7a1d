"""`manifest.json`: which spec a folder was rendered from, and the hashes of its files."""

import hashlib
import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from specgen.language.diagnostics import Problem, SpecError

MANIFEST = "manifest.json"
MANIFEST_FORMAT = 1


@dataclass(frozen=True)
class Manifest:
    spec: Path
    hashes: dict[str, str]


@cache
def version() -> str:
    from importlib import metadata

    return metadata.version("torch-specgen")


def digest(content: bytes) -> str:
    return hashlib.sha256(content.replace(b"\r\n", b"\n")).hexdigest()


def hashes_of(files: Mapping[str, str]) -> dict[str, str]:
    return {name: digest(text.encode()) for name, text in sorted(files.items())}


def manifest_bytes(folder: Path, spec: Path, files: Mapping[str, str]) -> bytes:
    record = {
        "format": MANIFEST_FORMAT,
        "spec": Path(os.path.relpath(spec, folder)).as_posix(),
        "specgen": version(),
        "files": hashes_of(files),
    }
    return json.dumps(record, indent=2).encode() + b"\n"


def read_manifest(folder: Path) -> Manifest | None:
    """None for a file that is missing, not ours, or damaged, as by a merge conflict."""
    try:
        record = json.loads((folder / MANIFEST).read_bytes())
    except (OSError, ValueError):
        return None
    match record:
        case {"specgen": writer, "format": int(number)} if number > MANIFEST_FORMAT:
            message = f"`{folder / MANIFEST}` was written by a newer specgen ({writer})"
            raise SpecError(Problem(message, help="upgrade specgen"))
        case {"specgen": _, "spec": str(spec), "files": dict(hashes)}:
            # These names decide what gets removed, so none may lead out of the folder.
            if all(name == Path(name).name and name.strip(".") for name in hashes):
                return Manifest(Path(os.path.normpath(folder / spec)), hashes)
    return None
