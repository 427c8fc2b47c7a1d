"""Holding imported schedules against the real runners."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
from import_support import TOYS

from runtime.core.progress import Progress
from specgen.checks.experiment import load_experiment
from specgen.importer.convert import convert
from specgen.plan import make_plan
from specgen.review.curves import link_schedule

ITERS_PER_EPOCH = 5
BASES = [0.02, 0.0003]


def imported_plan(schedule):
    optimizer = {"type": "SGD", "lr": BASES[0], "momentum": 0.9}
    if "runner" in schedule:
        rest = {"optimizer": optimizer, "data": {"train": {"a": 1}, "imgs_per_gpu": 1}}
    else:
        loader = {"dataset": {"a": 1}, "batch_size": 1}
        rest = {"optim_wrapper": {"optimizer": optimizer}, "train_dataloader": loader}
    config = {"model": {"type": "Net"}} | rest | schedule
    imported = convert(config, "config.py", Path("exp.yaml"), TOYS)
    assert not imported.todos
    experiment = load_experiment("exp.yaml", lambda *_: imported.text)
    return make_plan(experiment)


def scheduled(plan, kind, bases):
    """The value at each iteration, from the lines that the script would hold."""
    schedule = getattr(plan.optimizers[0], kind)
    if not schedule:
        return bases
    function = link_schedule(plan, schedule)
    length = {
        "epochs": plan.has.spec["epochs"].value or 0,
        "iterations": plan.has.spec["iters"].value or 0,
    }
    progress = Progress(ITERS_PER_EPOCH, 1, **length)
    values = []
    while not progress.finished:
        values.append([function(base, progress) for base in bases])
        progress.advance()
    return values


def assert_real_rates(schedules, folder, python_path=(), scheduler_files=()):
    cases = [
        {"config": schedule, "bases": BASES, "iters_per_epoch": ITERS_PER_EPOCH}
        for schedule in schedules
    ]
    (folder / "cases.json").write_text(json.dumps(cases))
    script = Path(__file__).with_name("real_rates.py")
    done = subprocess.run(
        [sys.executable, script, "cases.json", "real.json", *scheduler_files],
        cwd=folder,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, python_path))},
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.returncode == 0, done.stderr
    results = json.loads((folder / "real.json").read_text())
    for schedule, real in zip(schedules, results, strict=True):
        plan = imported_plan(schedule)
        for kind, bases in (("lr", BASES), ("momentum", [0.9, 0.9])):
            ours = np.broadcast_to(scheduled(plan, kind, bases), np.shape(real[kind]))
            np.testing.assert_allclose(
                ours, real[kind], rtol=1e-9, atol=1e-16, err_msg=str(schedule)
            )
