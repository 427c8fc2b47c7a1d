"""Mistakes in a spec, with their places."""

import difflib
from collections.abc import Iterable
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Place:
    """A stretch of one line of a file. Lines and columns count from 1."""

    file: str
    line: int = 1
    column: int = 1
    length: int = 1
    source: str = field(default="", compare=False)

    def __str__(self) -> str:
        return f"{self.file}:{self.line}:{self.column}"

    def excerpt(self) -> str:
        gutter = " " * len(str(self.line))
        if not self.source:
            return f"{gutter}--> {self}"
        skipped = max(self.column - 81, 0)  # A very long line is shown around the mark.
        shown = "".join(
            c if c.isprintable() else " " for c in self.source[skipped : skipped + 160]
        )
        indent = self.column - 1 - skipped
        marker = " " * indent + "^" * max(min(self.length, len(shown) - indent), 1)
        return f"{gutter}--> {self}\n{gutter} |\n{self.line} | {shown}\n{gutter} | {marker}"


@dataclass(frozen=True)
class Problem:
    """One mistake. `other` is the other half of a conflict."""

    message: str
    place: Place | None = None
    help: str | None = None
    other: Place | None = None

    def __str__(self) -> str:
        lines = [f"error: {self.message}"]
        lines += [place.excerpt() for place in (self.place, self.other) if place]
        if self.help:
            lines.append(f"help: {self.help}")
        return "\n".join(lines)


class SpecError(Exception):
    """All the mistakes that were found, in the order of their files and lines."""

    def __init__(self, *problems: Problem) -> None:
        def position(problem: Problem) -> tuple[str, int, int]:
            place = problem.place or Place("")
            return place.file, place.line, place.column

        self.problems = sorted(dict.fromkeys(problems), key=position)
        super().__init__(*self.problems)

    def __str__(self) -> str:
        return "\n\n".join(map(str, self.problems))


def closest(word: str, choices: Iterable[str]) -> str | None:
    by_lower_case = {choice.lower(): choice for choice in choices}
    found = difflib.get_close_matches(word.lower()[:80], by_lower_case, 1, 0.6)
    return by_lower_case[found[0]] if found else None


def did_you_mean(word: str, choices: Iterable[str]) -> str | None:
    choice = closest(word, choices)
    return choice and f"did you mean `{choice}`?"


def listing(names: Iterable[object]) -> str:
    return ", ".join(f"`{name}`" for name in names)
