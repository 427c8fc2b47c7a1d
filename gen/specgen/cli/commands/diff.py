"""Show the settings that differ between two experiments, then the code.
Each side is a spec, a folder of specs, REV:path of either in git, or a work folder.
Two revisions of a base spec also stand for the specs that extend it.

examples:
  specgen diff baseline.yaml fp16.yaml
  specgen diff HEAD:exp.yaml exp.yaml
  specgen diff work_dirs/a work_dirs/b
  specgen diff main:specs specs --format markdown   # for a pull request
"""

import argparse

import specgen
from specgen.cli.console import PATCHES, show


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("before", metavar="A", help="the old side")
    parser.add_argument("after", metavar="B", help="the new side")
    parser.add_argument(
        "-o",
        "--output",
        default="generated",
        metavar="DIR",
        help="where the scripts' hand edits are recorded (default: generated)",
    )
    parser.add_argument("--format", choices=["text", "markdown"], default="text")


def run(args: argparse.Namespace) -> int:
    from specgen.review.summaries import as_markdown, as_text

    comparison = specgen.diff(args.before, args.after, args.output)
    if args.format == "markdown":
        show(as_markdown(comparison), {})
    else:
        show(as_text(comparison), PATCHES)
    return 0
