"""What makes an experiment, and how two differ."""

import argparse
import ast
import difflib
import hashlib
import json
import os
import zlib
from collections.abc import Callable, Sequence, Sized
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from torch.utils.data import IterableDataset

from parts.datasets.labels import classes_of
from parts.files.unpickling import load_safely
from parts.records.modules import Modules, bare_code
from parts.records.run_flags import flags_in
from parts.records.secrets import usable_flags, without_passwords
from runtime.core.names import SOURCE, State
from runtime.folder.work_folder import WorkFolder


@cache
def parsed_script() -> ast.Module:
    return bare_code(SOURCE)


def call_in(builder: Callable[..., Any]) -> str:
    """The call that a `build_` function makes, as text with its imports spelled out."""
    paths = {}  # by the name that the script imports
    for node in parsed_script().body:
        if isinstance(node, ast.ImportFrom):
            for alias in node.names:
                paths[alias.asname or alias.name] = f"{node.module}.{alias.name}"
        elif isinstance(node, ast.FunctionDef) and node.name == builder.__name__:
            first_line = node.body[0]
    call = ast.parse(ast.unparse(getattr(first_line, "value", first_line)))
    for name in ast.walk(call):
        if isinstance(name, ast.Name):
            name.id = paths.get(name.id, name.id)
    return ast.unparse(call)


def code_checksum() -> int:
    """Of this script, but for its comments, its layout and what changes no result."""
    lines = SOURCE.splitlines()

    def is_harmless(node: ast.stmt) -> bool:
        own = lines[node.lineno - 1 : node.end_lineno]
        is_marked = any(line.endswith(b"# changes no result") for line in own)
        is_constant = isinstance(node, ast.Assign) and is_marked
        return is_constant or getattr(node, "name", "") == "make_parser"

    statements = [
        ast.unparse(node) for node in parsed_script().body if not is_harmless(node)
    ]
    return zlib.crc32(without_passwords("\n".join(statements)).encode())


def is_as_rendered() -> bool:
    """Whether the manifest beside this script vouches that nobody has edited it."""
    digest = hashlib.sha256(SOURCE.replace(b"\r\n", b"\n")).hexdigest()
    with suppress(OSError, ValueError, LookupError):
        manifest = json.loads(Path(__file__).with_name("manifest.json").read_bytes())
        return bool(manifest["files"]["train.py"] == digest)
    return False


def adopt_flags(
    parser: argparse.ArgumentParser,
    given: argparse.Namespace,
    path: str,
    others: Sequence[str],
) -> None:
    """Make the flags of the run that saved `path` the defaults, but for `others`."""
    file = Path(path).expanduser()
    try:
        checkpoint = load_safely(
            file / "rest.pth" if file.is_dir() else file, mmap=True
        )
        saved = flags_in(checkpoint)
    except Exception:  # noqa: BLE001 - It is no checkpoint of a script, or damaged.
        return
    names = sorted(saved.keys() & vars(given).keys() - set(others))
    flags = usable_flags(parser, given, {name: saved[name] for name in names})
    parser.set_defaults(**flags)
    if flags and os.getenv("RANK", "0") == "0":
        shown = without_passwords(flags)
        print(f"Unless they are given, these flags are the run's: {shown}")


def describe_datasets(train_set: Any, val_set: Any = None) -> State:
    facts: State = {"classes of data.train": classes_of(train_set)}
    if val_set is not None:
        facts["classes of data.val"] = classes_of(val_set)
    if isinstance(val_set, Sized) and not isinstance(val_set, IterableDataset):
        facts["samples in data.val"] = len(val_set)
    return facts


def differences(old: State, new: State, keys: Any) -> dict[str, str]:
    old = without_passwords(old)
    return {
        key: f"{old.get(key)} -> {new.get(key)}"
        for key in sorted(keys)
        if old.get(key) != new.get(key)
    }


class Experiment:
    """All that decides a run's result. A run continues by itself only while it is the same."""

    def __init__(
        self,
        folder: WorkFolder,
        settings: State,
        options: State,
        datasets: State,
        flags: State,
        modules: Modules,
    ) -> None:
        self.folder = folder
        self.settings = without_passwords(settings)
        self.options = without_passwords(options)
        self.datasets = datasets
        self.flags = folder.secrets.hidden(flags)
        self.modules = modules
        self.script = {"checksum": code_checksum(), "is_as_rendered": is_as_rendered()}

    def state_dict(self) -> State:
        return {
            "settings": self.settings,
            "options": self.options,
            "datasets": self.datasets,
            "script": self.script,
            "modules": self.modules.state_dict(),
        }

    def changes_since(self, checkpoint: State) -> dict[str, str]:
        """By key. A checkpoint is held to what it has recorded."""
        run = checkpoint["run"]
        settings = run.get("settings", self.settings)
        keys = self.settings.keys() | {k for k in settings if not k.startswith("vars.")}
        changes = differences(settings, self.settings, keys)
        options = run.get("options", self.options)
        changes |= differences(options, self.options, options | self.options)
        datasets = run.get("datasets", {})  # With --no-validate, one is not built.
        changes |= differences(datasets, self.datasets, datasets.keys() & self.datasets)
        flags = flags_in(checkpoint)
        names = (flags.keys() & self.flags) - {"seed"}
        for name, change in differences(flags, self.flags, names).items():
            changes[name if name == "load_from" else f"vars.{name}"] = change
        for name in self.modules.changed_since(run.get("modules", {})):
            changes[name] = "its code has changed"
        if not changes and self.was_edited_since(run.get("script", self.script)):
            changes["train.py"] = f"its code has changed{self.edits()}"
        return changes

    def was_edited_since(self, script: State) -> bool:
        """Two scripts as `specgen render` wrote them differ in their settings alone."""
        are_renders = script["is_as_rendered"] and self.script["is_as_rendered"]
        return script["checksum"] != self.script["checksum"] and not are_renders

    def edits(self) -> str:
        """The start of a diff from the work folder's copy of the script."""
        copy = self.folder.path / "train.py"
        old = copy.read_bytes() if copy.exists() else SOURCE
        texts = [text.decode(errors="replace").splitlines() for text in (old, SOURCE)]
        lines = list(difflib.unified_diff(texts[0], texts[1], n=0, lineterm=""))
        return "".join(f"\n    {line}" for line in lines[2:60])

    def go_on_from(self, checkpoint: State) -> None:
        """Keep watching what the run has met, and this start has not yet."""
        self.datasets = checkpoint["run"].get("datasets", {}) | self.datasets
        for name in checkpoint["run"].get("modules", {}):
            self.modules.watch(name)
