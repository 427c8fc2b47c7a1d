"""A sharded run can be stopped anywhere, and taken up on any number of ranks."""

import shutil
import signal

import pytest

from lab import BASE, VAL, assert_same, assert_same_run, call, changed

SPEC = changed(
    BASE,
    {
        "model": call("toys.disks.watched", model=call("toys.models.Net", noisy=True)),
        "data__train": call("toys.data.Points", size=36, noisy=True),
        "data__val": VAL,
        "optimizer": {"type": "AdamW", "lr": 0.01},
        "dist": {"mode": "fsdp", "shard": ["Linear"]},
        "eval": {"type": "loss", "save_best": "loss"},
        "log": "2 iters",
    },
)
# Without noise, the same global batch gives the same update on any number of ranks.
QUIET = changed(
    SPEC,
    {
        "vars": {"batch": 6},
        "model": call("toys.models.Net", double=True),
        "data__train": call("toys.data.Points", size=36, double=True),
        "data__val__double": True,
        "data__batch_size": "${batch}",
        "accumulate": 4,
        "hooks": [{"type": "ema", "momentum": 0.3}],
    },
)
slow = pytest.mark.slow


def saved(result):
    return sorted(p.name for p in result.folder.iterdir() if p.suffix == ".dcp")


@pytest.mark.mostly_slow
@pytest.mark.parametrize("ranks", [1, 2, pytest.param(3, marks=slow)])
def test_a_stop_inside_a_window_resumes_exactly(lab, ranks):
    script = lab.script(
        SPEC,
        accumulate=4,
        grad_clip=0.5,
        fp16={"loss_scale": {"init_scale": 64, "growth_interval": 1}},
        hooks=[{"type": "ema", "momentum": 0.3}],
        log="1 iters",
    )
    stopped = script.run(ranks=ranks, env={"TRIP": "step 5 SIGTERM"})
    assert stopped.status == "stopped"
    assert stopped.checkpoint(f"{saved(stopped)[-1]}/rest.pth")["gradients"][0]
    assert_same_run(script.run(ranks=ranks), script.run(ranks=ranks, work="unbroken"))


def test_an_interrupted_evaluation_is_made_up(lab):
    # The hook changes weights in the `val` phase, so the second save differs.
    changes = {"workflow": [["train", 1], ["val", 1]]}
    script = lab.script(SPEC, **changes, hooks=[call("toys.hooks.Drifting")])
    stopped = script.run(env={"TRIP": "evaluate 1 SIGTERM"})
    assert stopped.checkpoint("epoch_1.dcp/rest.pth")["run"]["evaluation_owed"]
    script.fail(env={"TRIP": "step 2 SIGKILL"})
    resumed = script.run()
    assert_same_run(resumed, script.run(work="unbroken"))
    assert saved(resumed) == ["epoch_1.dcp", "epoch_2.dcp"]


@pytest.mark.parametrize(("before", "after"), [pytest.param(2, 3, marks=slow), (2, 1)])
def test_another_rank_count(lab, before, after):
    script = lab.script(QUIET, log="1 iters")
    stop = {"TRIP": "step 5 SIGTERM"}
    assert (
        script.run("--batch", 6 // before, ranks=before, env=stop).status == "stopped"
    )
    flags = ["--batch", 6 // after, "--resume-from", "work/iter_5.dcp"]
    resumed = script.run(*flags, ranks=after)
    assert_same(resumed.weights, script.run(work="unbroken").weights, 1e-9)


@pytest.mark.parametrize(
    "modes", [("ddp", "fsdp"), pytest.param(("fsdp", "ddp"), marks=slow)]
)
def test_ordinary_files_pass_between_ddp_and_fsdp(lab, modes):
    first, second = (lab.script(QUIET, dist=mode) for mode in modes)
    # The best file of epoch 1 lies inside a window: three iterations of four.
    first.start(ranks=2, work="first", env={"TRIP": "step 4 SIGKILL"}).wait()
    resumed = second.run("--resume-from", "first/best.pth", ranks=2)
    assert "at iteration 3." in resumed.output
    assert_same(resumed.weights, second.run(ranks=2, work="whole").weights, 1e-9)


def test_ddp_does_not_start_anew_over_a_sharded_run(lab):
    stopped = lab.script(SPEC).run(env={"TRIP": "step 5 SIGTERM"})
    log = stopped.records()
    refused = lab.script(SPEC, dist="ddp").fail()
    assert "iter_5.dcp" in refused.output
    assert "`dist: fsdp`" in refused.output
    assert refused.records() == log


def test_keep(lab):
    result = lab.script(SPEC, checkpoint={"every": "2 iters", "keep": 2}).run(ranks=2)
    assert saved(result) == ["iter_10.dcp", "iter_8.dcp"]
    assert result.checkpoints == ["best.pth", "latest.pth"]
    assert [p.name for p in result.folder.glob(".*")] == [".lock"]


@pytest.mark.parametrize("damage", ["cut", pytest.param("gone", marks=slow)])
def test_a_damaged_shard_falls_back_to_the_save_before(lab, damage):
    script = lab.script(SPEC, checkpoint="2 iters")
    script.start(ranks=2, env={"TRIP": "step 5 SIGKILL"}).wait()
    shard = lab.folder / "work" / "iter_4.dcp" / "__1_0.distcp"
    shard.write_bytes(shard.read_bytes()[:-9]) if damage == "cut" else shard.unlink()
    resumed = script.run(ranks=2)
    assert f"{shard}: it is missing or cut short" in resumed.output
    assert "at iteration 2." in resumed.output
    assert_same_run(resumed, script.run(ranks=2, work="unbroken"))


def test_a_garbled_shard_is_refused_by_name(lab):
    script = lab.script(SPEC)
    script.run(env={"TRIP": "step 2 SIGTERM"})
    shard = lab.folder / "work" / "iter_2.dcp" / "__0_0.distcp"
    shard.write_bytes(bytes(shard.stat().st_size))
    refused = script.fail(ranks=2)
    assert f"Cannot read {shard.parent}" in refused.output
    assert "Traceback" not in refused.output


@pytest.mark.parametrize(
    ("ranks", "background", "owed"),
    [
        pytest.param(1, False, True, marks=slow),
        pytest.param(2, False, False, marks=slow),
        pytest.param(2, True, False, marks=slow),
    ],
)
def test_a_kill_at_each_step_of_a_save_loses_nothing(lab, ranks, background, owed):
    saving = {"every": "1 epoch", "keep": 1, "async": background}
    script = lab.script(SPEC, checkpoint=saving, eval__save_best=None, epochs=1)
    unbroken = script.run(ranks=ranks, work="unbroken")
    stop = "evaluate 1 SIGTERM" if owed else "step 1 SIGTERM"
    assert script.run(ranks=ranks, work="start", env={"TRIP": stop}).status == "stopped"
    for step in range(1, 100, 1 if ranks == 1 else 4):
        shutil.copytree(lab.folder / "start", lab.folder / f"work{step}")
        options = {"ranks": ranks, "work": f"work{step}"}
        killed = script.start(**options, env={"TRIP": f"disk {step} SIGKILL"}).wait()
        if killed.codes[0] != -signal.SIGKILL:
            break
        resumed = script.run(**options)
        assert "Resumed from" in resumed.output
        assert_same_run(resumed, unbroken)
    assert step > 10
    assert killed.status == "finished"


def test_a_background_save_inside_a_window(lab):
    script = lab.script(SPEC, accumulate=4, checkpoint={"async": True})
    assert script.run(env={"TRIP": "step 2 SIGTERM"}).status == "stopped"
    assert_same_run(script.run(), script.run(work="unbroken"))


@slow
def test_the_index_of_a_folder_of_shards_is_never_run(lab):
    script = lab.script(SPEC)
    folder, *_ = sorted(script.run().folder.glob("*.dcp"))
    (folder / ".metadata").write_bytes(b"cos\nmkdir\n(Vplanted\ntR.")
    failed = script.fail("--load-from", folder, work="other")
    assert "os.mkdir" in failed.output and not (lab.folder / "planted").exists()
