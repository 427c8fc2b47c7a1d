"""Noticing edits to the user's own modules."""

import ast
import os
import re
import sys
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any


def imported_files() -> list[Path]:
    """The sources of the modules that are imported, but for installed ones."""
    names = [
        getattr(m, "__dict__", {}).get("__file__") for m in list(sys.modules.values())
    ]
    return [
        Path(os.path.abspath(name))
        for name in map(str, names)
        if name.endswith(".py")
        and not re.search(r"(site|dist)-packages|/lib/python3", name)
    ]


def without_docstrings(tree: ast.Module) -> ast.Module:
    for node in ast.walk(tree):
        is_block = isinstance(node, (ast.Module, ast.ClassDef, ast.FunctionDef))
        block: Any = node
        if is_block and ast.get_docstring(block) is not None:
            del block.body[0]
    return tree


def checksums_of(source: bytes) -> list[int]:
    """Of the bytes, and of the code without its comments and layout."""
    try:
        code = ast.unparse(without_docstrings(ast.parse(source))).encode()
    except SyntaxError:
        code = source
    return [zlib.crc32(source), zlib.crc32(code)]


class Modules:
    """Checksums of the modules below `folders` that the run has imported, by path."""

    def __init__(self, folders: Sequence[str]) -> None:
        self.folders = [Path(os.path.abspath(folder)) for folder in folders]
        self.checksums: dict[str, list[int]] = {}
        self.sources: dict[str, bytes] = {}  # Parsing them all would slow the start.
        self.notice_imports()

    def notice_imports(self) -> None:
        for path in set(imported_files()) - {Path(os.path.abspath(__file__))}:
            for folder in filter(path.is_relative_to, self.folders):
                name = path.relative_to(folder).as_posix()
                if name not in self.checksums and path.is_file():
                    self.sources.setdefault(name, path.read_bytes())
                break

    def changed_since(self, saved: dict[str, list[int]]) -> list[str]:
        changed = []
        for name, (of_bytes, of_code) in saved.items():
            paths = [
                folder / name for folder in self.folders if (folder / name).is_file()
            ]
            source = self.sources.get(name) or b"".join(map(Path.read_bytes, paths[:1]))
            if zlib.crc32(source) != of_bytes and checksums_of(source)[1] != of_code:
                changed.append(name)
        return sorted(changed) if self.folders else []

    def state_dict(self) -> dict[str, list[int]]:
        self.notice_imports()
        self.checksums |= {
            name: checksums_of(text) for name, text in self.sources.items()
        }
        self.sources.clear()
        return dict(sorted(self.checksums.items()))

    def load_state_dict(self, saved: dict[str, list[int]]) -> None:
        """The run may import some of them only later."""
        for name, checksums in saved.items():
            if name not in self.sources:
                paths = [folder / name for folder in self.folders]
                for path in filter(Path.is_file, reversed(paths)):
                    self.sources[name] = path.read_bytes()
            if zlib.crc32(self.sources.get(name, b"-")) == checksums[0]:
                self.checksums[name] = checksums
                del self.sources[name]
