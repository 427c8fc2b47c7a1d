"""Reading specs from the working tree, or from a revision in git."""

import os
import subprocess
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from specgen.checks.experiment import Experiment, load_experiment
from specgen.language.diagnostics import Place, Problem, SpecError
from specgen.language.inherit import read_layers
from specgen.language.sources import read_text, spec_text
from specgen.output.discover import is_spec, specs_below


def git(*arguments: str, stdin: bytes = b"") -> bytes:
    try:
        done = subprocess.run(
            ["git", *arguments], input=stdin, capture_output=True, check=False
        )
    except OSError as error:
        raise SpecError(Problem(f"cannot run git: {error.strerror}")) from None
    if done.returncode:
        cause = os.fsdecode(done.stderr).strip().removeprefix("fatal: ")
        raise SpecError(Problem(f"git: {cause}"))
    return done.stdout


def repository_root() -> Path:
    return Path(os.fsdecode(git("rev-parse", "--show-toplevel")).removesuffix("\n"))


def from_here(path: Path) -> Path:
    """One spelling for each file, so that the two sides of a comparison can be paired."""
    return Path(os.path.relpath(os.path.realpath(path.parent))) / path.name


def listed(root: Path, *command: str) -> list[Path]:
    names = git("-C", str(root), *command).split(b"\0")
    return [Path(os.fsdecode(name)) for name in names if name]


class Tree:
    """The files as they lie on the disk."""

    def label(self, path: Path | str) -> str:
        return str(path)

    def read(self, path: Path, named_at: Place | None = None) -> str:
        return read_text(path, named_at)

    def is_file(self, path: Path) -> bool:
        return os.path.isfile(path)

    def is_folder(self, path: Path) -> bool:
        return os.path.isdir(path)

    def specs_below(self, folder: Path) -> list[Path]:
        return list(specs_below(folder))

    def all_specs(self) -> list[Path]:
        """Every file of the repository that may be a spec, unless git ignores it."""
        root = repository_root()
        files = listed(
            root, "ls-files", "-z", "--cached", "--others", "--exclude-standard"
        )
        return [from_here(root / file) for file in files if is_spec(file)]

    def bases(self, path: Path) -> list[Path]:
        """What `path` extends at any depth. A file that is no spec extends nothing."""
        try:
            if "extends" not in self.read(path):
                return []
            return [from_here(file) for file in read_layers(path, [], self.read)][:-1]
        except SpecError:
            return []

    def load(self, path: Path) -> Experiment:
        def labelled(place: Place | None) -> Place | None:
            return place and replace(place, file=self.label(place.file))

        try:
            return load_experiment(path, self.read)
        except SpecError as error:
            problems = [
                replace(p, place=labelled(p.place), other=labelled(p.other))
                for p in error.problems
            ]
            raise SpecError(*problems) from None


class Revision(Tree):
    """The files as a commit holds them. Those outside the repository come from the disk."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.root = repository_root()
        try:
            found = git("rev-parse", "--verify", "--end-of-options", f"{name}^{{tree}}")
        except SpecError:
            raise SpecError(Problem(f"git knows no revision `{name}`")) from None
        self.tree = found.decode().strip()
        self.texts: dict[Path, str] = {}

    @cached_property
    def files(self) -> set[Path]:
        names = listed(self.root, "ls-tree", "-rz", "--name-only", self.tree)
        return {self.root / name for name in names}

    def label(self, path: Path | str) -> str:
        return f"{self.name}:{path}"

    def read(self, path: Path, named_at: Place | None = None) -> str:
        full = Path(os.path.abspath(path))
        if not full.is_relative_to(self.root):
            return read_text(path, named_at)
        if full not in self.texts:
            wanted = f"{self.tree}:{full.relative_to(self.root).as_posix()}\n"
            answer = git(
                "cat-file", "--batch", "--follow-symlinks", stdin=os.fsencode(wanted)
            )
            header, _, content = answer.partition(b"\n")
            if header.split()[1] != b"blob":
                raise SpecError(
                    Problem(f"`{self.name}` has no file `{path}`", named_at)
                )
            self.texts[full] = spec_text(content.removesuffix(b"\n"), path)
        return self.texts[full]

    def is_file(self, path: Path) -> bool:
        return Path(os.path.abspath(path)) in self.files

    def is_folder(self, path: Path) -> bool:
        full = Path(os.path.abspath(path))
        return any(full in file.parents for file in self.files)

    def specs_below(self, folder: Path) -> list[Path]:
        full = Path(os.path.abspath(folder))
        below = [file.relative_to(full) for file in self.files if full in file.parents]
        return sorted(folder / file for file in below if is_spec(file))

    def all_specs(self) -> list[Path]:
        return [from_here(file) for file in self.specs_below(self.root)]


def locate(side: str) -> tuple[Tree, Path]:
    """A path, or `REV:path`. As in git, that starts at the top unless it starts with `./`."""
    name, colon, rest = side.partition(":")
    if not colon or os.path.lexists(side):
        return Tree(), Path(side)
    revision = Revision(name)
    start = (
        Path.cwd()
        if Path(rest).anchor or rest.split("/")[0] in (".", "..")
        else revision.root
    )
    path = Path(os.path.relpath(start / rest))
    if not (revision.is_file(path) or revision.is_folder(path)):
        is_here = revision.is_file(Path(rest)) or revision.is_folder(Path(rest))
        hint = f"did you mean `{name}:./{rest}`?" if is_here else None
        raise SpecError(Problem(f"`{name}` has no `{rest}`", help=hint))
    return revision, path
