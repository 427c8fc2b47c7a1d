"""`specgen results` on many runs, against a Python that only reads their scores.

python -m benchmarks.results
"""

import argparse
import json
import random
import sys
import tempfile
from functools import partial
from pathlib import Path

from benchmarks.rendering import TOOLS, seconds
from benchmarks.tables import CONTROL, in_rounds, print_table

SEEDS = 5
EPOCHS = 20
LINES_PER_EPOCH = 10
BARE = """
import json, pathlib, sys
[json.loads(p.read_text()) for p in pathlib.Path(sys.argv[1]).glob("*/metrics.json")]
"""


def write_run(folder: Path, lr: float, seed: int) -> None:
    folder.mkdir(parents=True)
    flags = {"lr": lr, "seed": seed, "work_dir": str(folder)}
    start = {"command": ["generated/exp/train.py"], "flags": flags, "script": "0"}
    log = []
    for epoch in range(1, EPOCHS + 1):
        (folder / f"epoch_{epoch}.pth").touch()
        place = {"epoch": epoch, "iter": 1, "step": epoch, "lr": lr}
        losses = {name: random.random() for name in ("loss", "time", "data_time")}
        scores = {"top1": random.random(), "loss": random.random()}
        log += [{"mode": "train"} | place | losses] * LINES_PER_EPOCH
        log += [{"mode": "val"} | place | scores]
    files = {"runs.jsonl": [start], "train.log.json": log, "metrics.json": [scores]}
    for name, records in (files | {"status.json": [{"state": "finished"}]}).items():
        (folder / name).write_text("".join(f"{json.dumps(r)}\n" for r in records))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=1000)
    parser.add_argument("--rounds", type=int, default=9)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        runs = Path(scratch, "runs")
        for number in range(args.runs):
            write_run(runs / str(number), (1 + number // SEEDS) / 1000, number % SEEDS)
        bare = [sys.executable, "-c", BARE, str(runs)]
        last = [str(TOOLS / "specgen"), "results", str(runs)]
        commands = {"Reading each metrics.json": bare, CONTROL: bare}
        commands["specgen results"] = last
        commands["specgen results --evaluation best"] = [*last, "--evaluation=best"]
        timers = {k: partial(seconds, v, Path(scratch)) for k, v in commands.items()}
        in_rounds(timers, 1)  # fills the caches
        print_table(f"{args.runs:,} runs", "Seconds", in_rounds(timers, args.rounds))


if __name__ == "__main__":
    main()
