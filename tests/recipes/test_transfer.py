"""Freezing for a while, weights from several files, and checkpoints without the frozen."""

import pytest
import torch
from safetensors.torch import save_file
from torch.nn.functional import cross_entropy

from lab import VAL, assert_same, assert_same_run, call, ref
from toys.data import Points
from toys.faults import read_trace
from toys.models import Net

TRACE = {"TRACE": "trace"}
TAUGHT = {"model": call("toys.recipes.Taught"), "forward": ref("toys.recipes.imitate")}


def net(seed, **options):
    torch.manual_seed(seed)
    return Net(**options)


def part(weights, prefix):
    return {k[len(prefix) :]: v for k, v in weights.items() if k.startswith(prefix)}


@pytest.mark.parametrize(("dist", "ranks"), [("none", 1), ("ddp", 2), ("fsdp", 2)])
def test_parameters_train_from_until_on_as_in_a_plain_loop(lab, dist, ranks):
    result = lab.script(
        dist=dist,
        data__train=call("toys.data.Points", size=24),
        data__shuffle=False,
        data__batch_size=8 // ranks,
        epochs=3,
        freeze={"names": "body", "until": "1 epoch"},
        optimizer={"type": "AdamW", "lr": 0.01},
    ).run(ranks=ranks)
    model, data = net(0), Points(24)
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    for epoch in range(3):
        model.body.requires_grad_(epoch >= 1)
        for rows in torch.arange(24).split(8):
            labels = torch.tensor(data.labels)[rows]
            cross_entropy(model(data.points[rows]), labels).backward()
            optimizer.step()
            optimizer.zero_grad()
    assert_same(dict(result.weights), dict(model.state_dict()), 1e-4)


@pytest.mark.both_forms
@pytest.mark.parametrize("in_eval", [False, True])
def test_modes_follow_until(lab, in_eval):
    lab.script(
        model=call("toys.recipes.Modes", noisy=True),
        freeze=[{"names": ["body"], "until": "4 iters", "eval": in_eval}],
        data__val=VAL,
        eval={"type": "accuracy", "every": "3 iters"},
    ).run(env=TRACE)
    frozen, free = [False, False, not in_eval], [True] * 3
    assert read_trace(lab.folder / "trace", "modes") == [frozen] * 4 + [free] * 8


@pytest.mark.mostly_slow
@pytest.mark.parametrize(
    ("dist", "ranks"), [("ddp", 2), ("ddp", 3), ("fsdp", 2), ("none", 1)]
)
def test_a_run_resumes_before_at_and_after_the_thaw(lab, dist, ranks):
    script = lab.script(
        dist=dist,
        model=call("toys.models.Net", noisy=True),
        data__train=call("toys.data.Points", size=24),
        freeze=["body.0.bias", {"names": "body", "until": "3 iters"}],
        hooks=[{"type": "ema", "momentum": 0.3}],
        accumulate=2,
        epochs=3,
        log="1 iter",
        checkpoint={"trainable_only": True},
    )
    whole = script.run(ranks=ranks, work="whole")
    for _ in range(4):
        script.run(ranks=ranks, env={"TRIP": "step 1 SIGTERM"})
    assert_same_run(whole, script.run(ranks=ranks))
    assert "body.0.bias" not in whole.weights
    assert not whole.weights["body.0.weight"].equal(net(0).body[0].weight)


def test_a_teacher_is_loaded_and_stays_as_it_is(lab):
    teacher = net(5, noisy=True).state_dict()
    torch.save({"state_dict": teacher}, lab.folder / "teacher.pth")
    result = lab.script(
        **TAUGHT,
        freeze={"names": "teacher", "eval": True},
        load_from={"path": "teacher.pth", "into": "teacher"},
    ).run(ranks=2, env=TRACE)
    assert_same(part(result.weights, "teacher."), dict(teacher))
    assert not any(any(m) for (m,) in read_trace(lab.folder / "trace", "modes"))
    assert "Training 67 of 150 parameters." in result.output
    assert "WARNING" not in result.output


@pytest.mark.parametrize("dist", ["ddp", "fsdp"])
def test_several_files_fill_sub_modules_in_order(lab, dist):
    first, second, third = (net(n, noisy=n == 1).state_dict() for n in (1, 2, 3))
    wrapped = {f"module.net.{name}": value for name, value in second.items()}
    torch.save({"model_ema": first, "model": third}, lab.folder / "first.pth")
    torch.save({"state_dict": wrapped}, lab.folder / "second.pth")
    save_file(third, lab.folder / "third.safetensors")
    files = [
        {"path": "first.pth", "take": "model_ema", "into": "teacher"},
        {"path": "second.pth", "take": "net", "into": "student"},
        {"path": "third.safetensors", "take": "head", "into": "student.head"}
        | {"skip": "bias"},
    ]
    script = lab.script(
        **TAUGHT,
        dist=dist,
        freeze={"names": "teacher", "eval": True},
        load_from=files,
        optimizer__lr=0,
    )
    weights = script.run(ranks=2).weights
    assert_same(part(weights, "teacher."), dict(first))
    expected = dict(second) | {"head.weight": third["head.weight"]}
    assert_same(part(weights, "student."), expected)


@pytest.mark.mostly_slow
@pytest.mark.both_forms
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"freeze": {"names": "stem", "until": "1 epoch"}}, "'stem' fits no parameter"),
        ({"load_from": [{"path": "w.pth", "into": "stem"}]}, "has no 'stem'. Modules"),
        ({"load_from": [{"path": "w.pth", "take": "stem"}]}, "w.pth has no 'stem'"),
        ({"load_from": [{"path": "w.pth", "into": "head"}]}, "w.pth"),
        ({"load_from": ["w.pth", "absent.pth"]}, "Cannot read absent.pth"),
    ],
)
def test_names_that_fit_nothing_stop_the_run(lab, changes, message):
    torch.save(net(0).state_dict(), lab.folder / "w.pth")
    result = lab.script(**changes).fail()
    assert message in result.output
    assert not result.checkpoints


SMALL = {"freeze": ["body"], "checkpoint": {"trainable_only": True}}
SCORED = {"data__val": VAL, "eval": {"type": "accuracy", "save_best": "top1"}}


@pytest.mark.parametrize("dist", ["ddp", "fsdp"])
def test_trainable_only_trains_resumes_and_tests_as_ever(lab, dist):
    torch.save(net(7).state_dict(), lab.folder / "base.pth")
    changes = SCORED | {"load_from": "base.pth", "dist": dist}
    whole = lab.script(**changes, freeze=["body"]).run(ranks=2, work="whole")
    script = lab.script(**changes, **SMALL)
    script.run(ranks=2, env={"TRIP": "step 2 SIGTERM"})
    small = script.run(ranks=2)
    assert_same(part(small.weights, ""), {k: whole.weights[k] for k in small.weights})
    assert list(small.weights) == ["head.weight", "head.bias"]
    assert script.run("--test", "work/latest.pth").test_metrics == whole.metrics


def test_other_frozen_weights_are_refused(lab):
    torch.save(net(7).state_dict(), lab.folder / "base.pth")
    script = lab.script(**SCORED, **SMALL, load_from="base.pth")
    script.run(env={"TRIP": "step 2 SIGTERM"})
    other = net(7).state_dict()
    other["body.0.bias"][3] += 1e-7
    torch.save(other, lab.folder / "base.pth")
    for flags in ([], ["--test", "work/latest.pth"]):
        output = script.fail(*flags).output
        assert "other frozen weights: 1 differ, such as body.0.bias" in output


def test_a_script_without_the_key_does_not_take_a_small_checkpoint_for_whole(lab):
    lab.script(**SMALL).run("--seed", 3, work="small")
    script = lab.script(**SCORED, freeze=["body"])
    for flag in ("--test", "--load-from"):
        output = script.fail(flag, "small/latest.pth").output
        assert "lacks body.0.bias: set `checkpoint.trainable_only`" in output
    part = [{"path": "small/latest.pth", "take": "body", "into": "body"}]
    assert "lacks 0.bias" in lab.script(load_from=part).fail().output
    other = lab.script(**SMALL, load_from=part).fail().output
    assert "other frozen weights" in other
    output = script.fail("--resume-from", "small/latest.pth").output
    assert "lacks body.0.bias: set `checkpoint.trainable_only`" in output


def test_frozen_weights_that_change_stay_in_the_checkpoint(lab):
    script = lab.script(**SMALL, model=call("toys.recipes.Creeping"))
    whole = script.run(work="whole")
    assert list(whole.weights) == ["body.0.bias", "head.weight", "head.bias"]
    script.run(env={"TRIP": "step 2 SIGTERM"})
    assert_same_run(whole, script.run())


@pytest.mark.both_forms
def test_a_freeze_of_everything_is_named(lab):
    script = lab.script(freeze={"names": "*", "until": "1 epoch"})
    assert "leaves no parameter to train" in script.fail().output
