"""A generated script against bare loops and the peers: `python -m benchmarks.training`.

Each contestant is a fresh process on one thread. They take turns, round after round.
"""

import argparse
import itertools
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch

from benchmarks.workload import BLOCK
from specgen.experiment import load_experiment
from specgen.rendering import render_files

ROOT = Path(__file__).resolve().parents[1]
STEPS = 3000
PEERS = ("ignite", "mmengine", "accelerate", "lightning")


@dataclass
class Reading:
    start: float  # seconds from the launch to the first step
    step: float  # microseconds per step, in the quickest block
    mean_step: float  # the same over the whole run
    memory: float  # peak MiB


def measure(arguments: list[str], ranks: int = 1, work: Path | None = None) -> Reading:
    launcher = [
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        f"--nproc-per-node={ranks}",
    ]
    with tempfile.TemporaryDirectory() as folder:
        if work:
            shutil.copytree(work, Path(folder, "work"), symlinks=True)
        env = os.environ | {
            "READINGS": "readings",
            "OMP_NUM_THREADS": "1",
            "PYTHONPATH": str(ROOT),
        }
        launched = time.time()
        command = [sys.executable, *launcher * (ranks > 1), *arguments]
        subprocess.run(command, cwd=folder, env=env, check=True, capture_output=True)
        times, memory = json.loads(Path(folder, "readings").read_text())
    blocks = [1e6 * (b - a) / BLOCK for a, b in itertools.pairwise(times)] or [0]
    return Reading(times[0] - launched, min(blocks), statistics.mean(blocks), memory)


def loop(name: str, optimizer: str, ranks: int = 1) -> Callable[[], Reading]:
    return partial(
        measure,
        ["-m", "benchmarks.loops", name, optimizer, str(32 * STEPS * ranks)],
        ranks,
    )


def script(
    scratch: Path, optimizer: str, samples: int = 32 * STEPS, **length: object
) -> list[str]:
    spec = {
        "work_dir": "work",
        "model": {"_target_": "benchmarks.workload.Mlp"},
        "data": {
            "train": {"_target_": "benchmarks.workload.Samples", "size": samples},
            "batch_size": 32,
        },
        "optimizer": {"type": optimizer, "lr": 1e-3}
        | ({"momentum": 0.9} if optimizer == "SGD" else {}),
    } | (length or {"epochs": 1})
    path = Path(tempfile.mkdtemp(dir=scratch), "train.py")
    experiment = load_experiment("bench.yaml", lambda *_: json.dumps(spec))
    path.write_text(render_files(experiment)["train.py"])
    return [str(path)]


def resumption(scratch: Path, iteration: int) -> Callable[[], Reading]:
    """A run of one step, whose counters and logs are then moved on to `iteration`."""
    before, after = (
        script(scratch, "AdamW", iters=iters) for iters in (1, iteration + 1)
    )
    folder = Path(before[0]).parent
    env = os.environ | {"READINGS": "readings", "PYTHONPATH": str(ROOT)}
    subprocess.run(
        [sys.executable, *before], cwd=folder, env=env, check=True, capture_output=True
    )
    saved = torch.load(folder / "work/iter_1.pth", weights_only=True)
    epoch, inner = divmod(iteration, STEPS)
    saved["progress"] |= {"iteration": iteration, "epoch": epoch, "sample": 32 * inner}
    saved["run"]["settings"]["iters"] = iteration + 1
    for name in saved["history"]["sizes"]:
        log = folder / "work" / name
        saved["history"]["sizes"][name] = log.write_bytes(
            log.read_bytes() * (1 + iteration // 50)
        )
    torch.save(saved, folder / "work/iter_1.pth")
    return partial(measure, after, work=folder / "work")


def contest(
    title: str,
    fields: list[str],
    rounds: int,
    contestants: dict[str, Callable[[], Reading]],
) -> None:
    """Print each contestant's best round, and its ratio to the first one's."""
    readings: dict[str, list[Reading]] = {name: [] for name in contestants}
    for _, (name, run) in itertools.product(range(rounds), contestants.items()):
        readings[name].append(run())
    best = {
        name: [min(getattr(r, f) for r in own) for f in fields]
        for name, own in readings.items()
    }
    units = {
        "start": "Start, s",
        "step": "Step, µs",
        "mean_step": "Mean step, µs",
        "memory": "Peak MiB",
    }
    print(
        f"\n| {title} | {' | '.join(units[f] for f in fields)} |\n|---|{'---|' * len(fields)}"
    )
    for name, values in best.items():
        pairs = zip(values, next(iter(best.values())), strict=True)
        print(
            f"| {name} | {' | '.join(f'{v:.3g} ({v / base:.2f})' if v < 100 else f'{v:.0f} ({v / base:.2f})' for v, base in pairs)} |",
            flush=True,
        )


def against_bare(
    scratch: Path, optimizer: str, ranks: int = 1
) -> dict[str, Callable[[], Reading]]:
    return {
        "bare loop, fused": loop("bare", optimizer, ranks),
        "control: the same again": loop("bare", optimizer, ranks),
        "specgen": partial(
            measure, script(scratch, optimizer, 32 * STEPS * ranks), ranks
        ),
    }


def growth(scratch: Path) -> dict[str, Callable[[], Reading]]:
    sizes = {
        "100,000 samples, 3,000 iterations": (1, 1),
        "10 times the iterations": (1, 10),
        "10 times the samples": (10, 1),
    }
    return {
        name: partial(
            measure,
            script(
                scratch,
                "AdamW",
                100_000 * s,
                iters=STEPS * i,
                checkpoint=f"{STEPS} iters",
            ),
        )
        for name, (s, i) in sizes.items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--only", nargs="+", default=["adamw", "sgd", "ddp", "resume", "growth"]
    )
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--no-peers", action="store_true")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        scratch, steps = Path(name), ["step", "mean_step", "start"]
        if "adamw" in args.only:
            others = {
                name: loop(name, "AdamW")
                for name in ("textbook", *PEERS * (not args.no_peers))
            }
            contest(
                "AdamW", steps, args.rounds, against_bare(scratch, "AdamW") | others
            )
        if "sgd" in args.only:
            contest("SGD", steps, args.rounds, against_bare(scratch, "SGD"))
        if "ddp" in args.only:
            contest(
                "AdamW on 2 gloo ranks",
                steps[:2],
                args.rounds,
                against_bare(scratch, "AdamW", 2),
            )
        if "resume" in args.only:
            early = resumption(scratch, 10)
            resumptions = {
                "10": early,
                "control: the same again": early,
                "1,000,000": resumption(scratch, 10**6),
            }
            contest("Resuming at iteration", ["start"], args.rounds, resumptions)
        if "growth" in args.only:
            contest("Growth", ["mean_step", "memory"], args.rounds, growth(scratch))


if __name__ == "__main__":
    main()
