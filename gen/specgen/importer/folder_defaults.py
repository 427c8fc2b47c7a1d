"""YAML as BEVFusion keeps it: a `default.yaml` in each folder, and `${expressions}`."""

import ast
import os
from collections.abc import Mapping
from functools import reduce
from pathlib import Path
from typing import Any

from specgen.importer.reading import read_config
from specgen.language.diagnostics import Place, Problem, SpecError

SYNTAX = (
    ast.Expression, ast.Constant, ast.Name, ast.Load, ast.Attribute, ast.Subscript,
    ast.Slice, ast.List, ast.Tuple, ast.BinOp, ast.UnaryOp, ast.operator, ast.unaryop,
    ast.Call,
)  # fmt: skip
LENGTH_KEYS = ("runner", "total_epochs", "total_iters", "train_cfg")
FUNCTIONS = {f.__name__: f for f in (abs, float, int, len, max, min, round, str, sum)}


class Unfilled(SpecError):
    """An expression that has no value."""


def defaults_above(path: Path) -> list[Path]:
    """Outermost first, from the nearest `configs` folder or else the current one."""
    path = Path(os.path.abspath(path))
    tops = [folder for folder in path.parents if folder.name == "configs"]
    tops += [folder for folder in path.parents if folder == Path.cwd()]
    top = [*tops, path.parent][0]
    files = [f / "default.yaml" for f in path.parents if f.is_relative_to(top)]
    return [file for file in reversed(files) if file.is_file() and file != path]


def merged(base: Any, over: Any) -> Any:
    if not (isinstance(base, Mapping) and isinstance(over, Mapping)):
        return over
    return {**base, **{key: merged(base.get(key), over[key]) for key in over}}


class Names(dict[str, Any]):
    """The config's top-level values, each filled in when it is first asked for."""

    def __init__(self, config: Mapping[str, Any], path: Path) -> None:
        self.config = config
        self.path = path
        self.open = list[str]()

    def __missing__(self, name: str) -> Any:
        if name in self.open:
            raise ValueError(f"`{name}` is defined by itself")
        value = self.config[name]
        self.open.append(name)
        self[name] = self.filled(value, name)
        self.open.pop()
        return self[name]

    def filled(self, value: Any, key: str) -> Any:
        if isinstance(value, Mapping):
            return {k: self.filled(v, f"{key}.{k}") for k, v in value.items()}
        if isinstance(value, list):
            return [self.filled(v, f"{key}[{i}]") for i, v in enumerate(value)]
        if isinstance(value, str) and value.startswith("${") and value.endswith("}"):
            return self.value_of(value, key)
        return value

    def value_of(self, text: str, key: str) -> Any:
        import simpleeval  # type: ignore[import-untyped]

        try:
            tree = ast.parse(text[2:-1].strip(), mode="eval")
            for node in ast.walk(tree):
                is_call = isinstance(node, ast.Call)
                callee = getattr(getattr(node, "func", None), "id", "")
                if not isinstance(node, SYNTAX) or (
                    is_call and callee not in FUNCTIONS
                ):
                    raise ValueError("it is more than names, items and arithmetic")
            reader = simpleeval.EvalWithCompoundTypes(
                names=self, functions=dict(FUNCTIONS)
            )
            reader.nodes[ast.Attribute] = lambda n: reader._eval(n.value)[n.attr]
            return reader.eval(text, tree.body)
        except Unfilled:
            raise
        except Exception as error:  # noqa: BLE001 - any operator can fail
            cause = f"there is no {error}" if type(error) is KeyError else error
            message = f"cannot fill in `{text}` at `{key}`: {cause}"
            raise Unfilled(Problem(message, Place(str(self.path)))) from None


def read_with_defaults(path: Path) -> tuple[dict[str, Any], int]:
    """The config, and how many files of defaults went into it."""
    config = read_config(path)
    if path.suffix not in (".yaml", ".yml") or b"_base_" in path.read_bytes():
        return config, 0
    stands_alone = "model" in config and not config.keys().isdisjoint(LENGTH_KEYS)
    if stands_alone and b"${" not in path.read_bytes():
        return config, 0
    defaults = defaults_above(path)
    whole = reduce(merged, [*map(read_config, defaults), config])
    names = Names(whole, path)
    try:
        return {name: names[name] for name in whole}, len(defaults)
    except Unfilled:
        if defaults or path.stem == "default":
            raise
        return config, 0  # Then `${...}` is text.
