"""What differs between two specs, two folders of specs, or two revisions of either."""

import os
from functools import cached_property
from pathlib import Path

from specgen.checks.experiment import Experiment
from specgen.emit.rendering import render_files
from specgen.language.diagnostics import Problem, SpecError
from specgen.output.discover import AnyPath, all_or_errors, attempt
from specgen.output.patches import unified_diff
from specgen.review.changes import Change, Comparison, Reach, SettingChange
from specgen.review.edited_scripts import recorded_edits, with_edits
from specgen.review.revisions import Revision, Tree, from_here, locate
from specgen.review.settings import settings_of
from specgen.review.work_folders import compare_runs, is_work_folder


def setting_changes(before: Experiment, after: Experiment) -> list[SettingChange]:
    old, new = ({s.key: s for s in settings_of(e.spec)} for e in (before, after))
    changes = []
    for key in new | old:
        pair = [side.get(key) for side in (old, new)]
        values = [setting.value if setting else None for setting in pair]
        # Defaults that merely come and go with their section are no news.
        if values[0] != values[1] and any(s and s.place for s in pair):
            changes.append(SettingChange(key, *values))
    sections = list(dict.fromkeys(key.split(".")[0] for key in new | old))
    return sorted(changes, key=lambda c: sections.index(c.key.split(".")[0]))


class Sides:
    """Two trees, and the experiments compared between them so far."""

    def __init__(self, old: Tree, new: Tree, output: Path) -> None:
        self.output = output
        self.old = old
        self.new = new
        self.changes: dict[tuple[Path | None, Path | None], Change] = {}

    def compare(self, first: Path | None, second: Path | None) -> Change:
        if (first, second) in self.changes:
            return self.changes[first, second]
        present = [(t, p) for t, p in ((self.old, first), (self.new, second)) if p]
        loaded = all_or_errors(attempt(tree.load, path) for tree, path in present)
        labels = [tree.label(path) for tree, path in present]
        settings = []
        patches = {}
        if first and second:
            settings = setting_changes(*loaded)
            sides = zip((self.old, self.new), loaded, strict=True)
            edits = [
                recorded_edits(tree, self.output / each.name) for tree, each in sides
            ]
            old, new = with_edits([render_files(each) for each in loaded], edits)
            patches = {
                name: unified_diff(
                    old.get(name, ""),
                    new.get(name, ""),
                    f"a/{loaded[0].name}/{name}",
                    f"b/{loaded[1].name}/{name}",
                )
                for name in old | new
                if old.get(name) != new.get(name)
            }
        before = labels[0] if first else None
        after = labels[-1] if second else None
        change = Change(loaded[-1].name, before, after, settings, patches)
        return self.changes.setdefault((first, second), change)

    def compare_versions(self, path: Path) -> Change:
        first, second = (
            path if t.is_file(path) else None for t in (self.old, self.new)
        )
        return self.compare(first, second)

    @cached_property
    def heirs(self) -> dict[Path, set[Path]]:
        """The specs in the repository that extend each base, on either side."""
        heirs: dict[Path, set[Path]] = {}
        for tree in (self.old, self.new):
            for spec in tree.all_specs():
                for base in tree.bases(spec):
                    heirs.setdefault(base, set()).add(spec)
        return heirs

    def is_only_a_base(self, path: Path) -> bool:
        """Whether others extend it, and it is no whole spec on either side."""
        return path in self.heirs and all(
            isinstance(attempt(tree.load, path), SpecError)
            for tree in (self.old, self.new)
        )

    def compare_heirs(self, base: Path) -> list[Change]:
        heirs = [
            p for p in sorted(self.heirs.get(base, ())) if not self.is_only_a_base(p)
        ]
        return all_or_errors(attempt(self.compare_versions, path) for path in heirs)

    def reaches(self, specs: list[Path]) -> list[Reach]:
        """For each changed base among `specs` and what they extend."""
        trees = (self.old, self.new)
        files = {base for tree in trees for spec in specs for base in tree.bases(spec)}
        found = []
        for base in sorted(files.union(specs) & self.heirs.keys()):
            old, new = (tree.is_file(base) and tree.read(base) for tree in trees)
            if old != new:
                heirs = self.compare_heirs(base)
                touched = [change.name for change in heirs if change.patches]
                found.append(Reach(base, [change.name for change in heirs], touched))
        return found


def compare_folders(sides: Sides, first: Path, second: Path) -> list[Change]:
    old = {path.relative_to(first): path for path in sides.old.specs_below(first)}
    new = {path.relative_to(second): path for path in sides.new.specs_below(second)}
    if not (old or new):
        raise SpecError(Problem(f"there is no spec below `{first}` or `{second}`"))
    return all_or_errors(
        attempt(lambda name: sides.compare(old.get(name), new.get(name)), name)
        for name in sorted(old | new)
    )


def diff(before: AnyPath, after: AnyPath, output: AnyPath = "generated") -> Comparison:
    """Each side is a spec, a folder of specs, `REV:path` of either, or a work folder.

    Two revisions of a base spec also stand for the specs that extend it. Each
    script is compared with the hand edits that are recorded for it below `output`.
    """
    are_runs = [is_work_folder(Path(side)) for side in (before, after)]
    if all(are_runs):
        return Comparison([compare_runs(Path(before), Path(after))], [])
    if any(are_runs):
        raise SpecError(
            Problem(f"only one of `{before}` and `{after}` is a work folder")
        )
    (old, first), (new, second) = (locate(os.fspath(side)) for side in (before, after))
    sides = Sides(old, new, Path(output))
    in_git = isinstance(old, Revision) or isinstance(new, Revision)
    are_versions = in_git and from_here(first) == from_here(second)
    if are_versions:
        first = second = from_here(first)
    if old.is_folder(first) and new.is_folder(second):
        changes = compare_folders(sides, first, second)
        specs = [*old.specs_below(first), *new.specs_below(second)]
    elif old.is_folder(first) or new.is_folder(second):
        raise SpecError(Problem(f"only one of `{before}` and `{after}` is a folder"))
    else:
        specs = [first]
        is_base = are_versions and sides.is_only_a_base(first)
        changes = [] if is_base else [sides.compare(first, second)]
        changes += sides.compare_heirs(first) if are_versions else []
    return Comparison(changes, sides.reaches(specs) if are_versions else [])
