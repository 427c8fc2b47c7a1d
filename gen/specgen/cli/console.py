"""Printing, in colour on a terminal only."""

import os
import re
import sys
from typing import TextIO

BOLD = "1"
FAINT = "2"
RED = "31"
GREEN = "32"
YELLOW = "33"
CYAN = "36"
Styles = dict[str, str]  # the colour of what each pattern finds in a line

MESSAGES = {
    r"^error:|(?<=\|) +\^+$": f"{BOLD};{RED}",
    r"^(help|note):|^ *-->": CYAN,
    r"^(wrote|merged|removed)\b": GREEN,
    r"^(warning|kept|missing|stale|edited|conflict|conflicted|orphaned|taken)\b": f"{BOLD};{YELLOW}",
}
PATCHES = {
    r"^(--- |\+\+\+ |Settings, ).*": BOLD,
    r"^@@.*": CYAN,
    r"^-.*": RED,
    r"^\+.*": GREEN,
}


def show(text: str, styles: Styles = MESSAGES, stream: TextIO | None = None) -> None:
    stream = stream or sys.stdout
    if stream.isatty() and not os.getenv("NO_COLOR") and os.getenv("TERM") != "dumb":
        for pattern, colour in styles.items():
            text = re.sub(
                pattern, f"\033[{colour}m\\g<0>\033[0m", text, flags=re.MULTILINE
            )
    print(text.removesuffix("\n"), file=stream, flush=True)


def warn(text: str) -> None:
    show(text, stream=sys.stderr)
