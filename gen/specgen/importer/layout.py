"""A draft as YAML that a person might have written."""

import io
import re
import textwrap
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.comments import CommentedMap, CommentedSeq
from ruamel.yaml.representer import RoundTripRepresenter
from ruamel.yaml.scalarstring import DoubleQuotedScalarString

from specgen.importer.draft import Draft
from specgen.language.scalars import scalar_value
from specgen.language.schema import root_schema

WIDTH = 100
LOOKS_TYPED = ("none", "yes", "no", "on", "off")
PARAGRAPHS = ("model", "data", "epochs", "dist", "eval")


def styled(value: Any, column: int) -> Any:
    """A block goes on one line where it fits. `column` is where it would start."""
    if isinstance(value, str):
        is_word = re.fullmatch(
            r"[A-Za-z_][\w./@-]*( [a-z]+)?|\d+ [a-z]+", value, re.ASCII
        )
        is_text = scalar_value(value) == value and value.lower() not in LOOKS_TYPED
        return value if is_word and is_text else DoubleQuotedScalarString(value)
    block: Any
    if isinstance(value, dict):
        block = CommentedMap(
            {styled(k, 0): styled(v, column + 2) for k, v in value.items()}
        )
    elif isinstance(value, list):
        block = CommentedSeq([styled(item, column + 2) for item in value])
    else:
        return value
    is_flat = isinstance(value, list) and not any(
        isinstance(v, (dict, list)) for v in value
    )
    if is_flat or column + len(repr(value).replace("'", "")) <= WIDTH - 10:
        block.fa.set_flow_style()
    return block


def represent_float(representer: Any, value: float) -> Any:
    """`1.0e-05`, since readers of YAML 1.1 take `1e-05` for text."""
    node = representer.represent_float(value)
    if "." not in node.value:
        node.value = node.value.replace("e", ".0e")
    return node


class Representer(RoundTripRepresenter):
    """A class of its own, so that other users of ruamel.yaml keep their defaults."""


Representer.add_representer(float, represent_float)
Representer.add_representer(
    type(None), lambda own, _: own.represent_scalar("tag:yaml.org,2002:null", "null")
)


def comment(text: str) -> str:
    printable = "".join(c if c.isprintable() else " " for c in text)
    lines = textwrap.wrap(
        printable,
        WIDTH - 4,
        subsequent_indent="  ",
        break_long_words=False,
        break_on_hyphens=False,
    )
    return "".join(f"# {line}\n" for line in lines)


def spec_text(draft: Draft, source: str) -> str:
    """Keys come in the schema's order, each remark above the key that it is about."""
    yaml = YAML()
    yaml.Representer = Representer
    yaml.width = 2**20
    yaml.indent(mapping=2, sequence=4, offset=2)
    paragraphs = [comment(f"Imported from {source}.")]
    for key in ("", *root_schema()["properties"]):
        if key in PARAGRAPHS:
            paragraphs.append("")
        for remark in dict.fromkeys(r for r in draft.remarks if r.key == key):
            text = f"TODO: {remark.text}" if remark.is_todo else remark.text
            paragraphs[-1] += comment(text)
        if key in draft.spec:
            stream = io.StringIO()
            yaml.dump({key: styled(draft.spec[key], 0)}, stream)
            paragraphs[-1] += stream.getvalue()
    return "\n".join(filter(None, paragraphs))
