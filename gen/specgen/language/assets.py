"""Where the schema and the templates lie."""

from pathlib import Path


def asset_dir(name: str) -> Path:
    """Inside the package when installed, and at the top of a checkout."""
    package = Path(__file__).resolve().parents[1]
    return package / name if (package / name).is_dir() else package.parents[1] / name
