"""Carrying the hand edits of a script over to its new render."""

from dataclasses import dataclass
from pathlib import Path

from specgen.language.diagnostics import Problem, SpecError
from specgen.output.bases import find_base
from specgen.output.drift import Drift
from specgen.output.edits import (
    EDITS,
    as_in,
    edits_to,
    is_recorded,
    marked_with,
    new_flaw,
    with_newlines,
)
from specgen.output.git import merged, patched
from specgen.output.manifest import digest


@dataclass(frozen=True)
class Merge:
    content: bytes
    edits: bytes  # its section of the patch
    has_conflicts: bool = False


def lost_base(drift: Drift) -> SpecError:
    message = (
        f"refusing to merge `{drift.path}`: the render that it began as cannot be found"
    )
    hint = (
        "undo the change of the spec and run `specgen render --merge` with the specgen "
        "that wrote the script, or fetch the commit that has it. `--force` renders "
        "again, and keeps the edited file as a backup"
    )
    return SpecError(Problem(message, help=hint))


def base_of(drift: Drift, fresh: bytes, spec: Path) -> bytes:
    if digest(fresh) == drift.base:
        return fresh
    base = find_base(drift.path, drift.base, drift.found, drift.edits, spec)
    if base is None:
        raise lost_base(drift)
    return base


def edited_text(drift: Drift, base: bytes, takes_new_edits: bool) -> bytes:
    """Where the script is gone, the patch brings its edits back."""
    name = drift.path.name
    if drift.found is None:
        restored = patched(name, base, drift.edits)
        if restored is None:
            message = f"`{drift.path}` is missing, and {EDITS} does not fit its render"
            raise SpecError(
                Problem(message, help="restore the script, or remove the patch")
            )
        return restored
    found = with_newlines(drift.found)
    if not (takes_new_edits or is_recorded(name, base, found, drift.edits)):
        message = (
            f"refusing to overwrite `{drift.path}`: it has edits that {EDITS} lacks"
        )
        raise SpecError(Problem(message, help="`--merge` keeps them, and records them"))
    return found


def merge_edits(drift: Drift, spec: Path, takes_new_edits: bool) -> Merge:
    name = drift.path.name
    fresh = with_newlines((drift.fresh or "").encode())
    base = base_of(drift, fresh, spec)
    edited = edited_text(drift, base, takes_new_edits)
    text, conflicts = (edited, 0) if base == fresh else merged(edited, base, fresh)
    flaw = new_flaw(edited, text) if name == "train.py" and not conflicts else ""
    if flaw:
        text = marked_with(flaw, text)
    if conflicts or flaw:
        # Until they are resolved, the patch is where the edits can be read whole.
        return Merge(as_in(drift.found, text), edits_to(name, base, edited), True)
    return Merge(as_in(drift.found, text), edits_to(name, fresh, text))
