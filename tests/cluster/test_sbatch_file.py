"""The text of `train.sbatch`, and the specs that cannot have one."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from lab import BASE, ROOT, VAL, changed
from specgen.features.slurm import seconds_in

TEST_ONLY = changed(
    BASE, {"epochs": None, "optimizer": None, "data": {"test": VAL}, "eval": "accuracy"}
)


def sbatch_of(script):
    return script.path.with_name("train.sbatch")


def options_of(script):
    lines = sbatch_of(script).read_text().splitlines()
    return [line[8:] for line in lines if line.startswith("#SBATCH ")]


def test_every_shape_passes_shellcheck(lab):
    shellcheck = shutil.which("shellcheck", path=Path(sys.executable).parent)
    scripts = [
        lab.render(ROOT / "spec/examples/cluster.yaml"),
        lab.script(slurm={"options": {"comment": "$(a) `b` 'c \"d \\"}}),
        lab.script(slurm="gpu", resume="never"),
        lab.script(TEST_ONLY, slurm="gpu"),
        lab.script(slurm="gpu", sweep={"seed": [0, 1]}),
    ]
    command = [shellcheck, *map(sbatch_of, scripts)]
    checked = subprocess.run(command, capture_output=True, text=True, check=False)
    assert checked.returncode == 0, checked.stdout


@pytest.mark.parametrize(
    ("changes", "wanted"),
    [
        ({"gpus": 4}, ['--ntasks-per-node="4"', '--gpus-per-node="4"']),
        ({"gpus": [0, 1]}, ['--ntasks-per-node="2"', '--gpus-per-node="2"']),
        ({"gpus": 4, "dist": "dp"}, ['--ntasks-per-node="1"', '--gpus-per-node="4"']),
        ({"gpus": 4, "device": "cpu"}, ['--ntasks-per-node="4"']),
        ({"gpus": 4, "slurm__options": {"gres": "gpu:4"}}, ['--ntasks-per-node="4"']),
    ],
)
def test_tasks_and_gpus(lab, changes, wanted):
    options = options_of(lab.script(slurm__partition="gpu", **changes))
    assert [option for option in options if "-per-node" in option] == wanted


@pytest.mark.parametrize(
    "changes",
    [
        {"resume": "never"},
        {"slurm__options": {"requeue": False}},
        {"slurm__options": {"--no-requeue": True}},
    ],
)
def test_a_job_that_must_not_run_twice(lab, changes):
    script = lab.script(slurm__partition="gpu", **changes)
    assert [o for o in options_of(script) if "requeue" in o] == ["--no-requeue"]
    assert "scontrol requeue" not in sbatch_of(script).read_text()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"slurm__options": {"a\nrm b": 1}}, "not the long name"),
        ({"slurm__options": {"-p": "gpu"}}, "not the long name"),
        ({"slurm__options": {"comment": "a\nrm b"}}, "one line of text"),
        ({"slurm__options": {"comment": "a\n"}}, "one line of text"),
        ({"slurm__partition": "gpu\n"}, "one line of text"),
        ({"slurm__options": {"nodes": 2}}, "use `dist.nodes`"),
        ({"slurm__time": 3}, "a job of 180 seconds would be told to stop"),
        ({"slurm": "gpu", "gpus": [2, 3]}, "write `gpus: 2`"),
        ({"vars": {"p": "gpu"}, "slurm__partition": "${p}"}, "slurm"),
        ({"vars": {"p": "gpu"}, "slurm__options": {"qos": "${p}"}}, "slurm"),
    ],
)
def test_refusals(lab, changes, message):
    assert message in lab.error(**changes)


def test_a_sweep_is_a_job_array_that_may_be_throttled(lab):
    script = lab.script(slurm__options={"array": "%2"}, sweep={"seed": [4, 5, 6]})
    assert '--array="1-3%2"' in options_of(script)


def test_slurm_times():
    times = ["5", "5:06", "4:05:06", "1-4", "1-4:05", "1-4:05:06"]
    assert list(map(seconds_in, times)) == [300, 306, 14706, 100800, 101100, 101106]
