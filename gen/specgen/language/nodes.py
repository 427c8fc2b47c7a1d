"""A spec as a tree that remembers where each value was written."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from specgen.language.diagnostics import Place


@dataclass(frozen=True)
class Variable:
    """A `${name}` in a string."""

    name: str

    def __str__(self) -> str:
        return f"${{{self.name}}}"


@dataclass(frozen=True)
class EnvironmentVariable:
    """An `${env:NAME}` in a string. Only the running script knows its value."""

    name: str

    def __str__(self) -> str:
        return f"${{env:{self.name}}}"


Part = str | Variable | EnvironmentVariable


@dataclass(frozen=True)
class Node:
    """A scalar, a list of nodes or a dict of nodes.

    A default has no `place`. Where vars were used, `value` holds what their defaults
    give, and `parts` how it was put together.
    """

    value: Any = None
    place: Place | None = None
    key_place: Place | None = None
    quoted: bool = False
    inherited: bool = False
    parts: tuple[Part, ...] = ()
    rules: Any = field(default=None, compare=False)  # of the schema, where a var stands
    is_default: bool = field(default=False, compare=False)  # written or not
    changes_nothing: bool = False  # the default of a key that older releases lacked

    def __getitem__(self, path: str) -> "Node":
        """The node at a dotted path of keys, or an empty node."""
        node = self
        for key in path.split("."):
            children = node.value if isinstance(node.value, dict) else {}
            node = children.get(key, NOTHING)
        return node

    def __iter__(self) -> Iterator["Node"]:
        """The items of a list; a single value counts as a list of one."""
        if isinstance(self.value, list):
            return iter(self.value)
        return iter([self] if self.exists else [])

    def __bool__(self) -> bool:
        return self.exists

    @property
    def exists(self) -> bool:
        return self.value is not None or bool(self.parts)

    @property
    def written(self) -> bool:
        """Whether a file set this, and not a default."""
        return self.exists and self.place is not None

    @property
    def where(self) -> Place | None:
        return self.key_place or self.place

    @property
    def is_call(self) -> bool:
        keys = self.value if isinstance(self.value, dict) else ()
        return "_target_" in keys or "_ref_" in keys

    @property
    def callee(self) -> "Node":
        """The import path of a call."""
        return self["_target_"] or self["_ref_"]

    @property
    def is_variable(self) -> bool:
        """Whether all of this value is one `${name}`."""
        return len(self.parts) == 1 and isinstance(self.parts[0], Variable)

    def items(self) -> list[tuple[Any, "Node"]]:
        return list(self.value.items()) if isinstance(self.value, dict) else []

    def holding(self, value: Any) -> "Node":
        return replace(self, value=value)

    def walk(self) -> Iterator["Node"]:
        yield self
        children = self.value.values() if isinstance(self.value, dict) else self.value
        if isinstance(self.value, (dict, list)):
            for child in children:
                yield from child.walk()

    def variables(self) -> set[str]:
        return {
            p.name
            for node in self.walk()
            for p in node.parts
            if isinstance(p, Variable)
        }

    def environment(self) -> set[str]:
        parts = (part for node in self.walk() for part in node.parts)
        return {part.name for part in parts if isinstance(part, EnvironmentVariable)}

    def plain(self) -> Any:
        if isinstance(self.value, dict):
            return {key: child.plain() for key, child in self.value.items()}
        if isinstance(self.value, list):
            return [child.plain() for child in self.value]
        return self.value


class Unreliable(Exception):
    """Something has read a value that was reported as a mistake."""


class Mistake(Node):
    """Stands where validation failed, so that no rule draws conclusions from it."""

    def __getattribute__(self, name: str) -> Any:
        if name == "value":
            raise Unreliable
        return super().__getattribute__(name)


NOTHING = Node()
MISTAKE = Mistake()


def from_plain(value: Any) -> Node:
    if isinstance(value, dict):
        return Node({key: from_plain(item) for key, item in value.items()})
    return Node(
        [from_plain(item) for item in value] if isinstance(value, list) else value
    )
