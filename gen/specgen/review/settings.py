"""A resolved spec, written out again as values that a person reads."""

import json
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from specgen.basis.traits import Traits
from specgen.language.diagnostics import Place
from specgen.language.nodes import Node
from specgen.language.scalars import scalar_value
from specgen.language.schema import Schema, child_schema, resolve, root_schema

PLAIN_TEXT = re.compile(r"[\w./]([\w./@+ -]*[\w./])?")
LEADING_KEYS = ("_target_", "_ref_", "type", "policy", "mode")


@dataclass(frozen=True)
class Setting:
    """One value, as YAML. `keys` holds a list's index as `[0]`; a default has no place."""

    keys: tuple[str, ...]
    value: str
    place: Place | None

    @property
    def key(self) -> str:
        return "".join(k if k[0] == "[" else f".{k}" for k in self.keys)[1:]


def quoted(text: str) -> str:
    escaped = json.dumps(text, ensure_ascii=False)
    return "".join(c if c.isprintable() else f"\\U{ord(c):08x}" for c in escaped)


def scalar_text(value: Any) -> str:
    if isinstance(value, float) and not math.isfinite(value):
        return str(value).replace("inf", ".inf").replace("nan", ".nan")
    if not isinstance(value, str):
        return json.dumps(value)
    is_plain = PLAIN_TEXT.fullmatch(value) and scalar_value(value) == value != "None"
    return value if is_plain else quoted(value)


def value_text(node: Node) -> str:
    if node.parts or isinstance(node.value, str):
        pieces = [
            p.replace("${", "$${") if isinstance(p, str) else str(p)
            for p in node.parts or [node.value]
        ]
        return scalar_text("".join(pieces))
    if isinstance(node.value, list):
        return f"[{', '.join(map(value_text, node))}]"
    return scalar_text(node.value)


def applies(rules: Schema, traits: Traits) -> bool:
    """Whether a default has an effect with this `dist.mode` and `eval.type`."""
    if "x-for" in rules and not set(rules["x-for"]) & set(traits.kinds):
        return False
    return traits.mode in rules.get("x-modes", [traits.mode])


def settings_in(
    node: Node, schema: Schema, keys: tuple[str, ...], traits: Traits
) -> Iterator[Setting]:
    rules = resolve(schema, node)
    if not node.place and not applies(rules, traits):
        return
    if node.items():
        # In `optimizers` the written order counts; it has no `properties`, so it stays.
        order = [*LEADING_KEYS, *rules.get("properties", {})]
        ranks = {key: order.index(key) for key in order}
        for key, child in sorted(node.items(), key=lambda e: ranks.get(e[0], math.inf)):
            inner = child_schema(rules, key) or {}
            yield from settings_in(child, inner, (*keys, scalar_text(key)), traits)
    elif isinstance(node.value, list) and any(n.items() for n in node.walk()):
        for index, item in enumerate(node):
            inner = rules.get("items", {})
            yield from settings_in(item, inner, (*keys, f"[{index}]"), traits)
    else:
        yield Setting(keys, value_text(node), node.place)


def settings_of(spec: Node) -> list[Setting]:
    """Every value, in the schema's order."""
    return list(settings_in(spec, root_schema(), (), Traits(spec)))


def as_yaml(settings: list[Setting]) -> Iterator[tuple[str, Setting | None]]:
    """Lines of YAML, each with the setting that it holds, if any."""
    previous: tuple[str, ...] = ()
    for setting in settings:
        keys = setting.keys
        line = ""
        shared = next(
            (n for n in range(len(keys)) if keys[: n + 1] != previous[: n + 1]), 0
        )
        for depth, key in enumerate(keys[shared:], shared):
            line = line.ljust(2 * depth) + ("- " if key[0] == "[" else f"{key}: ")
            if depth == len(keys) - 1:
                yield line + setting.value, setting
            elif key[0] != "[":
                yield line.rstrip(), None
                line = ""
        previous = keys
