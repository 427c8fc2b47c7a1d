"""Holding imported schedules against the real runners."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
from import_support import TOYS, scheduled

from specgen.experiment import load_experiment
from specgen.importer.convert import convert
from specgen.rendering import render_files

ITERS_PER_EPOCH = 5
BASES = [0.02, 0.0003]


def imported_text(schedule):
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
    return render_files(experiment)["train.py"]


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
        loop, text = schedule.get("runner") or schedule["train_cfg"], imported_text(
            schedule
        )
        length = {unit: loop.get(f"max_{unit}", 0) for unit in ("epochs", "iters")}
        for kind, bases in (("lr", BASES), ("momentum", [0.9, 0.9])):
            ours = scheduled(text, f"{kind}_at", bases, ITERS_PER_EPOCH, **length)
            np.testing.assert_allclose(
                ours, real[kind], rtol=1e-9, atol=1e-16, err_msg=str(schedule)
            )
