"""How the files on the disk differ from a fresh render, and why."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum
from pathlib import Path

from specgen.checks.experiment import load_experiment
from specgen.language.diagnostics import Problem, SpecError
from specgen.output.batch import Rendered
from specgen.output.edits import (
    EDITABLE,
    EDITS,
    MARKER,
    is_recorded,
    sections,
    with_newlines,
)
from specgen.output.git import patched
from specgen.output.journal import bases_in_journal
from specgen.output.manifest import MANIFEST, Manifest, digest, read_manifest
from specgen.output.patches import unified_diff


class State(Enum):
    MISSING = "missing"  # rendered, but not on the disk
    STALE = "stale"  # as specgen left it, but the spec gives something else now
    EDITED = "edited"  # not as specgen left it, or never written by specgen
    CONFLICTED = "conflicted"  # It has the markers of a merge.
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
    base: str = field(default="", repr=False)  # the hash of the render that it began as
    edits: bytes = field(default=b"", repr=False)  # those that are recorded for it

    @property
    def can_be_merged(self) -> bool:
        is_own = self.state in (State.MISSING, State.STALE, State.EDITED)
        is_known = bool(self.base) and self.path.name in EDITABLE
        return is_own and is_known and not self.is_ours

    @property
    def patch(self) -> str:
        """What rendering would change, as a unified diff. Recorded edits stay."""
        found = (self.found or b"").decode(errors="replace").replace("\r\n", "\n")
        fresh = (self.fresh or "").encode()
        kept = self.edits and patched(self.path.name, fresh, self.edits)
        return unified_diff(
            found,
            (kept or fresh).decode(errors="replace"),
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


def judged(drift: Drift, spec: Path, owner: Path | None) -> Drift | None:
    """`drift` takes the file for edited. None if it is as it should be."""
    fresh = with_newlines((drift.fresh or "").encode())
    found = with_newlines(drift.found or b"")
    is_current = drift.base == digest(fresh)
    if drift.found is None:
        reason = f"`{spec}` is not rendered yet"
        base = drift.base or digest(fresh)
        return replace(
            drift,
            state=State.MISSING,
            reason=reason,
            is_ours=not drift.edits,
            base=base,
        )
    if found == fresh and not drift.edits:
        return None
    if owner:
        reason = f"it comes from `{owner}`, which has the same name as `{spec}`"
        return replace(drift, state=State.TAKEN, reason=reason)
    stale = replace(
        drift, state=State.STALE, reason=f"`{spec}` renders differently now"
    )
    if digest(found) == drift.base and not drift.edits:
        return replace(stale, is_ours=True)
    if MARKER.search(found):
        return replace(drift, state=State.CONFLICTED, reason="it has conflict markers")
    if not drift.edits:
        return drift
    if is_recorded(drift.path.name, fresh, found, drift.edits):
        return None
    if is_current or not drift.base:
        reason = f"it is not the render plus {EDITS}"
        return replace(drift, reason=reason) if drift.base else drift
    return stale


def drift_of(
    rendered: Rendered, folder: Path, drops_edits: bool = False
) -> Iterator[Drift]:
    """With `drops_edits`, those that are recorded count as drift too."""
    record = read_manifest(folder)
    hashes = record.hashes if record else {}
    owner = rival(record, rendered)
    patch = content_of(folder / EDITS) or b""
    edits = sections(patch)
    bases = hashes | bases_in_journal(folder)
    for name, fresh in rendered.files.items():
        found = content_of(folder / name)
        base = bases.get(name, "")
        reason = "it was changed by hand" if base else f"{MANIFEST} has no record of it"
        own = edits.get(name, b"")
        edited = Drift(
            folder / name, State.EDITED, reason, False, found, fresh, base, own
        )
        if drift := judged(edited, rendered.spec, owner):
            yield drift
        elif own and drops_edits:
            yield edited
        elif own and (MARKER.search(patch) or not record):
            # Either would leave the next merge without the render that this one began as.
            reason = f"{EDITS} or {MANIFEST} is missing or has conflict markers"
            yield replace(edited, reason=reason, base=digest(fresh.encode()))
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
        if (folder / EDITS).exists():
            reason += f" (to keep its {EDITS} under a new name, rename this folder too)"
        found[folder] = list(leftovers(folder, record.hashes, reason))
    return found
