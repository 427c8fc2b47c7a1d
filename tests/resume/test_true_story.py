"""A work folder says what happened in it."""

import shutil

import pytest

from lab import call

pytestmark = pytest.mark.both_forms
STOP = {"TRIP": "step 3 SIGTERM"}


def test_other_flags_are_named_and_a_finished_run_refuses_them(lab):
    hooks = [call("toys.awkward.Setting", value="${strength}")]
    script = lab.script(vars={"strength": 1}, hooks=hooks)
    script.run(env=STOP)
    assert "--strength was 1 for" in script.run("--strength", 2).output
    assert "WARNING" not in script.run("--strength", 2).output
    for flags in ([], ["--strength", 2, "--load-from", "work/epoch_1.pth"]):
        refused = script.fail(*flags)
        assert (
            "That run has finished" in refused.output and refused.status == "finished"
        )


def test_a_fresh_start_keeps_the_logs_that_were_there(lab):
    script = lab.script()
    folder = script.run().folder
    before = (folder / "train.log.json").read_text()
    for path in folder.glob("*.pth"):
        path.unlink()
    assert len(script.run("--seed", 1).records()) == 2
    assert [p.read_text() for p in folder.glob("replaced_*/train.log.json")] == [before]


def test_a_start_is_known_by_its_content(lab):
    script = lab.script(epochs=3)
    source = script.run(work="source").folder
    shutil.copy(source / "epoch_1.pth", lab.folder / "start.pth")
    script.run("--resume-from", "start.pth", env=STOP)
    shutil.copy(source / "epoch_2.pth", lab.folder / "start.pth")
    if lab.is_lean:
        assert "is in the way" in script.fail("--resume-from", "start.pth").output
    else:
        assert (
            "start.pth at iteration 12"
            in script.run("--resume-from", "start.pth").output
        )


@pytest.mark.full_only
def test_latest_opens_after_going_back(lab):
    script = lab.script(epochs=3)
    script.run()
    killed = script.fail(
        "--resume-from", "work/epoch_1.pth", env={"TRIP": "step 1 SIGKILL"}
    )
    assert killed.checkpoint()["meta"]["epoch"] == 1
