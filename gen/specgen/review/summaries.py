"""A comparison as plain text, and as Markdown for a pull request."""

import html
import re
from collections.abc import Iterator

from specgen.output.patches import count_changes
from specgen.review.changes import Change, Comparison, Reach, SettingChange

UNSET = "(not set)"
CODE_BUDGET = 40_000  # characters; GitHub takes 65,536 in a comment
NAMES_SHOWN = 10


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def some_of(names: list[str]) -> str:
    more = len(names) - NAMES_SHOWN
    return ", ".join(names[:NAMES_SHOWN]) + (f" and {more} more" if more > 0 else "")


def reach_sentence(reach: Reach, base: str, touched: list[str]) -> str:
    return (
        f"The change to {base} touches {counted(len(touched), 'experiment')}"
        f" of the {len(reach.extended_by)} that it is a base of"
        + (f": {some_of(touched)}." if touched else ".")
    )


def change_as_text(change: Change) -> Iterator[str]:
    if not (change.before and change.after):
        yield f"{'added' if change.after else 'removed'} {change.after or change.before}\n"
    elif change.differs:
        width = max((len(setting.key) for setting in change.settings), default=0)
        lines = [
            f"  {s.key:{width}}  {s.before or UNSET} -> {s.after or UNSET}\n"
            for s in change.settings
        ]
        yield f"Settings, {change.before} -> {change.after}\n" + (
            "".join(lines) or "  (the same)\n"
        )
        yield from change.patches.values() or ["The code is the same.\n"]


def as_text(comparison: Comparison) -> str:
    parts = [
        part for change in comparison.experiments for part in change_as_text(change)
    ]
    reaches = [
        f"{reach_sentence(r, str(r.base), r.touched)}\n" for r in comparison.bases
    ]
    return "\n".join([*(parts or ["No differences.\n"]), *reaches])


def ticks(text: str, least: int) -> str:
    """More backticks than `text` has in a row."""
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", text))])


def code(text: str) -> str:
    padded = f" {text} " if "`" in text else text
    return ticks(text, 1) + padded.replace("\n", " ") + ticks(text, 1)


def row(*cells: str) -> str:
    return "| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |"


def settings_table(changes: list[Change], with_names: bool) -> str:
    """One row for each change, however many experiments share it."""
    users: dict[SettingChange, list[str]] = {}
    for change in changes:
        for setting in change.settings:
            users.setdefault(setting, []).append(code(change.name))
    heads = ["Setting", "Before", "After", "Experiments"][: 3 + with_names]
    rows = [row(*heads), row(*["---"] * len(heads))]
    for setting, names in users.items():
        values = [code(v) if v else UNSET for v in (setting.before, setting.after)]
        rows.append(row(*[code(setting.key), *values, some_of(names)][: len(heads)]))
    return "\n".join(rows) if users else "No setting differs."


def folded_patches(changes: list[Change]) -> Iterator[str]:
    spent = left_out = 0
    for change in changes:
        for name, patch in change.patches.items():
            added, removed = count_changes(patch)
            title = (
                f"<code>{html.escape(change.name)}/{name}</code>: +{added} -{removed}"
            )
            fence = ticks(patch, 3)
            block = f"<details>\n<summary>{title}</summary>\n\n{fence}diff\n{patch}{fence}\n\n</details>"
            if spent + len(block) > CODE_BUDGET:
                left_out += 1
            else:
                spent += len(block)
                yield block
    if left_out:
        yield f"Left out for length: the changes to {counted(left_out, 'file')}."


def as_markdown(comparison: Comparison) -> str:
    everything = comparison.experiments
    changed = [change for change in everything if change.differs]
    added = [code(change.name) for change in everything if not change.before]
    removed = [code(change.name) for change in everything if not change.after]
    total = len(changed) + len(added) + len(removed)
    parts = [f"### {total} of {counted(len(everything), 'experiment')} changed"]
    if len(everything) == len(changed) == 1:
        parts.append(
            f"From {code(str(changed[0].before))} to {code(str(changed[0].after))}."
        )
    for reach in comparison.bases:
        parts.append(
            reach_sentence(reach, code(str(reach.base)), [*map(code, reach.touched)])
        )
    parts += [f"Added: {some_of(added)}."] if added else []
    parts += [f"Removed: {some_of(removed)}."] if removed else []
    if changed:
        parts += [
            settings_table(changed, len(everything) > 1),
            *folded_patches(changed),
        ]
    return "\n\n".join(parts) + "\n"
