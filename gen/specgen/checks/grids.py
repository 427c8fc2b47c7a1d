"""Reading `sweep`: grids of values, each of which a flag of the script can carry."""

import math
import re
from collections.abc import Iterator
from typing import Any

from specgen.checks.wording import TYPE_NAMES, as_yaml, misfit, value_hint
from specgen.language.diagnostics import Problem, did_you_mean, listing
from specgen.language.nodes import Node

Grid = Node  # a mapping from names to lists of values
KINDS = {bool: "boolean", int: "integer", float: "number", str: "string"}
# NUL, what Python or a shell takes for the end of a line, and what UTF-8 cannot hold.
OFF_THE_LINE = re.compile("[\0\n\v\f\r\x1c-\x1e\x85\u2028\u2029\ud800-\udfff]")


class Unfit(Exception):
    """A value that its flag cannot carry. The argument is the `Problem`."""


def kind_of(default: Node) -> type:
    """The type that a var's flag gives its value, or each item of its list."""
    types = {type(item.value) for item in default} or {str}
    return float if float in types else types.pop()


def scalar(name: str, node: Node, kind: type) -> Node:
    value = node.value
    if node.parts:
        hint = "write the value, or `$${` for a literal `${`"
        raise Unfit(Problem("a value in `sweep` cannot use a var", node.place, hint))
    if kind is float and type(value) is int and abs(value) < 1e308:
        value = float(value)
    elif kind is int and type(value) is float and value.is_integer():
        value = int(value)
    if type(value) is not kind or (isinstance(value, float) and math.isnan(value)):
        rules = {"type": KINDS[kind]}
        message = f"`{name}` {misfit('type', node, rules)}"
        is_fraction = kind is int and type(value) is float and name != "seed"
        advice = "a flag has the type of its var; write a float's default as in `1.0`"
        raise Unfit(
            Problem(
                message, node.place, advice if is_fraction else value_hint(node, rules)
            )
        )
    if isinstance(value, str) and OFF_THE_LINE.search(value):
        hint = "each run is one line of sweep.txt"
        raise Unfit(Problem(f"`{name}` must be one line of text", node.place, hint))
    if value == "--":  # argparse drops it, even after `=`.
        raise Unfit(Problem("a flag cannot carry the text `--`", node.place))
    return node.holding(value)


def typed(name: str, node: Node, default: Node) -> Node:
    """The value as the script's flag will read it."""
    kind = kind_of(default)
    if not node.exists and not default.exists:
        return node
    if not isinstance(default.value, list):
        return scalar(name, node, kind)
    if not isinstance(node.value, list):
        message = f"`{name}` must be {TYPE_NAMES['array']} in each run, as its var is"
        hint = f"write a list of lists, such as `{name}: [[1, 2], [3]]`"
        raise Unfit(Problem(message, node.place, hint))
    items = [scalar(name, item, kind) for item in node]
    if len(items) > 1:
        for item in items:
            # srun takes a lone `:` for the start of another command.
            if re.fullmatch(r"-.*|:" if kind is str else "-inf", str(item.value)):
                message = f"a flag cannot carry `{as_yaml(item.value)}` within a list"
                raise Unfit(Problem(message, item.place))
    return node.holding(items)


def unknown(name: Any, node: Node, spec: Node, known: list[str]) -> Problem:
    if name in dict(spec["vars"].items()):
        message = f"sweeping `{name}` has no effect, since nothing uses `${{{name}}}`"
        return Problem(message, node.where, "use it or remove it")
    hint = did_you_mean(str(name), known) or (
        f"`sweep` can name {listing(known)}. To sweep another value, "
        "declare it under `vars`, and put `${name}` in its place"
    )
    return Problem(f"unknown var `{name}` in `sweep`", node.where, hint)


def axes(grid: Node, spec: Node, problems: list[Problem]) -> Iterator[tuple[str, Node]]:
    used = spec.variables()
    defaults = {name: node for name, node in spec["vars"].items() if name in used}
    defaults["seed"] = Node(0)
    for name, node in grid.items():
        if not node.exists:  # `null` takes an inherited name out.
            continue
        if name not in defaults:
            problems.append(unknown(name, node, spec, list(defaults)))
            continue
        if node.value == []:
            problems.append(Problem(f"`sweep` has no value for `{name}`", node.place))
        values = []
        written = [node] if node.parts else list(node)
        for value in written:
            try:
                values.append(typed(name, value, defaults[name]))
            except Unfit as error:
                problems.append(error.args[0])
        yield name, node.holding(values)


def read_grids(spec: Node, problems: list[Problem]) -> list[Grid]:
    """Names are sorted, with `seed` last, so that their written order changes nothing."""
    sweep = spec["sweep"]
    grids = []
    if not sweep.value:
        problems.append(Problem("`sweep` must not be empty", sweep.place, "remove it"))
    for grid in sweep:
        if isinstance(grid.value, dict):
            found = axes(grid, spec, problems)
            ordered = sorted(found, key=lambda axis: (axis[0] == "seed", axis[0]))
            grids.append(grid.holding(dict(ordered)))
        else:
            message = "a grid in `sweep` is a mapping, such as `{seed: [0, 1, 2]}`"
            problems.append(Problem(message, grid.place or sweep.place))
    return grids
