"""The scripts of two experiments as they run: with the edits that are recorded."""

from pathlib import Path

from specgen.output.edits import EDITS, sections
from specgen.output.git import patched
from specgen.review.revisions import Tree

Files = dict[str, str]


def recorded_edits(tree: Tree, folder: Path) -> str:
    return tree.read(folder / EDITS) if tree.is_file(folder / EDITS) else ""


def edited(files: Files, patch: str) -> Files | None:
    """None where the patch was recorded for another render."""
    result = dict(files)
    for name, section in sections(patch.encode()).items():
        text = name in files and patched(name, files[name].encode(), section)
        if not text:
            return None
        result[name] = text.decode()
    return result


def with_edits(renders: list[Files], patches: list[str]) -> list[Files]:
    """If either patch does not fit, both are compared beside the renders."""
    pairs = list(zip(renders, patches, strict=True))
    applied = [edited(files, patch) for files, patch in pairs]
    if None in applied:
        return [files | {EDITS: patch} for files, patch in pairs]
    return [files for files in applied if files]
