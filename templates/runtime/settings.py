"""Noticing that a script is not the one that wrote a checkpoint."""

import ast
from collections.abc import Callable
from pathlib import Path
from typing import Any

from runtime.aliases import State
from runtime.errors import Refusal, log
from runtime.files import replacing

CHECKPOINT_FORMAT = 1
SOURCE = Path(__file__).read_bytes()


def call_in(builder: Callable[..., Any]) -> str:
    """The first expression of a `build_` function, with its imports spelled out."""
    paths: dict[str, str] = {}
    for node in ast.parse(SOURCE.partition(b"\n# Support code")[0]).body:
        if isinstance(node, ast.ImportFrom):
            paths |= {n.asname or n.name: f"{node.module}.{n.name}" for n in node.names}
        elif isinstance(node, ast.FunctionDef) and node.name == builder.__name__:
            call = getattr(node.body[0], "value", node)
    for name in ast.walk(call):
        if isinstance(name, ast.Name):
            name.id = paths.get(name.id, name.id)
    return ast.unparse(call)


def check_resumable(path: Path, checkpoint: State, new: State, accept: bool) -> None:
    """Refuse another format, and other settings than the `new` ones unless accepted."""
    if checkpoint.get("run", {}).get("format") != CHECKPOINT_FORMAT:
        raise Refusal(
            f"{path} holds no run that this script can resume. Use --load-from for "
            "its weights, or `resume: {from: ..., format: mmcv}` if mmcv wrote it."
        )
    old = checkpoint["run"].get("settings", new)
    keys = [key for key in sorted(old | new) if old.get(key) != new.get(key)]
    changes = "".join(f"\n  {key}: {old.get(key)} -> {new.get(key)}" for key in keys)
    if changes and not accept:
        raise Refusal(
            f"These settings differ from the checkpoint's:{changes}\nGive another "
            f"--work-dir, or --resume-from {path} to go on with the new values."
        )
    if changes:
        log.warning(f"Going on with new settings:{changes}")


def record_source(folder: Path, iteration: int) -> None:
    path = folder / "train.py"
    if path.exists() and path.read_bytes() != SOURCE:
        earlier = folder / f"train.until_iter_{iteration}.py"
        while earlier.exists():
            earlier = earlier.with_suffix(".again.py")
        path.rename(earlier)
        log.warning(f"The script has changed. What {path} held is now {earlier}.")
    with replacing(path) as file:
        file.write(SOURCE)
