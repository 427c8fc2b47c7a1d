"""A work folder says what happened in it."""

import os
import shutil

import pytest
import torch

from lab import VAL, call

STOP = {"TRIP": "step 3 SIGTERM"}


def test_other_flags_are_named_and_refused(lab):
    hooks = [call("toys.awkward.Setting", value="${strength}")]
    script = lab.script(vars={"strength": 1}, hooks=hooks)
    script.run(env=STOP)
    assert "vars.strength: 1 -> 2" in script.fail("--strength", 2).output
    script.run("--strength", 2, "--resume-from", "work/latest.pth")
    assert "WARNING" not in script.run("--strength", 2).output
    for flags in ([], ["--strength", 2, "--load-from", "work/epoch_1.pth"]):
        refused = script.fail(*flags)
        assert "The experiment has changed" in refused.output
        assert refused.status == "finished"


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
    assert (
        "start.pth at iteration 12" in script.run("--resume-from", "start.pth").output
    )


def test_latest_opens_after_going_back(lab):
    script = lab.script(epochs=3)
    script.run()
    killed = script.fail(
        "--resume-from", "work/epoch_1.pth", env={"TRIP": "step 1 SIGKILL"}
    )
    assert killed.checkpoint()["meta"]["epoch"] == 1


def test_a_copy_without_the_link_goes_on_from_its_last_iteration(lab):
    script = lab.script(epochs=3)
    folder = script.run().folder
    (folder / "latest.pth").unlink()
    (folder / "iter_plot.png").touch()
    os.utime(folder / "epoch_3.pth", (0, 0))
    assert "epoch_3.pth at iteration 18" in script.run().output


BEST = {"data__val": VAL, "eval": {"type": "loss", "save_best": "loss"}, "epochs": 3}


@pytest.mark.parametrize("start", [None, "work/epoch_1.pth", "other/epoch_1.pth"])
def test_no_start_loses_a_best_checkpoint_from_later_on(lab, start):
    folder = lab.script(**BEST).run().folder
    best = (folder / "best.pth").read_bytes()
    shutil.copytree(folder, lab.folder / "other")
    (folder / "status.json").write_text('{"state": "running"}')  # as after a kill
    for path in folder.glob("*.pth"):
        if path.name != "best.pth" and f"work/{path.name}" != start:
            path.unlink()
    script = lab.script(**BEST, optimizer__lr=1e-5)
    flags = ["--resume-from", start] if start else []
    script.run(*flags)
    assert best in [path.read_bytes() for path in folder.rglob("best.pth")]


@pytest.mark.parametrize("flags", [[], ["--resume-from", "other/epoch_1.pth"]])
def test_a_kill_right_after_a_best_checkpoint_does_not_bar_the_same_command(lab, flags):
    lab.script(**BEST).run(work="other")
    script = lab.script(**BEST, optimizer__lr=0.05, checkpoint="3 epochs")
    killed = script.fail(*flags, env={"TRIP": "step 8 SIGKILL"})
    assert killed.checkpoints == ["best.pth"]
    assert script.run(*flags).status == "finished"


def test_new_settings_are_logged_when_they_are_accepted(lab):
    lab.script().run(env=STOP)
    result = lab.script(optimizer__lr=0.2).run("--resume-from", "work/latest.pth")
    assert "optimizer.lr: 0.1 -> 0.2" in (result.folder / "train.log").read_text()


def test_every_line_of_an_edited_builder_is_guarded(lab):
    script = lab.script()
    text = script.text.replace("return Points()", "a = 1\n    return Points(seed=0)")
    script.path.write_text(text)
    script.run(env=STOP)
    script.path.write_text(text.replace("Points(seed=0)", "Points(seed=1)"))
    assert "+    return Points(seed=1)" in script.fail().output


def test_a_file_without_weights_is_no_start(lab):
    torch.save({"state_dict": {}}, lab.folder / "empty.pth")
    assert (
        "No weight in empty.pth fits"
        in lab.script().fail("--load-from", "empty.pth").output
    )
