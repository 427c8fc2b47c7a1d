"""Formatting, always by the same rules."""

from functools import lru_cache

import black

from specgen.blocks import blocks_of

MODE = black.Mode(target_versions={black.TargetVersion.PY310})
SENTINEL = "def _(): ...\n"


def format_python(source: str) -> str:
    return black.format_str(source, mode=MODE)


@lru_cache(maxsize=4096)
def format_block(block: str) -> str:
    """With the blank lines that black puts before a definition that follows."""
    return format_python(block + SENTINEL).removesuffix(SENTINEL)


def format_blocks(source: str) -> str:
    return "".join(map(format_block, blocks_of(source)))
