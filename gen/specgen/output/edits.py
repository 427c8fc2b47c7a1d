"""`edits.patch`: what is the user's own in a folder's scripts."""

import ast
import re
from collections.abc import Mapping

from specgen.emit.library import free_names
from specgen.output.git import patched
from specgen.output.patches import unified_diff

EDITS = "edits.patch"
EDITABLE = ("train.py", "train.sbatch")
MARKER = re.compile(rb"(?m)^(?:(?:<{7}|>{7})(?: |\r?$)|={7}\r?$)")


def with_newlines(content: bytes) -> bytes:
    """A checkout may have turned each into CRLF."""
    return content.replace(b"\r\n", b"\n")


def as_in(found: bytes | None, content: bytes) -> bytes:
    """With the line ends that most lines of `found` have."""
    has_crlf = found and 2 * found.count(b"\r\n") > found.count(b"\n")
    return content.replace(b"\n", b"\r\n") if has_crlf else content


def edits_to(name: str, render: bytes, edited: bytes) -> bytes:
    before, after = (text.decode(errors="surrogateescape") for text in (render, edited))
    patch = unified_diff(before, after, f"a/{name}", f"b/{name}")
    return patch.encode(errors="surrogateescape")


def sections(patch: bytes) -> dict[str, bytes]:
    """By the file that each one changes."""
    parts = re.split(rb"(?m)^(?=--- a/\S+\n\+\+\+ b/)", with_newlines(patch))
    return {changed_file(part): part for part in parts[1:]}


def changed_file(section: bytes) -> str:
    return section.split()[1].removeprefix(b"a/").decode(errors="replace")


def joined_sections(by_name: Mapping[str, bytes]) -> bytes:
    return b"".join(by_name[name] for name in sorted(by_name))


def is_recorded(name: str, render: bytes, found: bytes, section: bytes) -> bool:
    """Whether the file is the render plus that patch."""
    if edits_to(name, render, found) == section:
        return True
    # An editor or a hook may have trimmed the patch's blank lines.
    return bool(section) and patched(name, render, section) == found


def undefined_names(source: bytes) -> set[str]:
    """Raises SyntaxError for what is no Python."""
    text = source.decode("utf-8-sig", errors="replace")
    nodes = ast.walk(ast.parse(text))
    declared = {n for node in nodes if isinstance(node, ast.Global) for n in node.names}
    return set(free_names(text)) - declared


def new_flaw(edited: bytes, merged: bytes) -> str:
    """What a merge without a conflict has broken all the same, as far as text shows."""
    try:
        before = undefined_names(edited)
    except (SyntaxError, ValueError):
        return ""
    try:
        names = sorted(undefined_names(merged) - before)
    except SyntaxError as error:
        return f"The merged script is not valid Python: {error.msg}, at `{(error.text or '').strip()}`."
    return f"The new render no longer defines {', '.join(names)}." if names else ""


def marked_with(flaw: str, merged: bytes) -> bytes:
    """As a conflict, so that nothing takes the script for a sound one."""
    note = f"<<<<<<< your edits\n{flaw}\n=======\nCheck the script, and delete these five lines.\n"
    return f"{note}>>>>>>> new render\n".encode() + merged
