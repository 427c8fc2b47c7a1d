"""`extends`: reading a spec's bases, and merging them."""

import os
from collections.abc import Callable, Iterator
from pathlib import Path

from specgen.language.diagnostics import Place, Problem, SpecError, did_you_mean
from specgen.language.load import MAX_DEPTH, parse
from specgen.language.nodes import Node
from specgen.language.schema import Schema, child_schema, resolve, root_schema
from specgen.language.short_forms import expand
from specgen.language.sources import read_text

ReadText = Callable[[Path, Place | None], str]
# Setting one key of a pair drops an inherited value of the other.
RIVALS = [
    ("epochs", "iters"),
    ("optimizer", "optimizers"),
    ("fp16", "bf16"),
    ("min_lr", "min_lr_ratio"),
    ("min_momentum", "min_momentum_ratio"),
]


def changes_kind(base: Node, child: Node, rules: Schema) -> bool:
    """Whether `child` names another thing than `base`, whose arguments are then void."""
    if child.is_call:
        return any(
            child[key].plain() != base[key].plain() for key in ("_target_", "_ref_")
        )
    if {"scheduler", "every"} == rules.get("properties", {}).keys():
        return not base["scheduler"]
    key = rules.get("x-kind", "type")
    if key not in rules.get("properties", {}) or not child[key]:
        return False
    if base["scheduler"] and not base.is_call:
        return True
    if base.is_call:
        return not base[key]  # Otherwise `type` is one of the call's arguments.
    return base[key].exists and base[key].plain() != child[key].plain()


def without_unset(base: Node, child: Node, problems: list[Problem]) -> dict[str, Node]:
    entries = dict(base.items())
    for name in child["_unset_"]:
        if not isinstance(name.value, (dict, list)) and name.value in entries:
            del entries[name.value]
        else:
            message = f"`_unset_` names `{name.plain()}`, which is not inherited here"
            hint = did_you_mean(str(name.value), map(str, entries))
            problems.append(Problem(message, name.place, hint))
    return entries


def displaced_keys(child: Node) -> Iterator[str]:
    """The inherited keys that what `child` sets would contradict."""
    for first, second in RIVALS:
        for key, rival in ((first, second), (second, first)):
            is_off = child[key].value is False or child[key]["enabled"].value is False
            if child[key] and not is_off:
                yield rival
    if child["dist.mode"].value == "none":
        yield "gpus"


def merge(base: Node, child: Node, schema: Schema, problems: list[Problem]) -> Node:
    if isinstance(child.value, list):
        return child.holding([merge(Node(), item, {}, problems) for item in child])
    if not isinstance(child.value, dict):
        return child
    if changes_kind(base, child, resolve(schema, child)):
        base = Node()
    entries = without_unset(base, child, problems)
    rules = resolve(schema, Node(entries | child.value))
    for key in displaced_keys(child):
        if child_schema(rules, key):  # Otherwise it is an argument of a call.
            entries.pop(key, None)
    for key, value in child.items():
        if key != "_unset_":
            inner = child_schema(rules, key) or {}
            entries[key] = merge(entries.get(key, Node()), value, inner, problems)
    return child.holding(entries)


def read_layers(
    path: Path, problems: list[Problem], read: ReadText
) -> dict[Path, Node]:
    """The spec and its bases, each once, with every base before what extends it."""
    layers: dict[Path, Node] = {}

    def visit(file: Path, named_at: Place | None, chain: list[Path]) -> None:
        identity = Path(os.path.realpath(file))
        if identity in chain:
            names = " -> ".join(
                p.name for p in [*chain[chain.index(identity) :], identity]
            )
            raise SpecError(Problem(f"`extends` forms a cycle: {names}", named_at))
        if len(chain) > MAX_DEPTH:
            raise SpecError(
                Problem(f"`extends` is nested more than {MAX_DEPTH} deep", named_at)
            )
        if identity in layers:
            return
        root = parse(read(file, named_at), str(file), problems, inherited=bool(chain))
        for base in root["extends"]:
            if not isinstance(base.value, str) or "\0" in base.value:
                raise SpecError(Problem("`extends` takes file names", base.place))
            visit(
                Path(os.path.normpath(file.parent / base.value)),
                base.place,
                [*chain, identity],
            )
        dropped = ("extends", "name", "work_dir") if chain else ("extends",)
        layers[identity] = root.holding(
            {k: v for k, v in root.items() if k not in dropped}
        )

    visit(path, None, [])
    return layers


def inherit(
    path: Path, problems: list[Problem], read: ReadText = read_text
) -> tuple[Node, list[Path]]:
    """The merged spec, and the files that went into it."""
    layers = read_layers(path, problems, read)
    merged = Node()
    for layer in layers.values():
        merged = merge(merged, expand(layer, root_schema()), root_schema(), problems)
    return merged, list(layers)
