"""The one way in which a spec's text and values become Python."""

import math
import re
from collections.abc import Sequence
from itertools import groupby
from typing import Any

from specgen.language.nodes import EnvironmentVariable, Part, Variable


def literal(value: Any) -> str:
    if isinstance(value, float) and not math.isfinite(value):
        return f'float("{value}")'
    return repr(value)


def interpolated(parts: Sequence[Part]) -> str:
    """Text with vars and environment variables in it."""
    terms = []
    for is_read, run in groupby(parts, lambda p: isinstance(p, EnvironmentVariable)):
        stretch: list[Any] = list(run)
        if is_read:
            terms += [f"os.environ[{part.name!r}]" for part in stretch]
        else:
            terms.append(f_string(stretch))
    return " + ".join(terms)


def f_string(parts: Sequence[str | Variable]) -> str:
    """Braces in the literal parts stay braces."""
    if all(isinstance(part, str) for part in parts):
        return repr("".join(map(str, parts)))
    pieces = [
        (
            f"{{args.{part.name}}}"
            if isinstance(part, Variable)
            else re.sub(r"[{}]", r"\g<0>\g<0>", part)
        )
        for part in parts
    ]
    return "f" + repr("".join(pieces))


def in_docstring(text: str) -> str:
    """Text that can neither end a docstring nor start a new line."""
    escaped = (c if c.isprintable() and c != "\\" else ascii(c)[1:-1] for c in text)
    return "".join(escaped).replace('"', r"\"")


def identifier(text: str) -> str:
    """A stem for names in the script, from any text."""
    stem = re.sub(r"[^a-z0-9]+", "_", text.lower()).strip("_")[:40]
    return stem if stem[:1].isalpha() else f"module_{stem}".rstrip("_")


def call(function: str, *arguments: str) -> str:
    """Empty arguments are left out."""
    return f"{function}({', '.join(filter(None, arguments))})"


def only_if(condition: object, text: str) -> str:
    return text if condition else ""
