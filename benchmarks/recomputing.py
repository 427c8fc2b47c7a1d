"""The memory that `activation_checkpointing` saves, and the time that it costs.

python -m benchmarks.recomputing
"""

import argparse
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

import specgen
from benchmarks.players import ROOT
from benchmarks.tables import CONTROL, in_rounds, print_table

WIDTH = 256
BATCH = 8


def model(blocks: int) -> nn.Module:
    layer = nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, batch_first=True)
    return nn.TransformerEncoder(layer, blocks)


def samples(tokens: int) -> list[tuple[torch.Tensor, torch.Tensor]]:
    return [(torch.ones(tokens, WIDTH), torch.zeros(tokens, WIDTH))] * 3 * BATCH


def peak() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


class Meter:
    """Notes how far the steps raise the process's peak, and how long the last took."""

    def before_run(self, runner: Any) -> None:
        self.before = peak()

    def before_train_iter(self, runner: Any) -> None:
        self.started = time.perf_counter()

    def after_train_iter(self, runner: Any) -> None:
        seconds = time.perf_counter() - self.started
        Path("reading.json").write_text(json.dumps([peak() - self.before, seconds]))


def reading(blocks: int, tokens: int, recomputes: bool) -> list[float]:
    train_set = {"_target_": "benchmarks.recomputing.samples", "tokens": tokens}
    spec = {
        "model": {"_target_": "benchmarks.recomputing.model", "blocks": blocks},
        "loss": {"_target_": "torch.nn.MSELoss"},
        "data": {"train": train_set, "batch_size": BATCH},
        "epochs": 1,
        "optimizer": "SGD",
        "hooks": [{"_target_": "benchmarks.recomputing.Meter"}],
        "activation_checkpointing": "TransformerEncoderLayer" if recomputes else None,
    }
    with tempfile.TemporaryDirectory() as scratch:
        (path := Path(scratch, "exp.yaml")).write_text(json.dumps(spec))
        path.with_name("train.py").write_text(specgen.render(path)["train.py"])
        # With a fixed threshold, glibc gives each freed tensor back to the system.
        variables = {"PYTHONPATH": str(ROOT), "MALLOC_MMAP_THRESHOLD_": "65536"}
        subprocess.run(
            [sys.executable, "train.py", "--device=cpu"],
            cwd=scratch,
            env=os.environ | variables,
            check=True,
            capture_output=True,
        )
        return json.loads(Path(scratch, "reading.json").read_text())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--blocks", type=int, default=12)
    parser.add_argument("--tokens", type=int, default=256)
    parser.add_argument("--rounds", type=int, default=1)
    args = parser.parse_args()
    measure = partial(reading, args.blocks, args.tokens)
    contestants = {
        "specgen": partial(measure, False),
        CONTROL: partial(measure, False),
        "With activation_checkpointing": partial(measure, True),
    }
    readings = in_rounds(contestants, args.rounds)
    title = f"{args.blocks} transformer blocks, {BATCH} x {args.tokens} tokens"
    for place, unit in enumerate(("MiB that the steps add", "Seconds a step")):
        own = {k: [max(r[place], 1e-3) for r in v] for k, v in readings.items()}
        print_table(title, unit, own)


if __name__ == "__main__":
    main()
