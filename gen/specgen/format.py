"""Formatting, always by the same rules."""

import black

MODE = black.Mode(target_versions={black.TargetVersion.PY310})


def format_python(source: str) -> str:
    return black.format_str(source, mode=MODE)
