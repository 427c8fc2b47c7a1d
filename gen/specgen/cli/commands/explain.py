"""Show a spec with everything inherited and all defaults, where each value
came from, the runs of its sweep, the global batch, and the learning rate and
momentum over the run.

examples:
  specgen explain exp.yaml
  specgen explain exp.yaml --iters-per-epoch 7330 --processes 8
  specgen explain exp.yaml -o schedule.png
"""

import argparse
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import specgen
from specgen.cli.commands import count
from specgen.cli.console import FAINT, show, warn

if TYPE_CHECKING:
    from specgen.review.curves import Curve

ORIGIN_COLUMN = 48
RUNS_SHOWN = 20


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("spec", metavar="SPEC")
    add("--iters-per-epoch", type=count, metavar="N", help="the length of an epoch")
    add(
        "--processes",
        type=count,
        metavar="N",
        help="how many the launcher starts in all",
    )
    add(
        "-o",
        "--output",
        type=Path,
        metavar="FILE",
        help="also draw the curves into a .png or .svg file",
    )


def spec_lines(explanation: "specgen.Explanation") -> Iterator[str]:
    from specgen.review.settings import as_yaml

    for line, setting in as_yaml(explanation.settings):
        if setting:
            place = setting.place
            origin = f"{place.file}:{place.line}" if place else "default"
            line = f"{line:{ORIGIN_COLUMN - 2}}  # {origin}"
        yield line


def batch_line(explanation: "specgen.Explanation") -> str:
    batch = explanation.global_batch or 0
    devices = explanation.devices
    line = f"Global batch: {batch} ({explanation.batch_size} per device x {devices})"
    if (window := explanation.accumulate) > 1:
        line += f"; {batch * window} per update, which takes {window} iterations"
    return line


def sweep_lines(explanation: "specgen.Explanation") -> Iterator[str]:
    from specgen.review.summaries import counted

    runs = explanation.sweep
    yield f"Sweep: {counted(len(runs), 'run')}"
    yield from (f"  {run.work_dir}" for run in runs[:RUNS_SHOWN])
    if len(runs) > RUNS_SHOWN:
        yield f"  and {len(runs) - RUNS_SHOWN} more, all in sweep.txt"
    if explanation.global_batch:
        yield "What follows has each var at its default."


def draw_curves(curves: "list[Curve]", spec: str, output: Path) -> None:
    from specgen.plots.figures import draw

    panels = {
        c.name: {spec: {i + 1: v for i, v in zip(c.iterations, c.values, strict=True)}}
        for c in curves
        if c.values
    }
    if not panels:
        raise specgen.SpecError(specgen.Problem(f"`{spec}` has no schedule to draw"))
    draw(panels, [spec], output)
    show(f"wrote {output}")


def run(args: argparse.Namespace) -> int:
    from specgen.review.text_charts import chart

    explanation = specgen.explain(
        args.spec, iters_per_epoch=args.iters_per_epoch, processes=args.processes
    )
    show("\n".join(spec_lines(explanation)), {r"  # [^#\n]*$": FAINT})
    if explanation.sweep:
        show("\n".join(["", *sweep_lines(explanation)]), {})
    if explanation.global_batch:
        show(f"\n{batch_line(explanation)}")
    for curve in explanation.curves:
        lines = chart(curve) if curve.values else [f"{curve.name}: {curve.remark}"]
        show("\n".join(["", *lines]), {})
    for assumption in explanation.assumptions:
        warn(f"note: this assumes {assumption}")
    if args.output:
        draw_curves(explanation.curves, args.spec, args.output)
    return 0
