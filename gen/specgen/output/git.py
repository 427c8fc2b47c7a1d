"""Running git, for its merges and patches and for what a repository holds."""

import os
import subprocess
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from specgen.language.diagnostics import Problem, SpecError

# A hook gets these from git, and they would point at its repository from anywhere.
PLACES = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_COMMON_DIR", "GIT_PREFIX")
CONFLICT_LABELS = ("your edits", "earlier render", "new render")


def run_git(folder: Path, *words: str, **variables: str) -> tuple[int, bytes, str]:
    """Its status, its output and its complaint."""
    kept = {name: value for name, value in os.environ.items() if name not in PLACES}
    try:
        done = subprocess.run(
            ["git", "--literal-pathspecs", *words],
            cwd=folder,
            env=kept | variables,
            capture_output=True,
            check=False,
        )
    except OSError as error:
        message = f"edited scripts need git, which cannot be run: {error.strerror}"
        raise SpecError(Problem(message)) from None
    return done.returncode, done.stdout, os.fsdecode(done.stderr).strip()


@contextmanager
def scratch_with(files: Mapping[str, bytes]) -> Iterator[Path]:
    try:
        with TemporaryDirectory() as scratch:
            for name, content in files.items():
                Path(scratch, name).write_bytes(content)
            yield Path(scratch)
    except OSError as error:
        message = f"cannot write a temporary file: {error.strerror}"
        raise SpecError(Problem(message, help="nothing was changed")) from None


def on_its_own(scratch: Path, *words: str) -> tuple[int, bytes, str]:
    """Outside of any repository, and with none of the user's settings."""
    return run_git(
        scratch,
        *words,
        GIT_CEILING_DIRECTORIES=str(scratch.resolve().parent),
        GIT_CONFIG_GLOBAL=os.devnull,
        GIT_CONFIG_NOSYSTEM="1",
    )


def merged(
    edited: bytes, base: bytes, fresh: bytes, *options: str
) -> tuple[bytes, int]:
    """The text, and the number of conflicts that are marked in it."""
    files = {"edited": edited, "base": base, "fresh": fresh}
    labels = [word for label in CONFLICT_LABELS for word in ("-L", label)]
    with scratch_with(files) as scratch:
        status, text, complaint = on_its_own(
            scratch, "merge-file", "-p", *options, *labels, *files
        )
    if not 0 <= status <= 127:
        raise SpecError(Problem(f"git cannot merge: {complaint}"))
    return text, status


def patched(name: str, content: bytes, patch: bytes, *options: str) -> bytes | None:
    """None where the patch does not fit. It may hold changes to other files too."""
    with scratch_with({name: content, "patch": patch}) as scratch:
        words = ["apply", "--whitespace=nowarn", f"--include={name}", *options, "patch"]
        status, _, _ = on_its_own(scratch, *words)
        result = scratch / name
        return result.read_bytes() if status == 0 and result.is_file() else None


def revisions_of(path: Path, most: int = 200) -> list[str]:
    """The index, and the commits that changed the file, from the newest on."""
    words = ["log", "--all", "--format=%H", f"--max-count={most}", "--", path.name]
    status, output, _ = run_git(path.parent, *words)
    return ["", "HEAD", *output.decode().split()] if status == 0 else []


def stored(folder: Path, revision: str, name: str) -> bytes | None:
    status, content, _ = run_git(folder, "cat-file", "blob", f"{revision}:./{name}")
    return content if status == 0 else None
