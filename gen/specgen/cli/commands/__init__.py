"""One module per command: its arguments, and how it prints what the API returns."""

import argparse

import specgen
from specgen.cli.console import warn


def count(text: str) -> int:
    """The type of an argument that counts something."""
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"`{text}` is not a whole number above 0")
    return int(text)


def show_warnings(specs: list[str], output: str | None = None) -> None:
    for problem in specgen.warnings_for(specs, output):
        warn(f"warning:{str(problem).removeprefix('error:')}")
