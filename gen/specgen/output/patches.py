"""Differences between two texts."""

import difflib
import io


def unified_diff(before: str, after: str, old_label: str, new_label: str) -> str:
    old, new = (io.StringIO(text).readlines() for text in (before, after))
    return "".join(
        line if line.endswith("\n") else f"{line}\n\\ No newline at end of file\n"
        for line in difflib.unified_diff(old, new, old_label, new_label)
    )


def count_changes(patch: str) -> tuple[int, int]:
    """The lines that one file's patch adds, and those that it removes."""
    marks = [line[:1] for line in patch.split("\n")[2:]]
    return marks.count("+"), marks.count("-")
