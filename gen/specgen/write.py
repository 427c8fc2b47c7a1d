"""Putting rendered files on the disk, each experiment's beside its manifest."""

import hashlib
import json
from collections.abc import Mapping
from importlib.metadata import version
from pathlib import Path

from specgen.diagnostics import Problem, SpecError

MANIFEST = "manifest.json"
MANIFEST_FORMAT = 1


def digest(content: bytes) -> str:
    return hashlib.sha256(content.replace(b"\r\n", b"\n")).hexdigest()


def manifest_text(spec_name: str, files: Mapping[str, str]) -> str:
    hashes = {name: digest(text.encode()) for name, text in sorted(files.items())}
    record = {
        "format": MANIFEST_FORMAT,
        "spec": spec_name,
        "specgen": version("torch-specgen"),
        "files": hashes,
    }
    return json.dumps(record, indent=2) + "\n"


def write_experiment(folder: Path, spec_name: str, files: Mapping[str, str]) -> bool:
    """Whether anything changed."""
    changed = {
        name: text
        for name, text in files.items()
        if not (folder / name).is_file()
        or digest((folder / name).read_bytes()) != digest(text.encode())
    }
    if changed or not (folder / MANIFEST).exists():
        changed[MANIFEST] = manifest_text(spec_name, files)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for name, text in changed.items():
            unfinished = folder / f".{name}.tmp"
            unfinished.write_bytes(text.encode())
            unfinished.replace(folder / name)
    except OSError as error:
        raise SpecError(
            Problem(f"cannot write into `{folder}`: {error.strerror}")
        ) from None
    return bool(changed)
