"""Specs with sweeps, and work folders as runs leave them."""

import json
import shlex
from pathlib import Path

from lab import BASE, VAL, call, changed

SWEPT = changed(
    BASE,
    {
        "dist": "none",
        "vars": {"lr": 0.1, "width": 8},
        "model": call("toys.models.Net", width="${width}", noisy=True),
        "optimizer__lr": "${lr}",
        "data__val": VAL,
        "eval": "loss",
    },
)


def lines_of(file):
    return [shlex.split(line) for line in Path(file).read_text("utf-8").splitlines()]


def json_lines(records):
    return "".join(json.dumps(record) + "\n" for record in records)


def make_run(path, scores, state="finished", starts=({},), **flags):
    """`scores` has each evaluation, and `starts` what is special about each start."""
    path = Path(path)
    path.mkdir(parents=True)
    scores = scores if isinstance(scores, list) else [scores]
    usual = {"command": ["generated/exp/train.py"], "script": "00000001"}
    usual |= {"flags": {"seed": 0, "work_dir": str(path)} | flags, "world_size": 1}
    usual |= {"commit": "a", "dirty": False, "iteration": 0, "finished": False}
    log = [
        {"mode": "val", "epoch": n, "iter": 5, "step": 5 * n, "lr": 0.1} | each
        for n, each in enumerate(scores, 1)
    ]
    (path / "runs.jsonl").write_text(json_lines(usual | start for start in starts))
    (path / "train.log.json").write_text(json_lines(log))
    (path / "metrics.json").write_text(json.dumps(scores[-1]))
    (path / "status.json").write_text(json.dumps({"state": state}))
