"""Which render a script began as, after a kill has left the manifest behind.

A script's new text is staged under a name of its own, and then renamed. So whether that
file is still there tells if the script was replaced, even once someone has edited it.
"""

import json
import re
import uuid
from pathlib import Path

from specgen.language.diagnostics import Problem, SpecError

JOURNAL = ".rendering.json"
LEFTOVER = re.compile(
    r"\.+(train|sweep|edits|manifest|rendering)\..*\.(next|\d+\.[01])"
)


def bases_in_journal(folder: Path) -> dict[str, str]:
    """The hash of each file's render. Empty unless a render was cut short."""
    try:
        entries = json.loads((folder / JOURNAL).read_bytes())
        return {
            name: entry["before" if (folder / entry["staged"]).exists() else "after"]
            for name, entry in entries.items()
        }
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise SpecError(Problem(f"cannot read `{folder / JOURNAL}`: {error}")) from None


class Journal:
    """The scripts of one folder that are about to be replaced."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.entries = {
            name: {"staged": JOURNAL, "before": base}
            for name, base in bases_in_journal(folder).items()
        }
        self.was_cut_short = bool(self.entries)
        self.staged: dict[Path, bytes] = {}

    def stage(self, name: str, content: bytes, before: str, after: str) -> Path:
        path = self.folder / f".{name}.{uuid.uuid4().hex[:8]}.next"
        self.entries[name] = {"staged": path.name, "before": before, "after": after}
        self.staged[path] = content
        return path

    def opening(self) -> dict[Path, bytes]:
        """What must be written before any script is replaced."""
        if not self.staged:
            return {}
        return self.staged | {self.folder / JOURNAL: json.dumps(self.entries).encode()}

    def close(self) -> None:
        (self.folder / JOURNAL).unlink(missing_ok=True)
        if self.was_cut_short:
            for path in self.folder.iterdir():
                if LEFTOVER.fullmatch(path.name):
                    path.unlink(missing_ok=True)
