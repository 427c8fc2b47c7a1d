"""How the files on the disk differ from a fresh render, and why."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from enum import Enum
from pathlib import Path

from specgen.checks.experiment import load_experiment
from specgen.language.diagnostics import Problem, SpecError
from specgen.output.batch import Rendered
from specgen.output.manifest import MANIFEST, Manifest, digest, read_manifest
from specgen.output.patches import unified_diff


class State(Enum):
    MISSING = "missing"  # rendered, but not on the disk
    STALE = "stale"  # as specgen left it, but the spec gives something else now
    EDITED = "edited"  # not as specgen left it, or never written by specgen
    ORPHANED = "orphaned"  # no longer rendered
    TAKEN = "taken"  # rendered from another spec of the same name


@dataclass(frozen=True)
class Drift:
    """One file that is not what its spec renders to."""

    path: Path
    state: State
    reason: str
    is_ours: bool  # Replacing or removing it loses nothing.
    found: bytes | None = field(repr=False)
    fresh: str | None = field(repr=False)

    @property
    def patch(self) -> str:
        """What rendering would change, as a unified diff."""
        found = (self.found or b"").decode(errors="replace").replace("\r\n", "\n")
        return unified_diff(
            found,
            self.fresh or "",
            f"{self.path}\t(on disk)",
            f"{self.path}\t(rendered)",
        )


def content_of(path: Path) -> bytes | None:
    try:
        return path.read_bytes()
    except FileNotFoundError:
        return None
    except OSError as error:
        raise SpecError(Problem(f"cannot read `{path}`: {error.strerror}")) from None


def rival(record: Manifest | None, rendered: Rendered) -> Path | None:
    """The other spec that this folder belongs to, if that still wants it."""
    if not record or not os.path.isfile(record.spec):
        return None
    if record.spec.samefile(rendered.spec):
        return None
    try:
        name = load_experiment(record.spec).name
    except SpecError:
        return record.spec
    return record.spec if name.casefold() == rendered.name.casefold() else None


def leftovers(folder: Path, hashes: dict[str, str], reason: str) -> Iterator[Drift]:
    for name, recorded in hashes.items():
        if (found := content_of(folder / name)) is not None:
            is_ours = digest(found) == recorded
            remark = reason if is_ours else f"{reason}, and it was changed by hand"
            yield Drift(folder / name, State.ORPHANED, remark, is_ours, found, None)


def drift_of(rendered: Rendered, folder: Path) -> Iterator[Drift]:
    record = read_manifest(folder)
    hashes = record.hashes if record else {}
    owner = rival(record, rendered)
    for name, fresh in rendered.files.items():
        found = content_of(folder / name)
        if found is None:
            state = State.MISSING
            reason = f"`{rendered.spec}` is not rendered yet"
        elif digest(found) == digest(fresh.encode()):
            continue
        elif owner:
            state = State.TAKEN
            reason = (
                f"it comes from `{owner}`, which has the same name as `{rendered.spec}`"
            )
        elif digest(found) == hashes.get(name):
            state = State.STALE
            reason = f"`{rendered.spec}` renders differently now"
        elif name in hashes:
            state = State.EDITED
            reason = "it was changed by hand"
        else:
            state = State.EDITED
            reason = f"{MANIFEST} has no record of it"
        is_ours = state in (State.MISSING, State.STALE)
        yield Drift(folder / name, state, reason, is_ours, found, fresh)
    dropped = {name: hashes[name] for name in hashes if name not in rendered.files}
    yield from leftovers(folder, dropped, f"`{rendered.spec}` no longer renders it")


def orphans(rendered: Sequence[Rendered], output: Path) -> dict[Path, list[Drift]]:
    """The folders whose spec is gone, or is among `rendered` under another name."""
    new_names = {os.path.realpath(each.spec): each.name for each in rendered}
    wanted = {each.name for each in rendered}
    found = {}
    for folder in sorted(path.parent for path in output.glob(f"*/{MANIFEST}")):
        if folder.name in wanted or not (record := read_manifest(folder)):
            continue
        if not os.path.isfile(record.spec):
            reason = f"its spec `{record.spec}` is gone"
        elif name := new_names.get(os.path.realpath(record.spec)):
            if (output / name).exists() and folder.samefile(output / name):
                continue  # The file system ignores letter case.
            reason = f"its spec `{record.spec}` has the name `{name}` now"
        else:
            continue
        found[folder] = list(leftovers(folder, record.hashes, reason))
    return found
