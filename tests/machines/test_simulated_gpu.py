"""Scripts take their CUDA branches, on a simulation that knows where each tensor is."""

import pytest

from lab import ROOT, VAL, assert_same, assert_same_result, assert_same_run, call, ref
from options import (
    AXES,
    NEED_REAL_DEVICES,
    ONE_OF_EACH,
    PLAIN_ONE_OF_EACH,
    combine,
    ranks_for,
)

GPU = {"MACHINE": "toys.simulated_gpu:install"}


def test_the_rows_hold_every_option():
    taken = {pair for row in ONE_OF_EACH for pair in row.items()}
    left = {o for axis in AXES for o in AXES[axis] if (axis, o) not in taken}
    assert left == NEED_REAL_DEVICES


@pytest.mark.slow
@pytest.mark.parametrize("number", range(len(ONE_OF_EACH)))
def test_every_option_trains_and_resumes(lab, number):
    script = lab.script(combine(ONE_OF_EACH[number]))
    ranks = ranks_for(ONE_OF_EACH[number], 2)
    unbroken = script.run(ranks=ranks, work="unbroken", env=GPU)
    assert f"on {ranks} x cuda" in unbroken.output
    script.run(ranks=ranks, env=GPU | {"TRIP": "step 4 SIGTERM"})
    assert_same_run(unbroken, script.run(ranks=ranks, env=GPU))


@pytest.mark.slow
@pytest.mark.parametrize("number", range(len(PLAIN_ONE_OF_EACH)))
def test_every_option_of_a_plain_script_trains_and_resumes(lab, number):
    row = PLAIN_ONE_OF_EACH[number]
    script = lab.script(combine(row), script="plain", checkpoint="2 iters")
    ranks = ranks_for(row, 2)
    unbroken = script.run(ranks=ranks, work="unbroken", env=GPU)
    assert unbroken.log[0]["flags"]["device"] == "cuda"
    script.fail(ranks=ranks, env=GPU | {"TRIP": "step 4 SIGKILL"})
    assert_same_result(unbroken, script.run(ranks=ranks, env=GPU))


@pytest.mark.parametrize("right", ["moved(batch, args.device)", ".to(args.device)"])
def test_planted_faults_of_a_plain_script_are_caught(lab, right):
    script = lab.script(script="plain")
    assert right in script.text
    script.path.write_text(
        script.text.replace(right, right.replace("args.device", "'cpu'"))
    )
    assert "the same device" in script.fail(env=GPU).output


@pytest.mark.slow
@pytest.mark.parametrize("form", ["full", "plain"])
@pytest.mark.parametrize(
    "path", sorted(ROOT.glob("spec/variants/[a-z]*.yaml")), ids=lambda p: p.stem
)
def test_every_variant_gets_through_its_trial(lab, path):
    # The simulation does not copy a model, so DataParallel gets one GPU.
    is_dp = lab.load(path).spec["dist.mode"].value == "dp"
    script = lab.script({"extends": str(path)} | ({"gpus": [1]} if is_dp else {}))
    flags = []
    if path.stem == "editing_test":
        trainer = lab.render(path.with_stem("editing_iters"))
        flags = ["--test", trainer.run(work="trained").folder / "latest.pth"]
    result = script.run("--smoke", "--device=cuda", *flags, env=GPU | {"GPUS": 8})
    assert ("test" if flags else "finished") in result.output


@pytest.mark.parametrize(
    ("right", "wrong", "message"),
    [
        ("yield to_device(batch, world.device)", "yield batch", "the same device"),
        (
            "seeded(build_model).to(world.device)",
            "seeded(build_model)",
            "the same device",
        ),
        ("present, group=world.group)", "present)", "NCCL takes no tensor on the CPU"),
    ],
)
def test_planted_faults_are_caught(lab, right, wrong, message):
    turn = {"type": "SGD", "lr": 0.1, "loss": ref("toys.models.head_loss")}
    script = lab.script(optimizer=None, optimizers={"head": turn}, epochs=1)
    assert right in script.text
    script.path.write_text(script.text.replace(right, wrong))
    output = script.fail(ranks=2, env=GPU).output
    assert message in output


def test_a_hooks_tensors_return_to_where_they_were(lab):
    script = lab.script(
        hooks=[call("toys.machines.Follower")], data__val=VAL, eval="accuracy"
    )
    script.run(env=GPU | {"TRIP": "step 2 SIGTERM"})
    assert_same_run(script.run(work="unbroken", env=GPU), script.run(env=GPU))


def test_two_processes_on_one_gpu_are_told_of_the_cpu(lab):
    job = lab.script().start(env=GPU | {"GPUS": 1, "LOCAL_RANK": 1})
    assert "Too few GPUs for process 1. Try --device cpu." in job.wait().output


def test_a_hooks_tensors_return_to_where_they_were_in_a_plain_script(lab):
    script = lab.script(script="plain", hooks=[call("toys.machines.Follower")])
    script.fail(env=GPU | {"TRIP": "step 8 SIGKILL"})
    runs = script.run(work="unbroken", env=GPU), script.run(env=GPU)
    assert_same(*(run.checkpoint()["hooks"] for run in runs))
