"""Formatting, always by the same rules."""

import re
from functools import lru_cache

import black

from specgen.emit.blocks import blocks_of

MODE = black.Mode(target_versions={black.TargetVersion.PY310})
SENTINEL = "def _(): ...\n"
# The docstring and the settings differ from script to script, unlike the imports.
OPENING = re.compile(r"(.*?\n\n)(import .*?\n\n)([A-Z]\w* = .*)", re.DOTALL)


def format_python(source: str) -> str:
    return black.format_str(source, mode=MODE)


@lru_cache(maxsize=4096)
def format_block(block: str, follower: str = SENTINEL) -> str:
    """With the blank lines that black puts before a line of the kind of `follower`."""
    return format_python(block + follower).removesuffix(follower)


def format_blocks(source: str) -> str:
    opening, *definitions = blocks_of(source)
    blocks = [(opening, SENTINEL)]
    if match := OPENING.fullmatch(opening):
        blocks = [(match[1], "import _\n"), (match[2], "_ = 0\n"), (match[3], SENTINEL)]
    blocks += [(definition, SENTINEL) for definition in definitions]
    return "".join(format_block(*block) for block in blocks)
