"""Whole runs: the start, a late resume, and growth with the length and the data.

    python -m benchmarks.runs

The contestants follow each other, round after round.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch

from benchmarks.contestants import loop, script
from benchmarks.players import ROOT, TURN, playing
from benchmarks.tables import CONTROL, in_rounds, print_table
from benchmarks.workload import BATCH

STEPS = 3000  # in an epoch
SAMPLES = STEPS * BATCH


def startup(arguments: list[str], work: Path | None = None) -> float:
    with playing(arguments, work=work) as player:
        return player.startup


def compare_starts(scratch: Path, rounds: int) -> None:
    bare = partial(startup, loop("bare", "AdamW", SAMPLES))
    own = partial(startup, script(scratch, "AdamW", SAMPLES))
    readings = in_rounds({"Bare loop": bare, CONTROL: bare, "specgen": own}, rounds)
    print_table("Launch to first step", "Seconds", readings)


def resumption(scratch: Path, iteration: int) -> Callable[[], float]:
    """A run of one step, whose counters and logs are then moved on to `iteration`."""
    first = script(scratch, "AdamW", SAMPLES, iters=1)
    work = Path(first[0]).with_name("work")
    variables = os.environ | {"PYTHONPATH": str(ROOT)}
    command = [sys.executable, *first, "--work-dir", str(work)]
    subprocess.run(command, env=variables, check=True, capture_output=True)
    saved = torch.load(work / "iter_1.pth", weights_only=True)
    epoch, inner = divmod(iteration, STEPS)
    saved["progress"].update(iteration=iteration, epoch=epoch, sample=BATCH * inner)
    saved["run"]["settings"]["iters"] = iteration + 1
    sizes = saved["history"]["sizes"]
    for name in sizes:
        lines = (work / name).read_bytes() * (1 + iteration // 50)
        sizes[name] = (work / name).write_bytes(lines)
    torch.save(saved, work / "iter_1.pth")
    return partial(
        startup, script(scratch, "AdamW", SAMPLES, iters=iteration + 1), work
    )


def compare_resumptions(scratch: Path, rounds: int) -> None:
    early = resumption(scratch, 10)
    late = resumption(scratch, 10**6)
    contestants = {"Iteration 10": early, CONTROL: early, "Iteration 1,000,000": late}
    print_table("Resuming", "Seconds", in_rounds(contestants, rounds))


def whole_run(arguments: list[str], steps: int) -> tuple[float, float]:
    """The seconds from the first step to the last, and the peak memory."""
    with playing(arguments) as player:
        return sum(player.take_turn() for _ in range(steps // TURN)), player.peak_mib


def compare_growth(scratch: Path, rounds: int) -> None:
    def run(samples: int, steps: int) -> Callable[[], tuple[float, float]]:
        saves = f"{STEPS} iters"
        arguments = script(scratch, "AdamW", samples, iters=steps + 1, checkpoint=saves)
        return partial(whole_run, arguments, steps)

    contestants = {
        f"{STEPS:,} iterations over {SAMPLES:,} samples": run(SAMPLES, STEPS),
        CONTROL: run(SAMPLES, STEPS),
        "10 times the iterations": run(SAMPLES, 10 * STEPS),
        "10 times the samples, in one pass": run(10 * SAMPLES, 10 * STEPS),
    }
    readings = in_rounds(contestants, -(-rounds // 5))  # Such a round is long.
    for place, unit in enumerate(("Seconds", "Peak MiB")):
        column = {name: [r[place] for r in own] for name, own in readings.items()}
        print_table("Growth", unit, column)


def main() -> None:
    contests = {
        "start": compare_starts,
        "resume": compare_resumptions,
        "growth": compare_growth,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=contests, default=contests)
    parser.add_argument("--rounds", type=int, default=15, help="a fifth for growth")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        for name in args.only:
            contests[name](Path(scratch), args.rounds)


if __name__ == "__main__":
    main()
