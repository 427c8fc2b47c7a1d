"""What a comparison finds."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class SettingChange:
    """The values are YAML, or None on a side that lacks the key."""

    key: str
    before: str | None
    after: str | None


@dataclass(frozen=True)
class Change:
    """One experiment on both sides. A side without it has no label."""

    name: str
    before: str | None
    after: str | None
    settings: list[SettingChange]
    patches: dict[str, str]  # unified diffs, by file name

    @property
    def differs(self) -> bool:
        return bool(self.settings or self.patches)


@dataclass(frozen=True)
class Reach:
    """A base spec that changed, what extends it, and which of those scripts change."""

    base: Path
    extended_by: list[str]
    touched: list[str]


@dataclass(frozen=True)
class Comparison:
    experiments: list[Change]
    bases: list[Reach]
