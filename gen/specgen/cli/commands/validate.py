"""Report every mistake in some specs, each with its file, line and column.

examples:
  specgen validate exp.yaml
  specgen validate specs --imports   # in the folder that you launch scripts in
"""

import argparse

import specgen
from specgen.cli.commands import show_warnings
from specgen.cli.console import show


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("specs", nargs="+", metavar="SPEC", help="a spec, or a folder of specs")
    add(
        "--imports",
        action="store_true",
        help="also import each target, and check its arguments",
    )


def run(args: argparse.Namespace) -> int:
    for path in specgen.validate(args.specs, imports=args.imports):
        show(f"{path}: valid")
    show_warnings(args.specs)
    return 0
