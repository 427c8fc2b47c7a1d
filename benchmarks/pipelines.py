"""Runs that wait for data, from the first batch to the last; and the memory of a test.

    python -m benchmarks.pipelines --bccd BCCD_Dataset/BCCD

The contestants follow each other, round after round.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

import specgen
from benchmarks.pipeline_work import Timed
from benchmarks.players import ROOT, TORCHRUN
from benchmarks.tables import CONTROL, in_rounds, print_table
from benchmarks.workload import BATCH

FORMS = ("plain", "full")


def call(name: str, **arguments: Any) -> dict[str, Any]:
    return {"_target_": f"benchmarks.pipeline_work.{name}", **arguments}


def report(arguments: list[str], column: int = 0, ranks: int = 1, **more: str) -> float:
    """The seconds, or the peak MiB, of a run in an empty folder."""
    launcher = [*TORCHRUN, f"--nproc-per-node={ranks}"] if ranks > 1 else []
    variables = {"PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1"}
    variables |= {"GLOO_SOCKET_IFNAME": "lo"} | more
    with tempfile.TemporaryDirectory() as folder:
        ended = subprocess.run(
            [sys.executable, *launcher, *arguments],
            cwd=folder,
            env=os.environ | variables,
            capture_output=True,
            text=True,
            check=False,
        )
        if ended.returncode:
            sys.exit(ended.stdout + ended.stderr)
        return float(Path(folder, "report").read_text().split()[column])


def rendered(scratch: Path, spec: dict[str, Any]) -> list[str]:
    folder = Path(tempfile.mkdtemp(dir=scratch))
    (folder / "bench.yaml").write_text(json.dumps(spec))
    (folder / "train.py").write_text(specgen.render(folder / "bench.yaml")["train.py"])
    return [str(folder / "train.py")]


def rival(*arguments: Any) -> list[str]:
    return ["-m", "benchmarks.pipeline_loops", *map(str, arguments)]


def race(
    title: str,
    rivals: dict[str, list[str]],
    spec: dict[str, Any],
    args: argparse.Namespace,
    run: Callable[[list[str]], float],
    forms: tuple[str, ...] = FORMS,
) -> None:
    spec |= {"optimizer": {"type": "AdamW", "lr": 1e-3}}
    baseline, *others = rivals.items()
    entries = dict([baseline, (CONTROL, baseline[1]), *others])
    for form in forms:
        entries[f"specgen, {form}"] = rendered(args.scratch, spec | {"script": form})
    contestants = {name: partial(run, entry) for name, entry in entries.items()}
    print_table(title, "Seconds", in_rounds(contestants, args.rounds))


def compare_epochs(work: str, method: str, args: argparse.Namespace) -> None:
    if work == "bccd" and not args.bccd:
        print("\nBCCD's JPEGs were not run: give --bccd.")
        return
    epochs = args.epochs if work == "short" else -(-args.epochs // 5)
    data = {
        split: call("dataset", work=work, split=split) for split in ("train", "val")
    }
    spec = {"model": call("Timed", work=work), "epochs": epochs, "eval": "accuracy"}
    spec["data"] = data | {"batch_size": BATCH, "workers": 2}
    has_peers = (work, method) == ("short", "fork") and not args.no_peers
    names = ["tuned", *["lightning", "mmengine"] * has_peers]
    rivals = {name: rival(name, work, epochs, 2) for name in names}
    run = partial(report, START_METHOD=method, BCCD=os.path.abspath(args.bccd or ""))
    race(f"{epochs} epochs, {work}, {method}", rivals, spec, args, run)


def compare_streams(ranks: int, workers: int, args: argparse.Namespace) -> None:
    steps = 20 * args.epochs
    spec = {"model": call("Timed", work="stream"), "iters": steps}
    spec["checkpoint"] = f"{steps} iters"
    spec["data"] = {"train": call("WaitingStream"), "split": "dataset"}
    spec["data"] |= {"batch_size": BATCH, "workers": workers}
    rivals = {"DataLoader": rival("stream", "stream", steps, workers)}
    title = f"A stream on {ranks} x {workers} workers"
    race(title, rivals, spec, args, partial(report, ranks=ranks), ("full",))


def compare_tests(args: argparse.Namespace) -> None:
    weights = args.scratch / "weights.pth"
    torch.save(Timed("test").state_dict(), weights)
    for form in FORMS:
        contestants = {}
        for samples in (2_000, 20_000):
            spec = {"model": call("Timed", work="test"), "script": form}
            spec["data"] = {"test": call("Waiting", size=samples, wait=0)}
            spec["data"]["val_batch_size"] = 100
            script = rendered(args.scratch, spec | {"eval": "accuracy"})
            run = partial(report, [*script, "--test", str(weights)], 1)
            contestants[f"{samples:,} samples"] = run
        print_table(f"A test, {form}", "Peak MiB", in_rounds(contestants, 1))


def main() -> None:
    contests = {
        "short": partial(compare_epochs, "short", "fork"),
        "spawn": partial(compare_epochs, "short", "spawn"),
        "bccd": partial(compare_epochs, "bccd", "fork"),
        "stream": partial(compare_streams, 1, 4),
        "stream-ranks": partial(compare_streams, 2, 4),
        "test": compare_tests,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=contests, default=contests)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--epochs", type=int, default=30, help="sets all lengths")
    parser.add_argument("--bccd", default=os.getenv("BCCD"), help="its folder")
    parser.add_argument("--no-peers", action="store_true")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        args.scratch = Path(scratch)
        for name in args.only:
            contests[name](args)


if __name__ == "__main__":
    main()
