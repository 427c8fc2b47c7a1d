"""No failure costs a checkpoint, and no wrong run reaches one."""

import os
import shutil
import subprocess

import pytest

from lab import VAL, assert_same_result, assert_same_run, call, ref, wait_until

BEST = {"data__val": VAL, "eval": {"type": "accuracy", "save_best": "top1"}}


def test_checkpoints_have_mmcvs_layout(lab):
    result = lab.script(
        checkpoint={"every": "2 epochs", "meta": {"CLASSES": ["a", "b"]}}, epochs=3
    ).run(ranks=2)
    assert result.checkpoints == ["epoch_2.pth", "epoch_3.pth", "latest.pth"]
    saved = result.checkpoint()
    assert saved["meta"] == {"CLASSES": ["a", "b"], "epoch": 3, "iter": 9}
    assert (
        "head.weight" in saved["state_dict"]
        and {"state", "param_groups"} <= saved["optimizer"].keys()
    )


@pytest.mark.parametrize("ranks", [1, 2])
def test_saving_by_the_clock(lab, ranks):
    often = lab.script(checkpoint="0.00001 minutes", log="2 iters").run(ranks=ranks)
    seldom = lab.script(checkpoint="60 minutes").run(ranks=ranks, work="seldom")
    assert len(often.checkpoints) > 4 and seldom.checkpoints == [
        "epoch_2.pth",
        "latest.pth",
    ]


def test_a_kill_in_the_middle_of_a_write(lab):
    script = lab.script(
        model=call("toys.faults.with_faulty_saves", model=call("toys.models.Net")),
        checkpoint__keep=1,
        epochs=3,
    )
    killed = script.fail(env={"TRIP": "write 2 SIGKILL"})
    assert killed.checkpoints == ["epoch_1.pth", "latest.pth"] and list(
        killed.folder.glob(".unfinished*")
    )
    assert_same_run(script.run(work="unbroken"), script.run())
    assert killed.checkpoints == ["epoch_3.pth", "latest.pth"] and not list(
        killed.folder.glob(".unfinished*")
    )


def test_a_failed_write_ends_all_ranks_and_names_its_cause(lab):
    script = lab.script(checkpoint__keep=1, model__width=2000)
    script.run(ranks=2, env={"TRIP": "step 3 SIGTERM"})
    os.symlink("/dev/full", lab.folder / "work/.unfinished0.pth.tmp")
    failed = script.fail(ranks=2)
    assert "work/epoch_2.pth: [Errno 28] No space left on device" in failed.output
    assert (failed.status, failed.checkpoints) == (
        "failed",
        ["epoch_1.pth", "latest.pth"],
    )
    assert_same_run(script.run(ranks=2, work="unbroken"), script.run(ranks=2))


@pytest.mark.slow
def test_a_disk_that_really_fills_up(lab):
    disk = lab.write("disk/.keep", "").parent
    if subprocess.run(
        ["mount", "-t", "tmpfs", "-o", "size=700k", "none", disk], check=False
    ).returncode:
        pytest.skip("mounting needs root")
    try:
        script = lab.script(model__width=4000, epochs=5, optimizer__lr=0.001)
        failed = script.fail(ranks=2, work="disk/work")
        assert (
            "epoch_3.pth: [Errno 28] No space left on device" in failed.output
            and failed.status == "failed"
        )
        shutil.copytree(failed.folder, lab.folder / "work", symlinks=True)
    finally:
        subprocess.run(["umount", disk], check=True)
    assert_same_run(script.run(ranks=2, work="unbroken"), script.run(ranks=2))


def test_a_truncated_checkpoint_gives_way_to_the_one_before(lab):
    script = lab.script(epochs=3)
    unbroken = script.run(work="unbroken")
    script.fail(env={"TRIP": "step 14 SIGKILL"})
    os.truncate(lab.folder / "work/epoch_2.pth", 900)
    resumed = script.run()
    assert (
        "Cannot read" in resumed.output
        and "epoch_2.pth" in resumed.output
        and "epoch_1.pth at iteration 6" in resumed.output
    )
    assert_same_run(unbroken, resumed)
    for path in resumed.folder.glob("epoch_*.pth"):
        os.truncate(path, 0)
    assert "No checkpoint in" in script.fail().output


def test_keep_deletes_only_this_runs_files(lab):
    lab.write("work/epoch_1_mine.pth", "mine")
    lab.script().run(work="source")
    script = lab.script(
        **BEST,
        checkpoint={"every": "5 iters", "keep": 2},
        epochs=4,
        resume="source/epoch_1.pth",
    )
    script.run(env={"TRIP": "step 7 SIGTERM"})
    assert script.run().checkpoints == [
        "best.pth",
        "epoch_1_mine.pth",
        "iter_20.pth",
        "iter_24.pth",
        "latest.pth",
    ]
    assert (lab.folder / "source/epoch_1.pth").exists()


def test_two_live_jobs_cannot_share_a_folder_and_a_dead_one_blocks_none(lab):
    script = lab.script(data__workers=1)
    job = script.start(env={"TRIP": "step 8 pause"})
    wait_until((lab.folder / "tripped").exists)
    refused = script.fail(ranks=2)
    assert "A running job is using" in refused.output and refused.status == "running"
    job.processes[0].kill()  # Its worker outlives it for a while.
    job.wait()
    assert script.run().status == "finished"


@pytest.mark.parametrize("changes", [{}, {"fp16": True}, {"checkpoint": "1 iter"}])
def test_a_non_finite_loss_stops_all_ranks_and_is_never_saved(lab, changes):
    script = lab.script(
        model=call("toys.models.LossNet"),
        forward="loss_dict",
        log="2 iters",
        epochs=9,
        **changes,
    )
    result = script.fail(ranks=2, env={"TRIP": "step 4 nan 1", "TRACE": "trace"})
    assert "iteration 4 on rank 1: loss_class is nan" in result.output
    assert (result.status, result.checkpoint()["meta"]["iter"]) == ("failed", 3)
    assert (lab.folder / "trace").read_text().count('"step", 0') <= 5


def test_non_finite_gradients_are_never_saved(lab):
    result = lab.script(
        forward=ref("toys.models.finite_loss_of_nan_gradient"), checkpoint="1 iter"
    ).fail()
    assert "made head.bias non-finite" in result.output and not result.checkpoints


@pytest.mark.parametrize("workers", [0, 2])
def test_an_error_in_the_dataset_names_the_sample(lab, workers):
    result = lab.script(
        data__train=call("toys.data.Points", broken=17), data__workers=workers
    ).fail(ranks=2)
    assert (
        "Cannot load sample 17 of Points: OSError('planted fault')"
        in (result.folder / "train.log").read_text()
    )
    assert result.status == "failed"


def test_an_error_in_an_evaluation_does_not_cost_the_epoch(lab):
    script = lab.script(**BEST)
    assert script.fail(env={"TRIP": "evaluate 2 raise"}).checkpoints == [
        "epoch_1.pth",
        "latest.pth",
    ]
    assert_same_run(script.run(work="unbroken"), script.run())


@pytest.mark.slow
@pytest.mark.both_forms
def test_a_start_in_a_new_folder_keeps_its_best_through_a_kill_at_any_write(lab):
    scored = {"type": "loss", "save_best": "loss", "rule": "greater"}
    spec = {"data__val": VAL, "eval": scored, "epochs": 3}
    script = lab.script(
        **spec, model=call("toys.disks.watched", model=call("toys.models.Net"))
    )
    script.fail(work="first", env={"TRIP": "step 8 SIGKILL"})
    start = ("--resume-from", "first/latest.pth")
    unbroken = script.run(*start, work="unbroken")
    for number in range(1, 9):
        work = f"killed_{number}"
        script.fail(*start, work=work, env={"TRIP": f"disk {number} SIGKILL"})
        assert_same_result(script.run(*start, work=work), unbroken)
