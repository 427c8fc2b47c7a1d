"""Bringing an output folder up to date without losing anyone's work."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from specgen.language.diagnostics import Problem, SpecError
from specgen.output.bases import keep_render
from specgen.output.batch import Rendered
from specgen.output.discover import all_or_errors
from specgen.output.drift import orphans
from specgen.output.edits import EDITABLE
from specgen.output.folder_update import FolderUpdate, Outcome
from specgen.output.manifest import MANIFEST, read_manifest
from specgen.output.transaction import Content, change_files


def planned(
    rendered: Rendered, output: Path, force: bool, merge: bool
) -> FolderUpdate | SpecError:
    try:
        update = FolderUpdate(rendered, output / rendered.name)
        update.plan(force, merge)
    except SpecError as error:
        return error
    return update


def refuse_conflicts(outcomes: dict[Path, Outcome]) -> None:
    hint = "run `specgen render`, resolve the markers that it leaves, and add `--merge`"
    problems = [
        Problem(f"the edits of `{path}` conflict with its new render", help=hint)
        for path, outcome in outcomes.items()
        if outcome.action == "conflict"
    ]
    if problems:
        raise SpecError(*problems)


def update_output(
    rendered: Sequence[Rendered],
    output: Path,
    force: bool = False,
    prune: bool = False,
    merge: bool = False,
    leaves_conflicts: bool = True,
) -> list[Outcome]:
    updates = all_or_errors(planned(each, output, force, merge) for each in rendered)
    contents: dict[Path, Content] = {}
    outcomes: dict[Path, Outcome] = {}
    for update in updates:
        contents |= update.changes()
        outcomes |= update.outcomes
    if not leaves_conflicts:
        refuse_conflicts(outcomes)

    pruned = []
    for folder, own in orphans(rendered, output).items():
        if prune and all(drift.is_ours for drift in own):
            pruned.append(folder)
            contents |= dict.fromkeys([*(d.path for d in own), folder / MANIFEST])
            outcomes |= {d.path: Outcome(d.path, "removed") for d in own}
        else:
            outcomes |= {d.path: Outcome(d.path, "kept", None, d.reason) for d in own}

    for update in updates:
        files = update.rendered.files
        record = read_manifest(update.folder)
        for name in files.keys() & EDITABLE:
            keep_render(
                files[name].encode(), record.hashes.get(name, "") if record else ""
            )
    change_files(contents)
    for update in updates:
        update.journal.close()
    for folder in pruned:
        with suppress(OSError):  # Whatever else lies in it is the user's.
            folder.rmdir()
    return list(outcomes.values())
