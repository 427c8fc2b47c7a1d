"""Cutting a script at its top-level definitions, most of which scripts have in common."""

import re

# No string of a script holds such a line: literals are escaped, docstrings indented.
DEFINITION = re.compile(r"^(?:@.*\n)*(?:def|class) ", re.MULTILINE)


def blocks_of(source: str) -> list[str]:
    cuts = [match.start() for match in DEFINITION.finditer(source)]
    return [source[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True)]
