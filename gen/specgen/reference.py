"""The spec reference in Markdown, made from the schema: `python -m specgen.reference`."""

import json
from collections.abc import Iterator

from specgen.checks.wording import expected, value_types
from specgen.language.diagnostics import listing
from specgen.language.nodes import Node, from_plain
from specgen.language.schema import Schema, kinds, resolve, root_schema

OPENING = """# Spec reference

Every key, made from `spec/schema.json` by `make goldens`. [The spec language](language.md) explains calls, vars,
short forms and `extends`. A key marked * cannot use a var, because it decides the shape of the script.
"""
# Blocks whose keys depend on their `type` or `policy`, and their headings.
BLOCKS = {
    "dataset": "Built-in datasets",
    "optimizer": "Optimizers",
    "lr_schedule": "Rate schedules",
    "momentum_schedule": "Momentum schedules",
    "lr_phase": "Phases of a learning rate schedule",
    "momentum_phase": "Phases of a momentum schedule",
    "hook": "Built-in hooks",
}
# Mappings that a key takes beside its other forms.
FORMS = {
    "frozen": "A mapping in `freeze`",
    "scheduler": "A scheduler object as `lr_schedule`",
}


def accepts(schema: Schema) -> str:
    as_text = resolve(schema, Node(""))
    as_block = resolve(schema, Node({}))
    as_call = resolve(schema, from_plain({"_ref_": ""}))
    if "x-kind" in as_block:
        return f"a `{as_block['x-kind']}` from below, or a call"
    if as_call.get("x-call"):
        if "enum" in as_text:
            return f"{expected(as_text)}, or a call"
        return "a call" if "_ref_" in as_block["properties"] else "a mapping or a call"
    if "x-short" in as_block:
        return f"a mapping, or its `{as_block['x-short']}` alone"
    item = resolve(as_text.get("items", {}), Node(""))
    return f"any of {listing(item['enum'])}" if "enum" in item else expected(as_text)


def rows(properties: Schema, prefix: str = "") -> Iterator[str]:
    for key, schema in properties.items():
        rules = resolve(schema, Node({}))
        if "description" not in rules or key == "paramwise_cfg":
            continue
        is_scalar = not {"object", "array"} & set(value_types(rules))
        mark = "*" if is_scalar and not rules.get("x-value") else ""
        default = (
            f"`{json.dumps(rules['default']).strip(chr(34))}`"
            if rules.get("default", {}) != {}
            else ""
        )
        scope = rules.get("x-for") or rules.get("x-modes")
        meaning = rules["description"] + (f" For {listing(scope)}." if scope else "")
        yield f"| `{prefix}{key}`{mark} | {accepts(schema)} | {default} | {meaning} |"
        further = rules.get("additionalProperties")
        if not rules.get("x-call") and "x-kind" not in rules:
            yield from rows(rules.get("properties", {}), f"{prefix}{key}.")
        if isinstance(further, dict):
            yield from rows(further.get("properties", {}), f"{prefix}{key}.NAME.")


def table(properties: Schema) -> str:
    lines = list(rows(properties))
    return (
        "\n".join(
            ["| Key | Takes | Default | Meaning |", "|---|---|---|---|", *lines, ""]
        )
        if lines
        else ""
    )


def block(name: str) -> Iterator[str]:
    schema = root_schema()["$defs"][name]
    rules = {
        kind: resolve(schema, from_plain({schema["x-kind"]: kind}))
        for kind in kinds(schema)
    }
    each = [found["properties"] for found in rules.values()]
    shared = {
        key: inner
        for key, inner in each[0].items()
        if all(other.get(key) == inner for other in each)
    }
    yield f"## {BLOCKS[name]}\n"
    yield table(shared)
    if name == "optimizer":
        yield "Arguments mean what they do in `torch.optim`, and keep its defaults. `fused` is on unless `foreach`,"
        yield "`differentiable` or `dampening` is set.\n\n| `type` | Arguments |\n|---|---|"
    for kind, found in rules.items():
        own = {
            key: inner
            for key, inner in found["properties"].items()
            if key not in shared
        }
        if name == "optimizer":
            yield f"| `{kind}` | {listing(own)} |"
            continue
        needs = (
            f"Needs {listing(found['x-required'])}." if "x-required" in found else ""
        )
        own_words = found.get("description") != schema.get("description")
        text = f"{found['description'] if own_words else ''} {needs}".strip()
        yield from [f"### `{kind}`\n", text and f"{text}\n", table(own)]
    yield " " if name == "optimizer" else ""


def reference() -> str:
    parts = [OPENING, "## Keys\n", table(root_schema()["properties"])]
    parts += [part for name in BLOCKS for part in block(name)]
    for name, heading in FORMS.items():
        parts += [
            f"\n## {heading}\n",
            table(root_schema()["$defs"][name]["properties"]),
        ]
    return "\n".join(part.strip(" ") for part in parts if part).rstrip() + "\n"


if __name__ == "__main__":
    print(reference(), end="")
