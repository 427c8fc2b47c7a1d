"""Saying, in the user's terms, why a key or a value does not fit the schema."""

import json

from specgen.language.diagnostics import closest, did_you_mean, listing
from specgen.language.nodes import Node
from specgen.language.scalars import scalar_value
from specgen.language.schema import VARIABLE_PATTERN, Schema, resolve, root_schema

TYPE_NAMES = {
    "integer": "a whole number",
    "number": "a number",
    "boolean": "`true` or `false`",
    "string": "text",
    "array": "a list",
    "object": "a mapping",
}
BOUNDS = {
    "minimum": "of at least",
    "exclusiveMinimum": "above",
    "maximum": "of at most",
    "exclusiveMaximum": "below",
}
MMCV_KEYS = {
    "lr_config": "lr_schedule",
    "momentum_config": "momentum_schedule",
    "optimizer_config": "grad_clip",
    "checkpoint_config": "checkpoint",
    "log_config": "log",
    "custom_hooks": "hooks",
    "evaluation": "eval",
    "total_epochs": "epochs",
    "max_epochs": "epochs",
    "total_iters": "iters",
    "max_iters": "iters",
    "resume_from": "resume",
    "gpu_ids": "gpus",
    "interval": "every",
    "max_keep_ckpts": "keep",
    "samples_per_gpu": "batch_size",
    "imgs_per_gpu": "batch_size",
    "videos_per_gpu": "batch_size",
    "workers_per_gpu": "workers",
    "learning_rate": "lr",
    "target_lr": "min_lr",
    "_base_": "extends",
}


def value_types(rules: Schema) -> list[str]:
    """The types of a value once vars are put in; the schema also admits `${name}`."""
    types = rules.get("type", [])
    if isinstance(types, str):
        types = [types]
    only_for_vars = ("string",) if rules.get("pattern") == VARIABLE_PATTERN else ()
    return [name for name in types if name not in ("null", *only_for_vars)]


def as_yaml(value: object) -> str:
    text = (
        value if isinstance(value, str) and value.isprintable() else json.dumps(value)
    )
    return text if len(text) <= 60 else f"{text[:57]}..."


def choices(rules: Schema) -> list[str]:
    return [as_yaml(choice) for choice in rules["enum"] if choice is not None]


def expected(rules: Schema) -> str:
    if "x-expected" in rules:
        return str(rules["x-expected"])
    if "enum" in rules:
        return f"one of {listing(choices(rules))}"
    if rules.get("x-call"):
        return "a mapping with `_target_` or `_ref_`"
    bounds = " and".join(
        f" {words} {rules[key]}" for key, words in BOUNDS.items() if key in rules
    )
    if {"minimum", "maximum"} <= rules.keys():
        bounds = f" from {rules['minimum']} to {rules['maximum']}"
    names = [
        TYPE_NAMES[name] + (bounds if name in ("integer", "number") else "")
        for name in value_types(rules)
    ]
    return " or ".join(names)


def misfit(keyword: str, node: Node, rules: Schema) -> str:
    """The end of a sentence that begins with the key, for a failed schema keyword."""
    if keyword in ("minLength", "minProperties") or (
        keyword == "minItems" and not node.value
    ):
        return "must not be empty"
    if keyword in ("minItems", "maxItems"):
        most = "least" if keyword == "minItems" else "most"
        return f"must have at {most} {rules[keyword]} items, not {len(node.value)}"
    if keyword == "uniqueItems":
        return "must not list anything twice"
    found = {dict: "a mapping", list: "a list", type(None): "empty"}.get(
        type(node.value)
    )
    if isinstance(node.value, str):
        found = f"the text `{as_yaml(node.value)}`"
    return f"must be {expected(rules)}, not {found or f'`{as_yaml(node.value)}`'}"


def value_hint(node: Node, rules: Schema) -> str | None:
    if not isinstance(node.value, str):
        if isinstance(node.value, bool) and "`auto`" in rules.get("description", ""):
            return f"it takes: {rules['description']}"
        wants_text = value_types(rules) == ["string"] and "pattern" not in rules
        return (
            "put it in quotes"
            if wants_text and isinstance(node.value, (int, float))
            else None
        )
    text = node.value
    word = {"yes": "true", "on": "true", "no": "false", "off": "false"}.get(
        text.lower()
    )
    if word and ("boolean" in value_types(rules) or True in rules.get("enum", ())):
        return f"YAML 1.2 reads `{text}` as text; write `{word}`"
    if text == "None" and "none" not in rules.get("enum", ()):
        return "write `null`, or leave the key out"
    if text.startswith("("):
        return "YAML has no tuples; write a list, `[a, b]`"
    if text[:1] in tuple("“”‘’"):
        return "these are typographic quotes; use plain ones"
    if node.quoted and not node.parts and isinstance(scalar_value(text), (int, float)):
        return "remove the quotes"
    if isinstance(scalar_value(text.replace(",", ".")), float):
        return "write a number with a decimal point, and no comma"
    if "." in text and "object" in value_types(rules):
        return f"write `{{_target_: {text}}}` to call it, or `{{_ref_: {text}}}` for the object itself"
    return did_you_mean(text, choices(rules)) if "enum" in rules else None


def kind_hint(word: str, kinds: list[str]) -> str:
    longer = [kind for kind in kinds if kind.lower().startswith(word.lower())]
    guess = did_you_mean(longer[0] if longer else word, kinds)
    return guess or f"choose from {listing(kinds)}, or use `_target_`"


def intended_key(key: str, known: list[str]) -> str | None:
    return MMCV_KEYS[key] if MMCV_KEYS.get(key) in known else closest(key, known)


def key_hint(key: str, known: list[str]) -> str:
    if not key.isascii() and not key.isprintable():
        return "the key holds an invisible character, such as a no-break space"
    if ":" in key:
        return "put a space after the colon"
    top = root_schema()["properties"]
    homes = [
        name
        for name, rules in top.items()
        if key in resolve(rules, Node({})).get("properties", {})
    ]
    if key in ("lr", "weight_decay"):
        homes.append("optimizer")
    meant = intended_key(key, known)
    if (key in top or homes) and not (
        meant and (key in MMCV_KEYS or abs(len(meant) - len(key)) < 2)
    ):
        return f"`{key}` belongs " + (
            "at the top level" if key in top else f"under {listing(homes)}"
        )
    return (
        f"did you mean `{meant}`?" if meant else f"the keys here are {listing(known)}"
    )
