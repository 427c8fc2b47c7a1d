"""Finding the render that an edited script began as. Its hash is in the manifest."""

import json
import os
import zlib
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from platformdirs import user_cache_path

from specgen.checks.experiment import load_experiment
from specgen.emit.rendering import render_files
from specgen.language.diagnostics import Place, SpecError
from specgen.language.sources import spec_text
from specgen.output.edits import EDITS, with_newlines
from specgen.output.git import patched, revisions_of, stored
from specgen.output.manifest import MANIFEST, digest


def kept_copy(checksum: str) -> Path:
    return user_cache_path("specgen") / "renders" / checksum


def keep_render(render: bytes, earlier: str) -> None:
    """Outside the project, so that git sees no further file. It is only a cache.

    `earlier` is the hash of the render that this one replaces, if any.
    """
    path = kept_copy(digest(render))
    with suppress(OSError):
        if not path.exists():
            path.parent.mkdir(0o700, parents=True, exist_ok=True)
            unfinished = path.with_suffix(f".{os.getpid()}")
            with unfinished.open("wb") as file:
                file.write(zlib.compress(render, 1))
            unfinished.replace(path)
        if earlier not in ("", path.name):
            path.with_suffix(".earlier").write_text(earlier)


def from_cache(checksum: str) -> Iterator[bytes | None]:
    with suppress(OSError, ValueError, zlib.error):
        yield zlib.decompress(kept_copy(checksum).read_bytes())


def unedited(
    name: str, script: bytes | None, patch: bytes | None
) -> Iterator[bytes | None]:
    if script is not None:
        yield with_newlines(script)
        if patch:
            yield patched(
                name, with_newlines(script), with_newlines(patch), "--reverse"
            )


def rendered_at(revision: str, spec: Path, name: str) -> bytes | None:
    """What today's specgen makes of the spec as that commit has it."""

    def read(path: Path, _: Place | None = None) -> str:
        content = stored(spec.parent, revision, os.path.relpath(path, spec.parent))
        return spec_text(content or b"", path)

    with suppress(SpecError):
        return render_files(load_experiment(spec, read)).get(name, "").encode()
    return None


def from_git(path: Path, spec: Path) -> Iterator[bytes | None]:
    for revision in revisions_of(path):
        script, patch = (stored(path.parent, revision, n) for n in (path.name, EDITS))
        yield from unedited(path.name, script, patch)
    for revision in revisions_of(spec, most=20):
        yield rendered_at(revision, spec, path.name)


def find_base(
    path: Path, checksum: str, found: bytes | None, patch: bytes, spec: Path
) -> bytes | None:
    sources = (
        from_cache(checksum),
        unedited(path.name, found, patch),
        from_git(path, spec),
    )
    candidates = (text for source in sources for text in source if text is not None)
    return next((text for text in candidates if digest(text) == checksum), None)


def earlier_renders(path: Path, checksum: str, spec: Path) -> Iterator[bytes]:
    """The one that this render replaced, and the one that git would restore."""
    checksums = []
    with suppress(OSError, ValueError):
        checksums.append(kept_copy(checksum).with_suffix(".earlier").read_text())
    for revision in ("", "HEAD"):
        with suppress(ValueError, LookupError, TypeError):
            record = json.loads(stored(path.parent, revision, MANIFEST) or b"")
            checksums.append(str(record["files"][path.name]))
    for other in dict.fromkeys(checksums):
        if other != checksum and (render := find_base(path, other, None, b"", spec)):
            yield render
