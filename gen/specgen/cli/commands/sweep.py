"""Render specs, then run each run of their sweeps that is not finished.
Stop it at any time: the same command continues, and runs any values that you
have added. A failed run stops no other, and makes the exit status 1.

examples:
  specgen sweep exp.yaml
  specgen sweep exp.yaml --jobs 4 --python .venv/bin/python
  specgen sweep baseline.yaml ablation.yaml -o generated
"""

import argparse
import signal
from collections import Counter
from datetime import timedelta

import specgen
from specgen.cli.commands import count, show_warnings
from specgen.cli.console import BOLD, GREEN, RED, YELLOW, show, warn

STYLES = {
    r"(?<=\] )finished\b": GREEN,
    r"(?<=\] )failed\b|^failed\b": f"{BOLD};{RED}",
    r"(?<=\] )(saving|stopped|waiting)\b": YELLOW,
}
STATES = ("finished", "failed", "stopped")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("specs", nargs="+", metavar="SPEC", help="a spec, or a folder of specs")
    add("-o", "--output", default="generated", metavar="DIR", help="default: generated")
    add(
        "-j",
        "--jobs",
        type=count,
        metavar="N",
        help="the most runs at once (default: what the GPUs have room for, or 1)",
    )
    add("--python", metavar="PATH", help="default: the `python` on PATH")
    add("--fresh", action="store_true", help="move each old run aside, and start over")


class Progress:
    """A line for each piece of news, except of runs that had finished before."""

    def __init__(self, args: argparse.Namespace) -> None:
        self.args = args
        self.total = 0
        self.ended: list[specgen.RunReport] = []

    def start(self, total: int) -> None:
        self.total = total
        show_warnings(self.args.specs, self.args.output)

    def change(self, report: "specgen.RunReport") -> None:
        if report.state in STATES:
            self.ended.append(report)
        if report.state == "finished" and report.seconds is None:
            return
        line = f"[{len(self.ended)}/{self.total}] {report.state} {report.work_dir}"
        if report.seconds is not None:
            line += f" after {timedelta(seconds=round(report.seconds))}"
        if report.remark and report.state != "failed":  # The summary has those.
            line += f" ({report.remark})"
        show(line, STYLES)


def summarize(reports: "list[specgen.RunReport]", total: int, fresh: bool) -> None:
    from specgen.review.summaries import counted
    from specgen.runs.folders import RUN_OUTPUT

    states = Counter(report.state for report in reports)
    earlier = [r for r in reports if r.state == "finished" and r.seconds is None]
    states["not started"] = total - len(reports)
    parts = [f"{states[s]} {s}" for s in (*STATES, "not started") if states[s]]
    if earlier:
        parts[0] += f" ({len(earlier)} already had)"
    show(f"{counted(total, 'run')}: {', '.join(parts)}")
    for report in reports:
        if report.state == "failed":
            show(f"failed {report.work_dir}: {report.remark}", STYLES)
    if any(r.state == "failed" and r.seconds is not None for r in reports):
        warn(f"help: {RUN_OUTPUT} in a work folder has all that its run printed")
    if states["stopped"] or states["not started"]:
        warn(f"help: the same command{' without --fresh' if fresh else ''} continues")


class Signalled(KeyboardInterrupt):
    """The argument is the signal's number."""


def interrupt(number: int, _: object) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Another would cut the summary short.
    raise Signalled(number)


def run(args: argparse.Namespace) -> int:
    from specgen.sweeps.running import stop_signals

    progress = Progress(args)
    handlers = {number: signal.signal(number, interrupt) for number in stop_signals()}
    try:
        reports = specgen.sweep(
            args.specs,
            args.output,
            jobs=args.jobs,
            python=args.python,
            fresh=args.fresh,
            on_start=progress.start,
            on_change=progress.change,
        )
        summarize(progress.ended, progress.total, args.fresh)
        return int(any(report.state != "finished" for report in reports))
    except Signalled as stop:  # By now every run has saved.
        if progress.total:
            summarize(progress.ended, progress.total, args.fresh)
        return 128 + int(stop.args[0])
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
