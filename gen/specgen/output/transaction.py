"""Changing several files, either all of them or none."""

import os
import shutil
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path

from specgen.language.diagnostics import Problem, SpecError

Content = bytes | Path | None  # a file's bytes, a file to move in its place, or none


def make_folder(folder: Path, undo: ExitStack) -> None:
    if not folder.is_dir():
        make_folder(folder.parent, undo)
        try:
            folder.mkdir()
            undo.callback(folder.rmdir)
        except FileExistsError:
            if not folder.is_dir():  # as `new/..` is by now, or another render's
                raise


def change(path: Path, content: Content, undo: ExitStack) -> Path:
    """Returns where the file's old content waits until all changes are made."""
    old, new = (path.with_name(f".{path.name}.{os.getpid()}.{end}") for end in "01")
    make_folder(path.parent, undo)
    for scratch in (old, new):
        undo.callback(scratch.unlink, missing_ok=True)
    if isinstance(content, Path):
        new = content
    elif content is not None:
        new.write_bytes(content)
    if os.path.lexists(path):
        shutil.copy2(path, old, follow_symlinks=False)
        if content is not None and path.exists():
            shutil.copymode(path, new)
        undo.callback(old.replace, path)
    else:
        undo.callback(path.unlink, missing_ok=True)
    if content is None:
        path.unlink()
    else:
        new.replace(path)
    if isinstance(content, Path):  # Whoever staged it may go by its presence.
        undo.callback(content.touch)
    return old


def change_files(
    contents: Mapping[Path, Content], hint: str | None = "nothing was changed"
) -> None:
    """None removes a file. After an error or Ctrl-C, everything is as it was."""
    copies = []
    with ExitStack() as undo:
        for path, content in contents.items():
            try:
                copies.append(change(path, content, undo))
            except OSError as error:
                message = f"cannot write `{path}`: {error.strerror}"
                raise SpecError(Problem(message, help=hint)) from None
        undo.pop_all()
    for copy in copies:
        copy.unlink(missing_ok=True)
