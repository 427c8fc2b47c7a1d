"""A spec in the making, and the parts of a config that have not been used yet."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from specgen.language.diagnostics import Problem, SpecError
from specgen.language.nodes import from_plain
from specgen.language.schema import resolve, root_schema


def brief(value: Any) -> str:
    text = " ".join(repr(value).split())
    return text if len(text) <= 240 else f"{text[:237]}..."


def counted(count: Any, unit: str) -> str:
    if isinstance(count, float) and count.is_integer():  # As from `length / 10`.
        count = int(count)
    return f"{count} {unit.removesuffix('s') if count == 1 else unit}"


def listed(value: Any) -> list[Any]:
    if value is None:
        return []
    return list(value) if isinstance(value, (list, tuple)) else [value]


def spec_keys(definition: str, **kind: str) -> list[str]:
    """The keys that the schema allows in a block, given its `type` or `policy`."""
    schema = root_schema()["$defs"][definition]
    return list(resolve(schema, from_plain(kind))["properties"])


class Section:
    """One dictionary of a config. What is taken out counts as carried over."""

    def __init__(self, name: str, entries: Any) -> None:
        if entries is not None and not isinstance(entries, Mapping):
            raise SpecError(
                Problem(f"`{name}` should be a dictionary, but is {brief(entries)}")
            )
        self.name = name
        self.rest = dict(entries or {})

    def path(self, key: object) -> str:
        return f"{self.name}.{key}".lstrip(".")

    def take(self, key: str, default: Any = None) -> Any:
        value = self.rest.pop(key, None)
        return default if value is None else value

    def first(self, *keys: str) -> Any:
        """The first of several names for one setting. All are used up."""
        values = [self.take(key) for key in keys]
        return next((value for value in values if value is not None), None)

    def take_all(self, keys: Iterable[str]) -> dict[str, Any]:
        wanted = set(keys)
        values = {key: self.take(key) for key in list(self.rest) if key in wanted}
        return {key: value for key, value in values.items() if value is not None}

    def drop_unset(self) -> None:
        """A setting that is off or empty needs no counterpart."""
        self.rest = {key: value for key, value in self.rest.items() if value}

    def take_type(self, default: str = "") -> str:
        """The class's name, without a scope such as `mmdet.` before it."""
        self.take("_scope_")
        kind = self.take("type", default)
        return str(getattr(kind, "__name__", kind)).rpartition(".")[2]

    def section(self, key: str) -> "Section":
        return Section(self.path(key), self.take(key))

    def sections(self, key: str) -> list["Section"]:
        entries = enumerate(listed(self.take(key)))
        return [Section(f"{self.path(key)}[{i}]", entry) for i, entry in entries]


@dataclass(frozen=True)
class Remark:
    key: str  # the top-level key of the spec that it stands above
    text: str
    is_todo: bool


@dataclass
class Draft:
    spec: dict[str, Any] = field(default_factory=dict)
    remarks: list[Remark] = field(default_factory=list)

    @property
    def unit(self) -> str:
        return "epochs" if "epochs" in self.spec else "iters"

    @property
    def length(self) -> int:
        return int(self.spec[self.unit])

    def set(self, path: str, value: Any) -> None:
        """None and empty blocks leave the spec's default in place."""
        if value is None or value in ({}, []):
            return
        *parents, key = path.split(".")
        block = self.spec
        for parent in parents:
            block = block.setdefault(parent, {})
        block[key] = value

    def add_hook(self, kind: str, **options: Any) -> None:
        """Of hooks that a spec can have once, a second is not added."""
        hooks = self.spec.setdefault("hooks", [])
        if kind == "empty_cache" or all(hook.get("type") != kind for hook in hooks):
            hooks.append({"type": kind, **options})
        elif options:
            self.todo("hooks", f"a spec has one `{kind}` hook; left out: {options}")

    def todo(self, key: str, text: str) -> None:
        self.remarks.append(Remark(key, text, True))

    def note(self, key: str, text: str) -> None:
        self.remarks.append(Remark(key, text, False))

    def finish(self, key: str, section: Section, harmless: str = "") -> None:
        """Name all that is left of `section`, except keys that change no result."""
        for name, value in section.rest.items():
            if value is not None and name not in ("_scope_", *harmless.split()):
                setting = f"`{section.path(name)} = {brief(value)}`"
                self.todo(key, f"{setting} has no counterpart")
        section.rest.clear()
