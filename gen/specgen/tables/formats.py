"""A table of results as text. In each format, what a user wrote stays text."""

import csv
import io
import json
import math
import re
import unicodedata
from collections.abc import Callable
from typing import Any

from specgen.runs.labels import value_text
from specgen.tables.table import Row, Score, Table

DIGITS = 4  # significant ones, of a mean
LATEX = {character: f"\\{character}" for character in "{}$&#_%"} | {
    "\\": r"\textbackslash{}",
    "^": r"\textasciicircum{}",
    "~": r"\textasciitilde{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    '"': r"\texttt{\char34}",
    "`": r"\textasciigrave{}",
    "'": r"\textquotesingle{}",
    # After `\\`, these would start its arguments.
    "[": "{[}",
    "*": "{*}",
}


def caption(table: Table) -> str:
    if table.evaluation == "best":
        shown = f"Each run's evaluation with the best {value_text(table.metrics[0])}"
    else:
        shown = (
            f"Each run's {'test' if table.evaluation == 'test' else 'last evaluation'}"
        )
    varied = " and ".join(map(value_text, table.over))
    runs = f"runs that differ in {varied} or the seed" if varied else "seeds"
    return f"{shown}: mean ± sample standard deviation over n {runs}."


def best_is(table: Table) -> str:
    extreme = "highest" if table.rule == "greater" else "lowest"
    return f"the {extreme} {value_text(table.metrics[0])}"


def has_best(table: Table) -> bool:
    return any(row.is_best for row in table.rows)


def names_experiments(table: Table) -> bool:
    return len({row.experiment for row in table.rows}) > 1 or not table.columns


def label_heads(table: Table, others: list[str]) -> list[str]:
    """A var with the name of another column gets a prefix."""
    first = ["experiment"] if names_experiments(table) else []
    taken = {*first, *others}
    return first + [f"vars.{name}" if name in taken else name for name in table.columns]


def labels(table: Table, row: Row, show: Callable[[Any], Any], gap: Any) -> list[Any]:
    first = [show(row.experiment)] if names_experiments(table) else []
    return first + [
        show(row.values[n]) if n in row.values else gap for n in table.columns
    ]


def rounded(score: Score) -> list[str]:
    """The mean and any deviation, to the same decimal place."""
    numbers = [score.mean] + ([] if score.std is None else [score.std])
    size = abs(score.mean) or score.std or 1
    if not 1e-4 <= size < 1e6:
        return [f"{number:.{DIGITS - 1}e}" for number in numbers]
    places = max(DIGITS - 1 - math.floor(math.log10(size)), 0)
    return [f"{number:.{places}f}" for number in numbers]


def grid(
    table: Table, escape: Callable[[str], str], sign: str, best: str
) -> list[list[str]]:
    """The heads, then each row. `best` is a pattern for the best row's first score."""
    ends = [*table.metrics, "n"]
    lines = [[escape(value_text(head)) for head in label_heads(table, ends) + ends]]
    for row in table.rows:
        scores = [
            sign.join(rounded(row.scores[name])) if name in row.scores else ""
            for name in table.metrics
        ]
        if row.is_best:
            scores[0] = best % scores[0]
        own = labels(table, row, lambda value: escape(value_text(value)), "")
        lines.append([*own, *scores, str(row.n)])
    return lines


def width(text: str) -> int:
    """On a terminal."""
    if text.isascii():
        return len(text)
    wide = sum(unicodedata.east_asian_width(c) in "WF" for c in text)
    return len(text) + wide - sum(map(bool, map(unicodedata.combining, text)))


def aligned(lines: list[list[str]], between: str) -> list[str]:
    widths = [max(map(width, column)) for column in zip(*lines, strict=True)]
    return [
        between.join(
            c + " " * (w - width(c)) for c, w in zip(line, widths, strict=True)
        )
        for line in lines
    ]


def as_table(table: Table) -> str:
    lines = [line.rstrip() for line in aligned(grid(table, str, " ± ", "%s *"), "  ")]
    mark = f" * marks {best_is(table)}." if has_best(table) else ""
    return "\n".join([*lines, "", caption(table) + mark, ""])


def in_markdown(text: str) -> str:
    # Within a word, `_` is no markup.
    return re.sub(r"[\\`*\[\]<>|~&$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", text)


def as_markdown(table: Table) -> str:
    heads, *rows = grid(table, in_markdown, " ± ", "**%s**")
    lines = [f"| {' | '.join(line)} |" for line in [heads, ["---"] * len(heads), *rows]]
    mark = f" Bold is {best_is(table)}." if has_best(table) else ""
    return "\n".join([*lines, "", in_markdown(caption(table) + mark), ""])


def in_latex(text: str) -> str:
    escaped = "".join(LATEX.get(character, character) for character in text)
    return re.sub(r"([-,])(?=\1)", r"\1{}", escaped)  # A pair would become one sign.


def as_latex(table: Table) -> str:
    """A `tabular` that needs no package."""
    lines = grid(table, in_latex, r" $\pm$ ", r"\textbf{%s}")
    number_count = len(table.metrics) + 1
    columns = "l" * (len(lines[0]) - number_count) + "r" * number_count
    heads, *rows = (rf"{line} \\" for line in aligned(lines, " & "))
    mark = f" Bold is {best_is(table)}." if has_best(table) else ""
    return "\n".join(
        [f"% {caption(table)}{mark}", rf"\begin{{tabular}}{{{columns}}}"]
        + [r"\hline", heads, r"\hline", *rows, r"\hline", r"\end{tabular}", ""]
    )


def statistics(table: Table, row: Row) -> dict[str, float | None]:
    return {
        f"{name}_{part}": getattr(row.scores.get(name), part, None)
        for name in table.metrics
        for part in ("mean", "std")
    } | {"n": row.n}


def in_csv(value: Any) -> str:
    """A spreadsheet would run text that starts as a formula does."""
    if not isinstance(value, str):
        return json.dumps(value, ensure_ascii=False)
    return f"'{value}" if value.startswith(tuple("=+-@\t\r")) else value


def as_csv(table: Table) -> str:
    lines: list[list[Any]] = []
    for row in table.rows:
        numbers = statistics(table, row)
        heads = [*label_heads(table, list(numbers)), *numbers]
        lines += [] if lines else [list(map(in_csv, heads))]
        lines.append([*labels(table, row, in_csv, ""), *numbers.values()])
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(lines)
    return text.getvalue()


def in_json(value: Any) -> Any:
    """JSON has no number that is not finite."""
    if isinstance(value, list):
        return list(map(in_json, value))
    return (
        str(value) if isinstance(value, float) and not math.isfinite(value) else value
    )


def as_json(table: Table) -> str:
    records = []
    for row in table.rows:
        rest = {name: in_json(value) for name, value in statistics(table, row).items()}
        rest |= {"best": row.is_best, "evaluation": table.evaluation}
        rest |= {"seeds": row.seeds, "runs": list(map(str, row.runs))}
        own = labels(table, row, in_json, None)
        records.append(
            dict(zip(label_heads(table, list(rest)), own, strict=True)) | rest
        )
    return json.dumps(records, indent=2) + "\n"


FORMATS = {
    "table": as_table,
    "markdown": as_markdown,
    "csv": as_csv,
    "latex": as_latex,
    "json": as_json,
}
