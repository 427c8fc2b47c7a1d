"""The script's own text."""

import ast
from collections.abc import Callable
from pathlib import Path
from typing import Any

from runtime.errors import log
from runtime.files import replacing

SOURCE = Path(__file__).read_bytes()


def call_in(builder: Callable[..., Any]) -> str:
    """The first expression of a `build_` function, with its imports spelled out."""
    paths: dict[str, str] = {}
    for node in ast.parse(SOURCE.partition(b"\n# Support code")[0]).body:
        if isinstance(node, ast.ImportFrom):
            paths |= {n.asname or n.name: f"{node.module}.{n.name}" for n in node.names}
        elif isinstance(node, ast.FunctionDef) and node.name == builder.__name__:
            first = node.body[bool(ast.get_docstring(node))]
            call = getattr(first, "value", node)
    for name in ast.walk(call):
        if isinstance(name, ast.Name):
            name.id = paths.get(name.id, name.id)
    return ast.unparse(call)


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
