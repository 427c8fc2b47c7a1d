"""The memory of a sharded run's start, with and without `dist.meta_init`.

python -m benchmarks.sharding
"""

import argparse
import json
import os
import resource
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

import specgen
from benchmarks.players import ROOT
from benchmarks.tables import CONTROL, in_rounds, print_table

WIDTH = 2048


def model(layers: int) -> nn.Module:
    return nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(layers)))


def samples() -> list[tuple[torch.Tensor, int]]:
    return [(torch.ones(WIDTH), 0)] * 64


class Peak:
    """Ends the process before its first step, and leaves its peak so far in a file."""

    def before_train_iter(self, runner: Any) -> None:
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
        Path(f"peak{runner.rank}").write_text(str(peak))
        torch.distributed.barrier()
        os._exit(0)


def peak_of_a_rank(layers: int, ranks: int, meta_init: bool) -> float:
    spec = {
        "model": {"_target_": "benchmarks.sharding.model", "layers": layers},
        "data": {"train": {"_target_": "benchmarks.sharding.samples"}, "batch_size": 1},
        "epochs": 1,
        "optimizer": {"type": "SGD", "lr": 0.1},
        "dist": {"mode": "fsdp", "shard": ["Linear"], "meta_init": meta_init},
        "hooks": [{"_target_": "benchmarks.sharding.Peak"}],
    }
    with tempfile.TemporaryDirectory() as scratch:
        (path := Path(scratch, "exp.yaml")).write_text(json.dumps(spec))
        path.with_name("train.py").write_text(specgen.render(path)["train.py"])
        launch = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
        launch += ["--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"]
        subprocess.run(
            [*launch, "train.py", "--device=cpu"],
            cwd=scratch,
            env=os.environ | {"PYTHONPATH": str(ROOT)},
            check=True,
            capture_output=True,
        )
        return max(float(file.read_text()) for file in Path(scratch).glob("peak*"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=128, help="16 MiB each")
    parser.add_argument("--ranks", type=int, default=4)
    parser.add_argument("--rounds", type=int, default=1)
    args = parser.parse_args()
    usual = partial(peak_of_a_rank, args.layers, args.ranks, False)
    contestants = {
        "specgen": usual,
        CONTROL: usual,
        "With meta_init": partial(peak_of_a_rank, args.layers, args.ranks, True),
        "A model of one layer": partial(peak_of_a_rank, 1, args.ranks, False),
    }
    title = f"{16 * args.layers:,} MiB on {args.ranks} ranks"
    print_table(title, "Peak MiB of a rank", in_rounds(contestants, args.rounds))


if __name__ == "__main__":
    main()
