"""Write a small project that trains as it is, on data that it draws itself:
a commented spec, a model and a dataset. No file is overwritten.

examples:
  specgen init classification demo
  specgen init gan   # into this folder
"""

import argparse
import os
import re
import shlex
from pathlib import Path

import specgen
from specgen.cli.console import show
from specgen.output.starters import KINDS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("kind", metavar="KIND", choices=KINDS, help="one of: %(choices)s")
    add("folder", metavar="DIR", nargs="?", default=".", help="default: this folder")


def missing_packages(script: str) -> list[str]:
    """Those in the script's block of dependencies that are not installed here."""
    from importlib.metadata import distributions

    (line,) = re.findall(r"^# dependencies = (.*)", script, re.MULTILINE)
    listed = re.findall(r'"(([\w-]+)[^"]*)"', line)
    return [wanted for wanted, name in listed if not list(distributions(name=name))]


def run(args: argparse.Namespace) -> int:
    for path in specgen.init(args.kind, args.folder):
        show(f"wrote {path}")
    script = specgen.render(Path(args.folder, f"{args.kind}.yaml"))["train.py"]
    missing = missing_packages(script)
    steps = [shlex.join(["pip", "install", *missing])] if missing else []
    if not os.path.samefile(args.folder, "."):
        folder = f"./{args.folder}" if args.folder.startswith("-") else args.folder
        steps.append(f"cd {shlex.quote(folder)}")
    steps.append(f"specgen render {args.kind}.yaml -o generated")
    steps.append(f"python generated/{args.kind}/train.py")
    show("\n  ".join(["\nNext:", *steps]))
    return 0
