"""Reading `spec/schema.json`, the one source of keys, defaults and descriptions.

Keywords that start with `x-` are ours; docs/architecture.md lists them.
"""

import json
from collections.abc import Iterator
from functools import cache
from typing import Any

from specgen.language.assets import asset_dir
from specgen.language.nodes import Node

Schema = dict[str, Any]
VARIABLE_PATTERN = r"^\$\{\w+\}$"


def schema_text() -> str:
    return (asset_dir("spec") / "schema.json").read_text("utf-8")


@cache
def root_schema() -> Schema:
    return dict(json.loads(schema_text()))


def combine(first: Schema, second: Schema) -> Schema:
    combined = first | second
    if "properties" in first and "properties" in second:
        combined["properties"] = first["properties"] | second["properties"]
    return combined


def holds(condition: Schema, node: Node) -> bool:
    """Whether one of the schema's `if` conditions applies to `node`."""
    if "required" in condition:
        (key,) = condition["required"]
        if node.is_call or "properties" not in condition:
            return not node.is_call and key in dict(node.items())
        return node[key].value in condition["properties"][key]["enum"]
    if "anyOf" in condition:
        return node.is_call
    types = {"array": list, "object": dict, "string": str}
    return isinstance(node.value, types[condition["type"]])


def resolve(schema: Schema, node: Node) -> Schema:
    """What `schema` says of `node`, with references followed and branches chosen."""
    parts = list(schema.get("allOf", ()))
    if "if" in schema:
        parts.append(schema.get("then" if holds(schema["if"], node) else "else", {}))
    resolved: Schema = {}
    if "$ref" in schema:
        resolved = resolve(
            root_schema()["$defs"][schema["$ref"].rpartition("/")[2]], node
        )
    own = {
        k: v
        for k, v in schema.items()
        if k not in ("$ref", "allOf", "if", "then", "else")
    }
    for part in parts:
        resolved = combine(resolved, resolve(part, node))
    return combine(resolved, own)


def child_schema(schema: Schema, key: Any) -> Schema | None:
    """The schema of a key of the spec. None for a call's argument or an unknown key."""
    further = schema.get("additionalProperties")
    found: Schema | None = schema.get("properties", {}).get(key)
    if schema.get("x-call") and (
        key == schema.get("x-kind") or str(key).startswith("_")
    ):
        return None
    return found if found is not None or not isinstance(further, dict) else further


def kinds(schema: Schema) -> list[str]:
    """The values of `type` or `policy` that pick something built in."""
    return list(schema["properties"][schema["x-kind"]]["examples"])


def section(name: str) -> Schema:
    """The keys of a top-level section."""
    return dict(resolve(root_schema()["properties"][name], Node({}))["properties"])


@cache
def is_key(path: str) -> bool:
    """Whether a spec can have this dotted path. Below a call or a kind, any may be."""
    schema = root_schema()
    for key in path.split("."):
        rules = resolve(schema, Node({}))
        if rules.get("additionalProperties") is not False or "x-kind" in rules:
            return True
        if key not in rules["properties"]:
            return False
        schema = rules["properties"][key]
    return True


class Spec(Node):
    """The top of a checked spec. Here a misspelt key is a bug, and not an empty node."""

    def __getitem__(self, path: str) -> Node:
        if not is_key(path):
            raise KeyError(f"The schema has no `{path}`.")
        return super().__getitem__(path)

    def walk(self) -> Iterator[Node]:
        """A walk asks every node for the same keys, so it meets a plain one here."""
        return Node(**vars(self)).walk()
