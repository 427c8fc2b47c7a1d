"""Write a small project that trains as it is: a commented spec, a model and a dataset.
A starter draws its own data. With --data, the project trains a pretrained model on
yours: class folders, a CSV file, folders of masks, or a YOLO, COCO or VOC export.
No file is overwritten.

examples:
  specgen init classification demo
  specgen init gan   # into this folder
  specgen init --data ~/photos my_project
"""

import argparse
import os
import re
import shlex
from importlib.util import find_spec
from pathlib import Path

import specgen
from specgen.cli.console import show
from specgen.starting.starters import KINDS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("kind", metavar="KIND", nargs="?", help=f"one of: {', '.join(KINDS)}")
    add("folder", metavar="DIR", nargs="?", help="default: this folder")
    add(
        "--data", metavar="PATH", help="a folder or a file of yours, in place of a KIND"
    )
    parser.set_defaults(wrong_usage=parser.error)


def missing_packages(script: str) -> list[str]:
    """Those in the script's block of dependencies that are not installed here."""
    from importlib.metadata import distributions

    (line,) = re.findall(r"^# dependencies = (.*)", script, re.MULTILINE)
    listed = re.findall(r'"(([\w-]+)[^"]*)"', line)
    return [wanted for wanted, name in listed if not list(distributions(name=name))]


def write(args: argparse.Namespace) -> list[Path]:
    if not args.data:
        if args.kind not in KINDS:
            args.wrong_usage(f"give --data, or a KIND: choose from {', '.join(KINDS)}")
        return specgen.init(args.kind, args.folder or ".")
    if args.folder or args.kind in KINDS:
        args.wrong_usage("the data decides the KIND, so give --data just a DIR")
    findings, paths = specgen.init_from_data(args.data, args.kind or ".")
    show("\n".join(findings))
    return paths


def run(args: argparse.Namespace) -> int:
    paths = write(args)
    for path in paths:
        show(f"wrote {path}")
    spec = next(path for path in paths if path.stem in KINDS)
    missing = missing_packages(specgen.render(spec)["train.py"])
    if args.data and not find_spec("timm") and "timm" not in missing:
        missing.append("timm")  # The project's own model.py imports it.
    steps = [shlex.join(["pip", "install", *missing])] if missing else []
    if not os.path.samefile(spec.parent, "."):
        folder = str(spec.parent)
        steps.append(shlex.join(["cd", f"./{folder}" if folder[0] == "-" else folder]))
    steps.append(f"specgen render {spec.name} -o generated")
    steps.append(f"python generated/{spec.stem}/train.py")
    show("\n  ".join(["\nNext:", *steps]))
    return 0
