"""Scripts take their CUDA branches, on a simulation that knows where each tensor is."""

import re

import pytest

from lab import ROOT, VAL, assert_same_run, call, ref
from options import AXES, NEED_REAL_DEVICES, ONE_OF_EACH, combine, ranks_for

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
@pytest.mark.parametrize(
    "path", sorted(ROOT.glob("spec/variants/[a-z]*.yaml")), ids=lambda p: p.stem
)
def test_every_variant_gets_through_its_trial(lab, path):
    script = lab.render(path)
    # The simulation does not copy a model to several GPUs.
    script.path.write_text(re.sub(r"= spread\((.*), .*\)", r"= \1", script.text))
    flags = []
    if path.stem == "editing_test":
        trainer = lab.render(path.with_stem("editing_iters"))
        flags = ["--test", trainer.run(work="trained").folder / "latest.pth"]
    result = script.run("--smoke", *flags, env=GPU | {"GPUS": 8})
    assert "x cuda" in result.output or flags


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
