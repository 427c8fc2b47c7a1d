"""Make a table of the runs below some folders: a row for each setting, with the
mean and the sample standard deviation over its seeds. Runs that have not
finished are listed apart, on stderr.

examples:
  specgen results work_dirs/exp
  specgen results work_dirs --metrics top1 loss --evaluation best --sort top1
  specgen results work_dirs/exp --over fold
  specgen results work_dirs/exp --format latex > table.tex
"""

import argparse

import specgen
from specgen.cli.console import show, warn


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("folders", nargs="+", metavar="FOLDER", help="a work folder, or one above some")
    add(
        "--metrics",
        nargs="+",
        default=[],
        metavar="NAME",
        help="names or patterns; the first decides what is best (default: all)",
    )
    add(
        "--format",
        choices=["table", "markdown", "csv", "latex", "json"],
        default="table",
    )
    add(
        "--evaluation",
        choices=["last", "best", "test"],
        help="which of each run's scores (default: last)",
    )
    add(
        "--rule",
        choices=["greater", "less"],
        help="which is better, where the first metric's name does not tell",
    )
    add(
        "--over",
        nargs="+",
        default=[],
        metavar="VAR",
        help="average over these vars, as over seeds",
    )
    add("--sort", metavar="NAME", help="by a metric, best first, or by a var")


def run(args: argparse.Namespace) -> int:
    from specgen.tables.formats import caption

    table = specgen.results(
        args.folders,
        metrics=args.metrics,
        evaluation=args.evaluation,
        rule=args.rule,
        sort=args.sort,
        over=args.over,
    )
    if table.rows:
        show(table.text(args.format), {})
        if args.format in ("csv", "json"):
            warn(f"note: {caption(table)}")
    for warning in table.warnings:
        warn(f"warning: {warning}")
    for other in table.left_out:
        warn(f"note: left out `{other.path}`: {other.reason}")
    if not table.rows:
        raise specgen.SpecError(specgen.Problem("no run has finished with a score"))
    return 0
