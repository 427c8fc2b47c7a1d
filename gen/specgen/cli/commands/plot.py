"""Draw the losses, learning rate and metrics of runs into one image. A run is a work
folder or a JSON log, also one of mmcv's, and may still be going. A folder
above work folders gives one curve for each setting, with a band over the seeds.

examples:
  specgen plot work_dirs/baseline work_dirs/fp16 -o runs.png
  specgen plot work_dirs/ablation -o sweep.png
  specgen plot old/20230101_120000.log.json work_dirs/new -o runs.svg
  specgen plot work_dirs/exp -o boxes.png --keys 'bbox_*' grad_norm
"""

import argparse

import specgen
from specgen.cli.console import show, warn


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "runs", nargs="+", metavar="RUN", help="a work folder, one above some, or a log"
    )
    add("-o", "--output", required=True, metavar="FILE", help="a .png or .svg file")
    add(
        "--keys",
        nargs="+",
        default=[],
        metavar="KEY",
        help="names or patterns of what to draw",
    )


def run(args: argparse.Namespace) -> int:
    from specgen.review.summaries import some_of

    plot = specgen.plot(args.runs, args.output, keys=args.keys)
    for path in plot.empty:
        warn(f"note: `{path}` has logged nothing yet")
    for warning in plot.warnings:
        warn(f"warning: {warning}")
    show(f"wrote {args.output}: {', '.join(plot.shown)}")
    if plot.others and not args.keys:
        show(f"note: `--keys` can also draw {some_of(plot.others)}")
    return 0
