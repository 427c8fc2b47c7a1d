"""What a render changes in one experiment's folder."""

import itertools
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from specgen.language.diagnostics import Problem, SpecError
from specgen.output.batch import Rendered
from specgen.output.drift import Drift, State, content_of, drift_of, rival
from specgen.output.edits import EDITS, MARKER, joined_sections, sections
from specgen.output.journal import Journal
from specgen.output.manifest import (
    MANIFEST,
    digest,
    hashes_of,
    manifest_bytes,
    read_manifest,
)
from specgen.output.merging import merge_edits
from specgen.output.transaction import Content


@dataclass(frozen=True)
class Outcome:
    """What happened to one file. An orphan that stays is `kept`, for a `reason`."""

    path: Path
    action: Literal["wrote", "merged", "conflict", "unchanged", "removed", "kept"]
    backup: Path | None = None
    reason: str = ""
    could_be_plain: bool = False  # for a full script that was written


def refusal(drift: Drift) -> Problem:
    verb = "remove" if drift.fresh is None else "overwrite"
    hint = "`--check` shows the difference, and `--force` drops it but keeps a backup"
    if drift.can_be_merged:
        hint = f"`--merge` keeps the edits. {hint}"
    elif drift.fresh is None:
        hint = "delete it or move it away, and render again. `--force` drops all hand edits"
    elif drift.state is State.TAKEN:
        hint = "give one of the two specs another `name`"
    elif drift.state is State.CONFLICTED:
        hint = "resolve them, and run `specgen render --merge`"
    return Problem(f"refusing to {verb} `{drift.path}`: {drift.reason}", help=hint)


def free_backup(path: Path) -> Path:
    endings = itertools.chain([""], (f".{n}" for n in itertools.count(2)))
    backups = (path.with_name(f"{path.name}{ending}.bak") for ending in endings)
    return next(backup for backup in backups if not os.path.lexists(backup))


def needs_manifest(rendered: Rendered, folder: Path) -> bool:
    """Another version of specgen alone is no reason: upgrades must cause no churn."""
    record = read_manifest(folder)
    if not record or record.hashes != hashes_of(rendered.files):
        return True
    is_own = os.path.isfile(record.spec) and record.spec.samefile(rendered.spec)
    return not (is_own or rival(record, rendered))


@dataclass
class FolderUpdate:
    """The changes to one experiment's folder, before any is made."""

    rendered: Rendered
    folder: Path
    contents: dict[Path, Content] = field(default_factory=dict)
    outcomes: dict[Path, Outcome] = field(default_factory=dict)

    def __post_init__(self) -> None:
        patch = content_of(self.folder / EDITS) or b""
        self.edits = sections(patch)
        self.earlier_edits = (
            patch if MARKER.search(patch) else joined_sections(self.edits)
        )
        self.journal = Journal(self.folder)
        for name in self.rendered.files:
            self.outcomes[self.folder / name] = Outcome(self.folder / name, "unchanged")

    def write(self, drift: Drift, content: bytes | None) -> None:
        if (
            drift.fresh
            and content is not None
            and (drift.found is not None or drift.edits)
        ):
            after = digest(drift.fresh.encode())
            staged = self.journal.stage(drift.path.name, content, drift.base, after)
            self.contents[drift.path] = staged
        else:
            self.contents[drift.path] = content

    def overwrite(self, drift: Drift) -> None:
        backup = None
        if not drift.is_ours:
            is_gone = drift.found is None  # Then the patch alone has its edits.
            backup = free_backup(self.folder / EDITS if is_gone else drift.path)
            self.contents[backup] = self.earlier_edits if is_gone else drift.found
        self.write(drift, drift.fresh.encode() if drift.fresh else None)
        self.edits.pop(drift.path.name, None)
        self.outcomes[drift.path] = Outcome(
            drift.path,
            "wrote" if drift.fresh else "removed",
            backup,
            could_be_plain=self.rendered.could_be_plain
            and drift.path.name == "train.py",
        )

    def keep_edits(self, drift: Drift, takes_new_edits: bool) -> None:
        result = merge_edits(drift, self.rendered.spec, takes_new_edits)
        if result.content != drift.found or drift.base != digest(
            (drift.fresh or "").encode()
        ):
            self.write(drift, result.content)
        self.edits[drift.path.name] = result.edits
        if result.has_conflicts:
            self.outcomes[drift.path] = Outcome(drift.path, "conflict")
        else:
            self.outcomes[drift.path] = Outcome(drift.path, "merged")

    def plan(self, force: bool, takes_new_edits: bool) -> None:
        problems = []
        for drift in drift_of(self.rendered, self.folder, drops_edits=force):
            if drift.is_ours or force:
                self.overwrite(drift)
            elif drift.can_be_merged and (takes_new_edits or drift.edits):
                self.keep_edits(drift, takes_new_edits)
            else:
                problems.append(refusal(drift))
        if problems:
            raise SpecError(*problems)

    def changes(self) -> dict[Path, Content]:
        """In an order that a kill may cut short anywhere."""
        changes = self.journal.opening() | self.contents
        if (edits := joined_sections(self.edits)) != self.earlier_edits:
            path = self.folder / EDITS
            changes[path] = edits or None
            self.outcomes[path] = Outcome(path, "wrote" if edits else "removed")
        if needs_manifest(self.rendered, self.folder):
            manifest = manifest_bytes(
                self.folder, self.rendered.spec, self.rendered.files
            )
            changes[self.folder / MANIFEST] = manifest
        return changes
