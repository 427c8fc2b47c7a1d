"""The script's calls as text, for comparing them with a checkpoint's."""

import ast
from collections.abc import Callable
from typing import Any

from runtime.core.names import SOURCE
from runtime.slots import has

SCRIPT = ast.parse(SOURCE)


def call_in(builder: Callable[..., Any]) -> str:
    """What a `build_` function does, as text with its imports spelled out."""
    paths: dict[str, str] = {}
    for node in SCRIPT.body:
        if isinstance(node, ast.ImportFrom):
            paths |= {n.asname or n.name: f"{node.module}.{n.name}" for n in node.names}
        elif isinstance(node, ast.FunctionDef) and node.name == builder.__name__:
            first, *rest = node.body[bool(ast.get_docstring(node)) :]
            if has.moves_builders:
                if node.name in ("build_loss", "build_batch_transform"):
                    rest = rest[:-1]  # That line only moves it to the device.
            call = node if rest else getattr(first, "value", node)
    for name in [node for node in ast.walk(call) if isinstance(node, ast.Name)]:
        name.id = paths.get(name.id, name.id)
    return ast.unparse(call)
