"""The `specgen` command."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from specgen.diagnostics import SpecError
from specgen.discover import load_experiments
from specgen.rendering import render_files
from specgen.schema import schema_text
from specgen.write import write_experiment


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="specgen")
    commands = parser.add_subparsers(dest="command", required=True)
    render = commands.add_parser(
        "render", help="write DIR/<name>/train.py for each spec"
    )
    render.add_argument("specs", nargs="+", type=Path, metavar="SPEC")
    render.add_argument("-o", "--output", type=Path, required=True, metavar="DIR")
    validate = commands.add_parser("validate", help="report every mistake")
    validate.add_argument("specs", nargs="+", type=Path, metavar="SPEC")
    commands.add_parser("schema", help="print the JSON Schema")
    args = parser.parse_args(argv)
    try:
        if args.command == "schema":
            print(schema_text(), end="")
        elif args.command == "validate":
            for experiment in load_experiments(args.specs):
                print(f"{experiment.path}: valid")
        else:
            experiments = load_experiments(args.specs, args.output)
            for experiment, files in [(e, render_files(e)) for e in experiments]:
                folder = args.output / experiment.name
                changed = write_experiment(folder, experiment.path.name, files)
                print(f"{'wrote' if changed else 'unchanged'} {folder / 'train.py'}")
    except SpecError as error:
        print(error, file=sys.stderr)
        return 1
    return 0
