"""Bringing an output folder up to date without losing anyone's work."""

import itertools
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from specgen.language.diagnostics import Problem, SpecError
from specgen.output.batch import Rendered
from specgen.output.drift import Drift, State, drift_of, orphans, rival
from specgen.output.manifest import MANIFEST, hashes_of, manifest_bytes, read_manifest
from specgen.output.transaction import change_files


@dataclass(frozen=True)
class Outcome:
    """What happened to one file. An orphan that stays is `kept`, for a `reason`."""

    path: Path
    action: Literal["wrote", "unchanged", "removed", "kept"]
    backup: Path | None = None
    reason: str = ""
    could_be_plain: bool = False  # for a full script that was written


def refusal(drift: Drift) -> Problem:
    verb = "remove" if drift.fresh is None else "overwrite"
    hint = (
        "give one of the two specs another `name`"
        if drift.state is State.TAKEN
        else "`--check` shows the difference. Move it into the spec, or copy the file "
        "elsewhere and own it; then pass `--force`, which keeps a backup"
    )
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


def update_output(
    rendered: Sequence[Rendered], output: Path, force: bool, prune: bool
) -> list[Outcome]:
    drifts = [list(drift_of(each, output / each.name)) for each in rendered]
    foreign = [drift for own in drifts for drift in own if not drift.is_ours]
    if foreign and not force:
        raise SpecError(*map(refusal, foreign))

    backups = {drift.path: free_backup(drift.path) for drift in foreign}
    contents = {backups[drift.path]: drift.found for drift in foreign}
    outcomes: dict[Path, Outcome] = {}
    for each, own in zip(rendered, drifts, strict=True):
        folder = output / each.name
        for name in each.files:
            outcomes[folder / name] = Outcome(folder / name, "unchanged")
        for drift in own:
            contents[drift.path] = drift.fresh.encode() if drift.fresh else None
            outcomes[drift.path] = Outcome(
                drift.path,
                "wrote" if drift.fresh else "removed",
                backups.get(drift.path),
                could_be_plain=each.could_be_plain and drift.path.name == "train.py",
            )
        if needs_manifest(each, folder):
            contents[folder / MANIFEST] = manifest_bytes(folder, each.spec, each.files)

    pruned = []
    for folder, own in orphans(rendered, output).items():
        if prune and all(drift.is_ours for drift in own):
            pruned.append(folder)
            contents |= dict.fromkeys([*(d.path for d in own), folder / MANIFEST])
            outcomes |= {d.path: Outcome(d.path, "removed") for d in own}
        else:
            outcomes |= {d.path: Outcome(d.path, "kept", None, d.reason) for d in own}

    change_files(contents)
    for folder in pruned:
        with suppress(OSError):  # Whatever else lies in it is the user's.
            folder.rmdir()
    return list(outcomes.values())
