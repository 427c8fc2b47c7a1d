"""Formatting, always by the same rules."""

import re
from functools import lru_cache

import black

MODE = black.Mode(target_versions={black.TargetVersion.PY310})
# A line that opens a top-level definition. No string of a script holds such a line.
DEFINITION = re.compile(r"^(?:@.*\n)*(?:def|class) ", re.MULTILINE)
SENTINEL = "def _(): ...\n"


def format_python(source: str) -> str:
    return black.format_str(source, mode=MODE)


@lru_cache(maxsize=4096)
def format_block(block: str) -> str:
    """With the blank lines that black puts before a definition that follows."""
    return format_python(block + SENTINEL).removesuffix(SENTINEL)


def format_blocks(source: str) -> str:
    """One definition at a time, since scripts have most of them in common."""
    cuts = [match.start() for match in DEFINITION.finditer(source)]
    spans = zip([0, *cuts], [*cuts, None], strict=True)
    return "".join(format_block(source[start:end]) for start, end in spans)
