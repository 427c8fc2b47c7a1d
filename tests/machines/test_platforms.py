"""File systems without links or locks, Windows' missing names, and Macs."""

import pytest

from lab import VAL, assert_same, assert_same_run

SAVING = {"data__val": VAL, "eval": {"type": "accuracy", "save_best": "top1"}}
SAVING |= {"checkpoint": {"every": "2 iters", "keep": 2}, "data__workers": 1}


@pytest.mark.parametrize("name", ["bucket", "windows"])
def test_a_run_trains_and_resumes_without_links_or_locks(lab, name):
    script, machine = lab.script(**SAVING), {"MACHINE": f"toys.machines:{name}"}
    stopped = script.run(env=machine | {"TRIP": "step 3 SIGTERM"})
    assert "has no locks" in stopped.output
    script.start(env=machine | {"TRIP": "step 4 SIGKILL"}).wait()
    result = script.run(env=machine)
    assert not (result.folder / "latest.pth").is_symlink()
    assert_same(result.weights, result.checkpoint("iter_12.pth")["state_dict"])
    unbroken = script.run(work="unbroken")
    assert_same_run(unbroken, result)
    assert result.checkpoints == unbroken.checkpoints
    longer = lab.script(**SAVING, epochs=3)
    result = longer.run("--resume-from", "work/iter_12.pth", env=machine)
    assert result.checkpoint()["meta"]["iter"] == 18


def test_a_mac_under_torchrun_is_told_of_the_cpu(lab):
    script, mac = lab.script(), {"MACHINE": "toys.machines:mac"}
    assert "--device cpu" in script.fail(ranks=2, env=mac).output
    script.run("--device", "cpu", ranks=2, env=mac)
