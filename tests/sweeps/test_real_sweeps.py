"""Sweeps that train, under the real Python and the real torchrun."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from sweep_support import SWEPT, lines_of

import specgen
from lab import PATIENCE, ROOT, Result, assert_same_run, call, environment, wait_until
from projects import SPECGEN
from specgen.sweeps.processes import last_words

pytestmark = pytest.mark.slow


@pytest.fixture
def launch(lab):
    commands = []

    def start(*options, **env):
        path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
        output = lab.new_file("output")
        with output.open("w") as file:
            command = subprocess.Popen(
                [*SPECGEN, "sweep", "exp.yaml", *options],
                cwd=lab.folder,
                env=environment(PATH=path, CUDA_VISIBLE_DEVICES="", **env),
                stdout=file,
                stderr=file,
                start_new_session=True,
            )
        command.printed = output.read_text
        commands.append(command)
        return command

    yield start
    lab.write("go", "")
    for command in commands:
        command.terminate()
        command.wait(PATIENCE)


def reach(lab, command, name):
    wait_until(lambda: (lab.folder / name).exists() or command.poll() is not None)
    assert command.poll() is None, command.printed()
    (lab.folder / name).unlink()


def runs_of(lab, script):
    for *flags, folder in lines_of(script.path.with_name("sweep.txt")):
        yield flags, Result([], "", lab.folder / folder.removeprefix("--work-dir="))


def test_stopped_and_killed_a_sweep_ends_with_the_same_weights(lab, launch):
    hooks = [call("toys.sharded.AwaitingSignal")]
    script = lab.script(SWEPT, hooks=hooks, sweep={"lr": 0.05, "seed": [1, 2]})
    (_, first), (_, second) = runs = list(runs_of(lab, script))

    command = launch(AWAIT_SIGNAL=1)
    reach(lab, command, "waiting")
    os.killpg(command.pid, signal.SIGINT)  # as a terminal does
    assert command.wait(PATIENCE) == 130
    assert "2 runs: 1 stopped, 1 not started" in command.printed()
    assert (first.status, first.checkpoint()["meta"]["iter"]) == ("stopped", 3)

    command = launch(TRIP="step 4 pause")
    reach(lab, command, "tripped")
    children = Path(f"/proc/{command.pid}/task/{command.pid}/children").read_text()
    for pid in (command.pid, *map(int, children.split())):
        os.kill(pid, signal.SIGKILL)
    assert first.status == "running"

    command = launch("--jobs=2")
    assert command.wait(PATIENCE) == 0, command.printed()
    for number, (flags, result) in enumerate(runs):
        assert_same_run(result, script.run(*flags, work=f"unbroken_{number}"))

    table = specgen.results(lab.folder / "work_dirs")
    assert [row.seeds for row in table.rows] == [[1, 2]] and not table.warnings
    mean = (first.metrics["loss"] + second.metrics["loss"]) / 2
    assert table.rows[0].scores["loss"].mean == pytest.approx(mean)
    command = launch("--python=false")  # which would fail any run that it started
    assert command.wait(PATIENCE) == 0
    assert command.printed() == "2 runs: 2 finished (2 already had)\n"


def test_under_torchrun_one_run_saves_at_sigterm_and_one_fails(lab, launch):
    script = lab.script(
        SWEPT,
        script="full",
        dist="ddp",
        gpus=2,
        vars__n=8,  # torchrun has flags that start with `--n`
        data__train__size="${n}",
        model__classes="${n}",
        hooks=[call("toys.sharded.AwaitingSignal")],
        sweep=[{"n": 40}, {"width": -1}],
    )
    (flags, result), _ = runs_of(lab, script)
    command = launch("--jobs=2", AWAIT_SIGNAL=1)
    reach(lab, command, "waiting")
    wait_until(lambda: "] failed" in command.printed())
    command.terminate()
    assert command.wait(PATIENCE) == 143
    assert "2 runs: 1 failed, 1 stopped" in command.printed()
    assert "width=-1: RuntimeError: Trying to create tensor with" in command.printed()
    assert result.status == "stopped" and result.checkpoint()["meta"]["iter"] >= 3
    script.run(*flags, ranks=2, work=result.folder)
    assert_same_run(result, script.run(*flags, ranks=2, work="unbroken"))


def test_the_reason_leaves_out_what_a_script_logs_while_all_is_well(lab):
    output = lab.script(SWEPT).fail(env={"TRIP": "step 1 nan"}).output
    reason = last_words(output).removeprefix("Error: ")
    assert reason == "At iteration 1 on rank 0: loss is nan."


def test_optuna_drives_a_script(lab):
    script = lab.script(SWEPT, eval="accuracy")
    printed = subprocess.check_output(
        [sys.executable, ROOT / "examples/search.py", script.path, "--trials=2"],
        cwd=lab.folder,
        env=environment(),
        text=True,
    )
    best = json.loads(printed.splitlines()[-1])
    table = specgen.results(lab.folder / "work_dirs/search", sort="top1")
    assert len({row.values["lr"] for row in table.rows}) == 2
    winners = [row for row in table.rows if row.is_best]
    assert best["lr"] in [row.values["lr"] for row in winners]
    assert best["top1"] == winners[0].scores["top1"].mean
