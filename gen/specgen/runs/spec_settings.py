"""The settings of the spec that a run was rendered from, as its work folder has them."""

import ast
import json
import zlib
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from specgen.runs.folders import Start

SCRIPT = "train.py"  # It stands for the code that no other setting accounts for.
Settings = dict[str, Any]


def as_value(node: ast.expr) -> Any:
    with suppress(ValueError, TypeError):
        return json.loads(json.dumps(ast.literal_eval(node)))
    return ast.unparse(node)


def is_constant(node: ast.Assign) -> bool:
    has_call = any(isinstance(inner, ast.Call) for inner in ast.walk(node))
    return ast.unparse(node.targets[0]).isupper() and not has_call


def builder_call(node: ast.stmt) -> ast.expr | None:
    """What a function such as `build_model` returns, if that is all it does."""
    if isinstance(node, ast.FunctionDef) and node.name.startswith("build_"):
        first = node.body[0]
        return first.value if isinstance(first, ast.Return) else None
    return None


def plain_settings(code: Sequence[str], datasets: Sequence[str]) -> Settings:
    """A plain script records its code, with the constants and the builders in it."""
    settings: Settings = dict(line.split(": ", 1) for line in datasets)
    rest = []
    for node in ast.parse("\n".join(code)).body:
        if isinstance(node, ast.Assign) and is_constant(node):
            settings[ast.unparse(node.targets[0]).lower()] = as_value(node.value)
        elif call := builder_call(node):
            settings[getattr(node, "name", "").removeprefix("build_")] = ast.unparse(
                call
            )
        else:
            rest.append(ast.unparse(node))
    return settings | {SCRIPT: f"{zlib.crc32(' '.join(rest).encode()):08x}"}


def spec_settings(start: Start) -> Settings:
    """Empty for a run of a release that did not record them."""
    if start.get("code"):
        with suppress(SyntaxError, ValueError, TypeError):  # a damaged record
            return plain_settings(start["code"], start.get("datasets", []))
    recorded = start.get("settings")
    if not isinstance(recorded, dict):
        return {}
    return {
        key: value
        for key, value in recorded.items()
        if key != "seed" and not key.startswith("vars.")
    }


def is_of_data(name: str) -> bool:
    """Such a setting may follow from the seed, as the size of a random split does."""
    return name.startswith(("samples in ", "classes of "))
