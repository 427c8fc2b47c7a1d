"""`checkpoint.async`: training goes on during a write, and nothing else changes."""

import errno
import os
import signal

import pytest
import torch

from lab import BASE, VAL, assert_same, assert_same_run, call, changed, wait_until
from toys.faults import read_trace

NET = call("toys.models.Net", noisy=True)
SPEC = changed(
    BASE,
    {
        "model": call("toys.disks.watched", model=NET),
        "data__train": call("toys.data.Points", size=24),
        "checkpoint": {"every": "1 epoch", "async": True},
        "log": "1 iters",
    },
)
slow = pytest.mark.slow
MODES = pytest.mark.parametrize("mode", ["ddp", pytest.param("fsdp", marks=slow)])


@pytest.mark.slow
@MODES
def test_training_goes_on_while_the_disk_stalls(lab, mode):
    # Each epoch forks new loader workers, here in the middle of the write.
    changes = {"dist": mode, "data__workers": 1, "data__persistent_workers": False}
    script = lab.script(SPEC, **changes)
    trace = lab.new_file("trace")
    job = script.start(ranks=2, env={"TRIP": "serialize 1 pause", "TRACE": trace})
    wait_until(lambda: trace.read_text().count('"step"') == 12)
    assert len(read_trace(trace, "step")) == 12
    assert not list(job.folder.glob("epoch_*"))
    (lab.folder / "go").touch()
    result = job.wait()
    assert result.codes == [0, 0], result.output
    usual = lab.script(SPEC, dist=mode, checkpoint=None)
    assert_same_run(result, usual.run(ranks=2, work="usual"))
    # The stalled save holds the state of its own time, and not of the write's.
    (first,) = result.folder.glob("epoch_1.*")
    again = usual.run("--resume-from", first, ranks=2, work="again")
    assert_same(again.weights, result.weights)


@slow
@pytest.mark.parametrize("mode", ["none", "ddp"])
def test_a_kill_at_each_step_of_a_write_loses_nothing(lab, mode):
    ranks = 1 if mode == "none" else 2
    script = lab.script(SPEC, dist=mode, checkpoint__keep=1)
    unbroken = script.run(ranks=ranks, work="unbroken")
    for step in range(1, 100, 1 if mode == "none" else 4):
        options = {"ranks": ranks, "work": f"work{step}"}
        killed = script.start(**options, env={"TRIP": f"disk {step} SIGKILL"}).wait()
        if killed.codes[0] != -signal.SIGKILL:
            break
        assert_same_run(script.run(**options), unbroken)
    assert step > 8
    assert killed.status == "finished"


@MODES
def test_a_stop_waits_for_its_save(lab, mode):
    changes = {"data__val": VAL, "eval": {"type": "loss", "save_best": "loss"}}
    script = lab.script(SPEC, dist=mode, **changes)
    assert script.run(ranks=2, env={"TRIP": "step 4 SIGTERM"}).status == "stopped"
    resumed = script.run(ranks=2)
    assert "at iteration 4." in resumed.output
    assert_same_run(resumed, script.run(ranks=2, work="unbroken"))


@pytest.mark.parametrize(
    ("mode", "full", "background"),
    [("ddp", 0, True), ("fsdp", 1, True), pytest.param("fsdp", 1, False, marks=slow)],
)
def test_a_failed_write_ends_the_run_before_the_next_save(lab, mode, full, background):
    changes = {"model": call("toys.disks.filling", model=NET), "dist": mode}
    changes |= {"checkpoint": {"every": "400 iters", "async": background}}
    script = lab.script(SPEC, **changes, epochs=None, iters=800)
    # Start just short of the first save, from a checkpoint that must survive.
    short = lab.script(SPEC, **changes, epochs=None, iters=1).run(work="short")
    state = short.checkpoint()
    state["progress"]["iteration"] = state["meta"]["iter"] = 398
    torch.save(state, lab.folder / "start.pth")
    start = ["--resume-from", "start.pth"]
    script.run(*start, ranks=2, env={"TRIP": "step 1 SIGTERM"})
    failed = script.fail(*start, ranks=2, env={"FULL": full})
    assert "Cannot write" in failed.output
    assert os.strerror(errno.ENOSPC) in failed.output
    assert "Traceback" not in failed.output
    assert failed.status == "failed"
    assert 400 <= failed.column("step")[-1] < 800
    assert not list(failed.folder.glob(".unfinished*"))
    again = script.run(*start, ranks=2, env={"TRIP": "step 1 SIGTERM"})
    assert "at iteration 399." in again.output
