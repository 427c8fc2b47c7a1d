"""Filling Jinja templates, and formatting what they give."""

import re
from functools import cache, lru_cache
from typing import Any

import black
from jinja2 import Environment, FileSystemLoader, StrictUndefined, pass_context
from jinja2.runtime import Context

from specgen.language.assets import asset_dir

MODE = black.Mode(target_versions={black.TargetVersion.PY310})


@pass_context
def part(context: Context, name: str, **variables: Any) -> str:
    """Another template, for one line of this one. Its text starts at column 0."""
    form = str(context.name).partition("/")[0]
    path = name if name.startswith("both/") else f"{form}/{name}"
    text = fill_code(f"{path}.py.j2", **context.get_all() | variables)
    return text.rstrip() or " "


def header_if(block: str, condition: object) -> str:
    """A compound statement or, if the condition is false, only its body."""
    lines = block.splitlines(keepends=True)
    return (
        block if condition else "".join(line.removeprefix("    ") for line in lines[1:])
    )


@cache
def templates() -> Environment:
    environment = Environment(
        loader=FileSystemLoader(asset_dir("templates")),
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
        auto_reload=False,
        optimized=False,  # Folding constants costs more than a render gains from it.
    )
    environment.filters["header_if"] = header_if
    environment.globals["part"] = part
    return environment


def fill(template: str, /, **variables: Any) -> str:
    return templates().get_template(template).render(variables)


@lru_cache(maxsize=4096)
def formatted_piece(source: str) -> str:
    return black.format_str(source, mode=MODE)


def formatted(source: str) -> str:
    """Definition by definition, since most of them recur from one script to the next."""
    pieces = re.split(r"\n{3,}(?=def |class |@)", source)
    return "\n\n".join(map(formatted_piece, pieces))


def fill_code(template: str, /, **variables: Any) -> str:
    """A line of spaces is where a part had nothing to say."""
    return re.sub(r"(?m)^ +\n", "", fill(template, **variables))
