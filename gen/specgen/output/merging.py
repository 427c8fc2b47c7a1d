"""Carrying the hand edits of a script over to its new render."""

import re
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

from specgen.language.diagnostics import Problem, SpecError
from specgen.output.bases import earlier_renders, find_base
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

PUT_BACK = (
    "The script lacked the changes of the last render, so they were merged in again. "
    "If you meant to undo them, do that in the spec."
)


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


def restored(drift: Drift, base: bytes, spec: Path) -> tuple[bytes, bytes]:
    """A deleted script, and its render. After a conflict, the patch is an earlier one's."""
    for render in chain([base], earlier_renders(drift.path, drift.base, spec)):
        if (script := patched(drift.path.name, render, drift.edits)) is not None:
            return script, render
    message = f"`{drift.path}` is missing, and {EDITS} does not fit its render"
    raise SpecError(Problem(message, help="restore the script from git or your editor"))


def changed_lines(render: bytes, script: bytes) -> int:
    return len(re.findall(rb"(?m)^[-+]", edits_to("", render, script)))


def render_behind(drift: Drift, found: bytes, base: bytes, spec: Path) -> bytes:
    """git or an editor may have put back a script from before the last render."""
    if is_recorded(drift.path.name, base, found, drift.edits):
        return base
    for earlier in earlier_renders(drift.path, drift.base, spec):
        is_nearer = changed_lines(earlier, found) < changed_lines(base, found)
        # Whoever has resolved each conflict in their own favour lacks nothing else.
        if is_nearer and merged(found, earlier, base, "--ours")[0] != found:
            return earlier
    return base


def edited_text(drift: Drift, base: bytes, takes_new_edits: bool) -> bytes:
    name = drift.path.name
    found = with_newlines(drift.found or b"")
    if not (takes_new_edits or is_recorded(name, base, found, drift.edits)):
        message = (
            f"refusing to overwrite `{drift.path}`: it has edits that {EDITS} lacks"
        )
        raise SpecError(Problem(message, help="`--merge` keeps them, and records them"))
    return found


def merge_edits(drift: Drift, spec: Path, takes_new_edits: bool) -> Merge:
    name = drift.path.name
    fresh = with_newlines((drift.fresh or "").encode())
    recorded = base_of(drift, fresh, spec)
    if drift.found is None:
        edited, base = restored(drift, recorded, spec)
    else:
        edited = edited_text(drift, recorded, takes_new_edits)
        base = render_behind(drift, edited, recorded, spec)
    text, conflicts = (edited, 0) if base == fresh else merged(edited, base, fresh)
    flaw = new_flaw(edited, text) if name == "train.py" and not conflicts else ""
    if base != recorded and drift.found and text != edited and not conflicts:
        flaw = flaw or PUT_BACK
    if flaw:
        text = marked_with(flaw, text)
    if conflicts or flaw:
        # Until they are resolved, the patch is where the edits can be read whole.
        return Merge(as_in(drift.found, text), edits_to(name, base, edited), True)
    return Merge(as_in(drift.found, text), edits_to(name, fresh, text))
