"""What unquoted text means in YAML 1.2."""

import math
import re
from typing import Any

WORDS: dict[str, Any] = {"": None, "~": None}
for word, meaning in {"null": None, "true": True, "false": False}.items():
    WORDS |= dict.fromkeys((word, word.title(), word.upper()), meaning)
DIGITS = r"[0-9]+(?:_[0-9]+)*"
INTEGER = re.compile(rf"[-+]?{DIGITS}")
FLOAT = re.compile(rf"[-+]?(\.{DIGITS}|{DIGITS}(\.({DIGITS})?)?)([eE][-+]?[0-9]+)?")


def scalar_value(text: str) -> Any:
    """`yes`, `off`, dates and clock times stay text."""
    if text in WORDS:
        return WORDS[text]
    if len(text) > 400:
        return text
    if INTEGER.fullmatch(text):
        return int(text)
    if re.fullmatch(r"0x[0-9a-fA-F]+|0o[0-7]+", text):
        return int(text, 0)
    if FLOAT.fullmatch(text):
        return float(text)
    if re.fullmatch(r"[-+]?\.(inf|Inf|INF)", text):
        return float(text.replace(".", ""))
    return math.nan if text in (".nan", ".NaN", ".NAN") else text
