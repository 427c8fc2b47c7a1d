"""Real signals, to scripts and to torchrun, with loader workers running."""

import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from lab import PATIENCE, VAL, Result, assert_same_run, call, environment, wait_until

SIGNALS = [signal.SIGTERM, signal.SIGINT, signal.SIGUSR1]
SPEC = {
    "data__workers": 1,
    "data__val": VAL,
    "eval": "accuracy",
    "log": "2 iters",
    "epochs": 3,
    "model__noisy": True,
}


def processes_in(folder):
    """The processes that were launched in `folder`, as Linux lists them."""
    found = []
    for link in Path("/proc").glob("[0-9]*/cwd"):
        with suppress(OSError):
            found += [link.parent.name] * (link.readlink() == folder)
    return found


@pytest.mark.mostly_slow
@pytest.mark.parametrize(
    ("number", "moment"),
    [
        pytest.param(number, moment, marks=[] if i == k else pytest.mark.slow)
        for i, number in enumerate(SIGNALS)
        for k, moment in enumerate(["step 4", "evaluate 1", "build 1"])
    ],
)
def test_all_ranks_save_together_and_leave_nothing_behind(lab, number, moment):
    script = lab.script(**SPEC)
    job = script.start(ranks=2, env={"TRIP": f"{moment} pause"})
    wait_until((lab.folder / "tripped").exists)
    job.signal(number, ranks=[0] if moment == "build 1" else None)
    lab.write("go", "")
    stopped = job.wait()
    assert (stopped.codes, stopped.status) == ([0, 0], "stopped"), stopped.output
    assert (
        stopped.checkpoint()["meta"]["iter"]
        in {"step 4": (4, 5), "evaluate 1": (3,), "build 1": (1,)}[moment]
    )
    assert stopped.checkpoint()["run"]["evaluation_owed"] == (moment == "evaluate 1")
    assert processes_in(lab.folder) == []
    assert_same_run(script.run(ranks=2, work="unbroken"), script.run(ranks=2))


def test_a_val_phase_that_is_cut_short_leaves_no_trace_in_a_hook(lab):
    script = lab.script(
        data__val=VAL,
        workflow=[["train", 1], ["val", 1]],
        hooks=[call("toys.hooks.Drifting")],
    )
    assert script.run(env={"TRIP": "evaluate 2 SIGTERM"}).records("val") == []
    assert_same_run(script.run(work="unbroken"), script.run())


@pytest.mark.slow
@pytest.mark.parametrize("number", SIGNALS)
def test_a_signal_to_torchrun(lab, number):
    script = lab.script(**SPEC | {"epochs": 100_000})
    # torchrun does not pass SIGUSR1 on, but dies of it. Its ranks notice that.
    launcher, output = script.start_torchrun()
    wait_until((lab.folder / "work/epoch_2.pth").exists)
    launcher.send_signal(number)
    launcher.wait(PATIENCE)
    wait_until(lambda: not processes_in(lab.folder))
    stopped = Result([], output.read_text(), lab.folder / "work")
    assert stopped.status == "stopped", stopped.output
    assert (
        f"stopped at iteration {stopped.checkpoint()['meta']['iter']}."
        in stopped.output
    )


@pytest.mark.slow
def test_torchrun_restarts_after_a_killed_rank(lab):
    script = lab.script(**SPEC)
    env = {"TRIP": "step 5 SIGKILL 1", "TRIP_ONCE": 1}
    restarted = script.torchrun(env=env, launcher=["--max-restarts=1"])
    assert "Resumed from" in restarted.output and restarted.status == "finished"
    assert_same_run(script.run(ranks=2, work="unbroken"), restarted)


def test_a_closed_pipe_does_not_cost_the_run(lab):
    """Ctrl-C on `python train.py | tee` ends tee first."""
    argv = [sys.executable, *lab.script().argv([], "work")]
    process = subprocess.Popen(
        argv, stdout=subprocess.PIPE, env=environment(), cwd=lab.folder
    )
    process.stdout.close()
    process.wait(PATIENCE)
    assert Result([], "", lab.folder / "work").status == "finished"
