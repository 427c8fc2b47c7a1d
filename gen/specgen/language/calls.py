"""`_target_` and `_ref_`: what their paths mean, and what makes them well formed."""

import difflib
import keyword
import re
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass

from specgen.language.diagnostics import Problem, did_you_mean
from specgen.language.nodes import Node

CALL_KEYS = ("_target_", "_ref_", "_args_", "_partial_")
TUPLE = re.compile(r"\([-+\d.e, ]+\)?")


@dataclass(frozen=True, order=True)
class ImportPath:
    """`from module import name`, then `name.attributes`."""

    module: str
    name: str
    attributes: tuple[str, ...] = ()


def is_name(text: object) -> bool:
    """Whether Python would read `text` as an identifier of just that spelling."""
    if not isinstance(text, str) or keyword.iskeyword(text) or text == "__debug__":
        return False
    return text.isidentifier() and unicodedata.is_normalized("NFKC", text)


def split_path(path: str) -> ImportPath | None:
    """Split by spelling alone, since rendering imports nothing. None if malformed."""
    module, colon, rest = path.partition(":")
    names = [*module.split("."), *(rest.split(".") if colon else ())]
    if len(names) < 2 or not all(map(is_name, names)) or names[0] == "__future__":
        return None
    capitalised = [
        i for i, name in enumerate(names) if i and name.lstrip("_")[:1].isupper()
    ]
    cut = module.count(".") + 1 if colon else min(capitalised, default=len(names) - 1)
    return ImportPath(".".join(names[:cut]), names[cut], tuple(names[cut + 1 :]))


def keeps_order(call: Node) -> bool:
    return str(call["_target_"].value).replace(":", ".") in (
        "collections.OrderedDict",
        "typing.OrderedDict",
    )


def arguments(call: Node, own_keys: tuple[str, ...] = ()) -> list[tuple[str, Node]]:
    """The keyword arguments, sorted unless their order is what the call is for."""
    entries = [
        (key, node) for key, node in call.items() if key not in CALL_KEYS + own_keys
    ]
    return entries if keeps_order(call) else sorted(entries, key=lambda e: str(e[0]))


def check_call(call: Node, own_keys: tuple[str, ...] = ()) -> Iterator[Problem]:
    """`own_keys` belong to the spec, such as a hook's `priority`, not to the call."""
    key = "_target_" if "_target_" in call.value else "_ref_"
    path = call[key]
    if path.parts:
        yield Problem(f"`{key}` becomes an import, so it cannot use a var", path.place)
    elif not isinstance(path.value, str) or not split_path(path.value):
        hint = "write `package.module.Name` or `package.module:name.attribute`; built-ins are in `builtins`"
        yield Problem(
            f"`{key}` is not an import path", path.place if path else path.where, hint
        )
    if key == "_ref_":
        for name, node in call.items():
            if name not in ("_ref_", *own_keys):
                yield Problem(
                    f"`_ref_` is the object itself, and takes no `{name}`",
                    node.where,
                    "use `_target_` to call it",
                )
        return
    if "_ref_" in call.value:
        yield Problem(
            "`_target_` and `_ref_` exclude each other",
            call["_ref_"].where,
            other=path.where,
        )
    if call["_args_"] and (not isinstance(call["_args_"].value, list)):
        yield Problem("`_args_` must be a list", call["_args_"].place)
    if call["_partial_"] and (
        not isinstance(call["_partial_"].value, bool) or call["_partial_"].parts
    ):
        yield Problem("`_partial_` must be `true` or `false`", call["_partial_"].place)
    yield from check_data(call["_args_"])
    yield from check_data(Node(dict(arguments(call, own_keys))))
    for name, node in arguments(call, own_keys):
        if not isinstance(name, str):
            yield Problem(
                f"`{name}` cannot be the name of an argument",
                node.where,
                "list positional arguments in `_args_`",
            )


def is_misspelt_call_key(key: object) -> bool:
    if not isinstance(key, str) or not key.startswith("_"):
        return False
    return bool(difflib.get_close_matches(key, CALL_KEYS, cutoff=0.75))


def check_data(node: Node) -> Iterator[Problem]:
    """Check a value that the schema leaves to the user, and the calls inside it."""
    if node.is_call:
        yield from check_call(node)
    elif isinstance(node.value, list):
        for item in node:
            yield from check_data(item)
    elif node.value == "None" and not node.quoted:
        yield Problem(
            "`None` is text in YAML",
            node.place,
            'write `null` for Python\'s None, or "None" for the text',
        )
    elif (
        isinstance(node.value, str) and not node.quoted and TUPLE.fullmatch(node.value)
    ):
        yield Problem(
            "YAML has no tuples",
            node.place,
            "write a list, `[a, b]`, or `{_tuple_: [a, b]}`, or quote the text",
        )
    entries = [] if node.is_call else node.items()
    for key, child in entries:
        if key in ("_args_", "_partial_"):
            yield Problem(f"`{key}` needs a `_target_` beside it", child.where)
        elif key == "_tuple_" and (
            len(node.value) > 1 or not isinstance(child.value, list)
        ):
            yield Problem("`_tuple_` takes a list, and no key beside it", child.where)
        elif key == "_delete_":
            hint = "list the inherited keys to remove in `_unset_`"
            yield Problem("`_delete_` belongs to mmcv's configs", child.where, hint)
        elif is_misspelt_call_key(key):
            yield Problem(
                f"unknown key `{key}`", child.where, did_you_mean(key, CALL_KEYS)
            )
        else:
            yield from check_data(child)
