"""Turns nodes into expressions, and keeps what those need: constants, builders, imports."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from specgen.basis.identity import HARMLESS_KEY, credentials, leaves_below
from specgen.basis.literals import interpolated, literal, only_if
from specgen.basis.traits import unit_of
from specgen.basis.words import FULL_WORDS, Words
from specgen.language.calls import (
    ImportPath,
    arguments,
    is_name,
    keeps_order,
    split_path,
)
from specgen.language.diagnostics import Place
from specgen.language.nodes import NOTHING, Node, Variable, from_plain
from specgen.language.schema import root_schema

# A checkpoint records these keys as its `settings`, and all others as its `options`.
SETTINGS = re.compile(
    r"(model|prepare_model|loss|forward|select|freeze|epochs|iters|optimizers?|lr_schedule|momentum_schedule"
    r"|auto_scale_lr|accumulate|grad_clip)(\.|$)"
    r"|data\.(train|val|batch_size|shuffle|drop_last|collate|group_by|sampler"
    r"|val_collate|batch_transform|reseed)$"
    r"|vars\.|ranks and workers"
)
# The settings are laid out in paragraphs, which begin at these keys.
PARAGRAPHS = ("name", "dist", "eval")


@dataclass(frozen=True)
class Builder:
    """A function of the script that returns one of the spec's calls."""

    name: str
    key: str
    expression: str
    returns: str
    parameters: str = ""
    cached: bool = False
    moved: str = ""  # its name, where it goes to the device


@dataclass(frozen=True)
class Constant:
    name: str
    key: str
    expression: str
    paragraph: int


@dataclass(frozen=True)
class Guarded:
    key: str  # as a Python literal
    expression: str


@dataclass(frozen=True)
class Interval:
    unit: str
    count: str


def is_short(values: Sequence[Node]) -> bool:
    """Any others end in a comma, which makes black give each a line of its own."""
    is_flat = not any(inner.items() for value in values for inner in value.walk())
    return is_flat and len(values) <= 3


class Code:
    """Collects, while the plan is made, what its expressions need."""

    def __init__(self, spec: Node, words: Words = FULL_WORDS) -> None:
        self.spec = spec
        self.words = words
        self.imports: list[ImportPath] = []
        self.builders: dict[str, Builder] = {}
        self.constants: dict[str, tuple[str, str]] = {}  # by name: key, expression
        self.guarded: dict[str, str] = {}  # what a resume compares, by key
        self.covered: set[Place | None] = set()  # the values that those stand for
        self.late: set[str] = set()  # the keys of `guard_the_rest`
        self.secret = credentials(spec)
        self.environment = spec.environment()

    def imported(self, path: str) -> str:
        """A placeholder, which gets its name once all the script's own names are known."""
        target = split_path(path)
        assert target, "validation lets no malformed path through"
        root = ImportPath(target.module, target.name)
        if root not in self.imports:
            self.imports.append(root)
        return ".".join([f"\0{self.imports.index(root)}\0", *target.attributes])

    def expression(self, node: Node, in_order: bool = False) -> str:
        if node.parts:
            first = node.parts[0]
            return (
                f"args.{first.name}"
                if node.is_variable and isinstance(first, Variable)
                else interpolated(node.parts)
            )
        if node.is_call:
            return self.call(node)
        if len(node.items()) == 1 and isinstance(node["_tuple_"].value, list):
            items = list(node["_tuple_"])
            comma = only_if(len(items) == 1, ",")
            return f"({self.sequence(items).rstrip(',')}{comma})"
        if isinstance(node.value, dict):
            entries = sorted(
                node.items(), key=lambda entry: (type(entry[0]).__name__, entry[0])
            )
            if in_order:
                entries = node.items()
            text = ", ".join(f"{literal(k)}: {self.expression(v)}" for k, v in entries)
            return (
                f"{{{text}}}" if is_short([v for _, v in entries]) else f"{{{text},}}"
            )
        if isinstance(node.value, list):
            return f"[{self.sequence(list(node))}]"
        return literal(node.value)

    def sequence(self, items: list[Node], in_order: bool = False) -> str:
        """A trailing comma gives each call or mapping a line of its own."""
        is_nested = any(isinstance(item.value, dict) for item in items)
        text = ", ".join(self.expression(item, in_order) for item in items)
        return f"{text}," if is_nested else text

    def keywords(self, entries: Sequence[tuple[str, Node]]) -> str:
        plain = [
            f"{key}={self.expression(node)}, " for key, node in entries if is_name(key)
        ]
        odd = {key: node for key, node in entries if not is_name(key)}
        return "".join(plain) + (f"**{self.expression(Node(odd))}, " if odd else "")

    def call(self, node: Node, own_keys: tuple[str, ...] = (), first: str = "") -> str:
        """`first` is an argument that the script supplies, such as the parameters."""
        callee = self.imported(node.callee.value)
        if node["_ref_"] and not first:
            return callee
        entries = arguments(node, own_keys)
        if keeps_order(node) and not all(is_name(key) for key, _ in entries):
            node = Node(
                {
                    "_args_": Node([*node["_args_"], Node(dict(entries))]),
                    "_target_": node["_target_"],
                }
            )
        positional = [first] if first else []
        if node["_partial_"].value and not first:
            positional = [callee]
            callee = "partial"
        positional += filter(
            None, [self.sequence(list(node["_args_"]), keeps_order(node))]
        )
        text = ", ".join(positional)
        named = self.keywords(arguments(node, own_keys))
        if is_short([value for _, value in arguments(node, own_keys)]):
            named = named.removesuffix(", ")
        return f"{callee}({text.rstrip(',') + ', ' if text and named else text}{named})"

    def guard(self, key: str, expression: str, node: Node = NOTHING) -> str:
        """A checkpoint from before a key existed must go on fitting at its default."""
        if not (HARMLESS_KEY.match(key) or node.changes_nothing):
            self.guarded[key] = self.without_secrets(expression)
            self.cover(node)
        return expression

    def without_secrets(self, expression: str) -> str:
        for name in self.secret:
            expression = re.sub(rf"\bargs\.{name}\b", "HIDDEN", expression)
        for name in self.environment:
            expression = expression.replace(f"os.environ[{name!r}]", "HIDDEN")
        return expression

    def cover(self, node: Node) -> None:
        leaves = (
            each for each in node.walk() if not isinstance(each.value, (dict, list))
        )
        self.covered |= {leaf.place for leaf in leaves}

    def guard_builder(self, key: str, name: str, node: Node) -> None:
        self.guarded[key] = f"call_in({name})"
        self.cover(node)
        if SETTINGS.match(key):
            names = node.variables().difference(self.secret)
            self.guarded |= {f"vars.{name}": f"args.{name}" for name in names}

    def guard_the_rest(self) -> None:
        """Whatever no plan has guarded, so that no key can be forgotten."""
        for key, node in leaves_below(self.spec, ""):
            places = {each.place for each in node if each.place}
            if key not in self.guarded and not (places and places <= self.covered):
                self.late.add(key)
                self.guard(key, self.expression(node))

    def note(self, key: str, node: Node | None = None) -> None:
        """Guard a choice that shapes the script, and so has no constant."""
        if node is None:
            node = self.spec[key]
        if node and not node.is_call:
            self.guard(key, self.expression(node), node)

    def constant(self, name: str, key: str, expression: str) -> str:
        while self.constants.setdefault(name, (key, expression))[0] != key:
            name += "_"
        return name

    def value(
        self, key: str, name: str = "", node: Node | None = None, default: object = None
    ) -> str:
        """A constant at the top of the script or, where it uses vars, their flags."""
        node = (self.spec[key] if node is None else node) or from_plain(default)
        expression = self.expression(node)
        if not any(inner.parts or inner.is_call for inner in node.walk()):
            name = name or key.removeprefix("data.").replace(".", "_").upper()
            expression = self.constant(name, key, expression)
        return self.guard(key, expression, node)

    def setting(
        self, key: str, name: str = "", node: Node | None = None, default: object = None
    ) -> str:
        """Like `value`, but a default that nobody set needs no constant."""
        node = (self.spec[key] if node is None else node) or from_plain(default)
        if node.written:
            return self.value(key, name, node)
        return self.guard(key, self.expression(node), node)

    def hook_option(self, hook: Node, stem: str, name: str) -> str:
        return self.value(f"hooks.{stem}.{name}", f"{stem}_{name}".upper(), hook[name])

    def interval(self, key: str, stem: str, node: Node) -> Interval:
        unit = unit_of(node)
        if node.parts and isinstance(node.parts[0], Variable):
            count = self.guard(key, f"args.{node.parts[0].name}")
        else:
            number = re.split(r"[^\d.]", str(node.value))[0]
            value = Node(float(number) if "." in number else int(number))
            count = self.value(key, f"{stem}_{unit.upper()}", value)
        if key in self.guarded and not SETTINGS.match(key):
            self.guarded[key] = f'f"{{{count}}} {unit}"'
        self.cover(node)
        return Interval(unit, count)

    def builder(self, builder: Builder, node: Node) -> str:
        self.builders[builder.name] = builder
        self.guard_builder(builder.key, builder.name, node)
        return builder.name

    def function(self, key: str, stem: str, node: Node | None = None) -> str:
        """The user's function: `_ref_` is it, and a `_target_` is called once for it."""
        if node is None:
            node = self.spec[key]
        if node["_ref_"]:
            self.guard(key, literal(node["_ref_"].value), node["_ref_"])
            return self.call(node)
        builder = Builder(f"build_{stem}", key, self.call(node), "Any", cached=True)
        return f"{self.builder(builder, node)}()"

    def ordered_constants(self) -> list[Constant]:
        """In the schema's order of keys."""
        order = list(root_schema()["properties"])
        ranked = sorted(
            (order.index(key.split(".")[0]), key, name, text)
            for name, (key, text) in self.constants.items()
        )
        return [
            Constant(name, key, text, sum(order.index(p) <= rank for p in PARAGRAPHS))
            for rank, key, name, text in ranked
        ]

    def ordered_guarded(self) -> tuple[list[Guarded], list[Guarded]]:
        """A checkpoint's `settings`, and its `options`."""
        settings: list[Guarded] = []
        options: list[Guarded] = []
        for key, expression in sorted(self.guarded.items()):
            is_setting = SETTINGS.match(key) and key not in self.late
            table = settings if is_setting else options
            table.append(Guarded(literal(key), expression))
        return settings, options

    def ordered_builders(self) -> list[Builder]:
        order = list(root_schema()["properties"])
        return sorted(
            self.builders.values(), key=lambda b: order.index(b.key.split(".")[0])
        )
