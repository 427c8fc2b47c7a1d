"""Batch transforms, averaged buffers, learned losses, and `after_evaluate`."""

import pytest
import torch
from torch.nn.functional import cross_entropy
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from lab import VAL, assert_same, assert_same_run, call, ref
from toys.data import Points
from toys.faults import read_trace
from toys.models import Net
from toys.recipes import Mixer, Tempered

IN_ORDER = {"data__train": call("toys.data.Points", size=24), "data__shuffle": False}
SCORED = {"data__val": VAL, "eval": "accuracy"}
TRACE = {"TRACE": "trace"}
EMA = {"type": "ema", "momentum": 0.2, "warm_up": 0, "buffers": True}


def batches(size=4):
    data = Points(24)
    labels = torch.tensor(data.labels)
    return list(zip(data.points.split(size), labels.split(size), strict=True)) * 2


def by_hand(model, compute, more=(), size=4, after=lambda: None):
    optimizer = torch.optim.SGD([*model.parameters(), *more], 0.1, 0.9)
    for batch in batches(size):
        compute(*batch).backward()
        optimizer.step()
        optimizer.zero_grad()
        after()
    return dict(model.state_dict())


def seeded_net(**options):
    torch.manual_seed(0)
    return Net(**options)


def interrupted(script, ranks, step=3):
    whole = script.run(ranks=ranks, work="whole", env=TRACE)
    script.run(ranks=ranks, env={"TRIP": f"step {step} SIGTERM"})
    assert_same_run(whole, script.run(ranks=ranks))
    return whole


@pytest.mark.both_forms
def test_a_batch_transform_changes_training_batches_alone(lab):
    mixing = {"data__batch_transform": call("toys.recipes.Mixer")}
    result = lab.script(**IN_ORDER, **SCORED, **mixing).run()
    model = seeded_net()

    def compute(*batch):
        points, shares = Mixer()(*batch)
        return cross_entropy(model(points), shares)

    assert_same(dict(result.weights), by_hand(model, compute), 1e-4)
    held_out = Points(11, 1)
    hits = model(held_out.points).argmax(1) == torch.tensor(held_out.labels)
    assert result.metrics["top1"] == pytest.approx(hits.float().mean().item())


@pytest.mark.parametrize("keyed", [False, True])
def test_a_batch_transform_draws_by_position_and_rank(lab, keyed):
    changes = {"data__batch_transform": ref("toys.recipes.jitter")}
    if keyed:
        changes = {
            "data__batch_transform": ref("toys.recipes.jitter_mapping"),
            "data__train": call("toys.data.Points", keys=["x", "y"]),
            "select": {"inputs": "x", "targets": "y"},
        }
    interrupted(lab.script(**changes), 2, step=2)
    draws = [shift for _, shift in read_trace(lab.folder / "trace", "jitter")]
    assert len(set(draws)) == len(draws) == 12


@pytest.mark.both_forms
def test_torchvisions_mixers_fit_as_they_are(lab):
    mixers = [
        call(f"torchvision.transforms.v2.{name}", num_classes=3)
        for name in ("MixUp", "CutMix")
    ]
    shapes = call("examples.shapes.Shapes", count=48)
    result = lab.script(
        model=call("examples.shape_models.Classifier"),
        data__train=shapes,
        data__val=shapes,
        data__batch_transform=call(
            "torchvision.transforms.v2.RandomChoice", transforms=mixers
        ),
        epochs=4,
        eval="accuracy",
    ).run()
    assert result.metrics["top1"] > 0.9
    assert "WARNING" not in result.output


def test_averaged_buffers_are_torchs(lab):
    normed = call(
        "torch.nn.Sequential",
        _args_=[call("torch.nn.BatchNorm1d", num_features=4), call("toys.models.Net")],
    )
    script = lab.script(**IN_ORDER, **SCORED, model=normed, hooks=[EMA])
    result = script.run()
    model = torch.nn.Sequential(torch.nn.BatchNorm1d(4), seeded_net())
    average = AveragedModel(model, None, None, get_ema_multi_avg_fn(0.8), True)
    average.update_parameters(model)
    live = by_hand(
        model,
        lambda points, labels: cross_entropy(model(points), labels),
        after=lambda: average.update_parameters(model),
    )
    for name, expected in average.module.state_dict().items():
        if expected.is_floating_point():
            assert_same(result.weights[name], expected, 1e-4)
            assert_same(result.checkpoint()["ema"]["raw"][name], live[name], 1e-4)
    assert not result.weights["0.running_var"].allclose(live["0.running_var"])
    assert script.run("--test", "work/latest.pth").test_metrics == result.metrics


@pytest.mark.mostly_slow
@pytest.mark.parametrize("dist", ["ddp", "fsdp"])
def test_averaged_buffers_resume_on_two_ranks_and_leave_training_alone(lab, dist):
    changes = SCORED | {"model": call("toys.models.Net", noisy=True), "dist": dist}
    changes |= {"eval": {"type": ["loss"], "every": "2 iters"}}
    script = lab.script(**changes, hooks=[EMA])
    whole = interrupted(script, 2)
    tested = script.run("--test", "whole/latest.pth", work="whole")
    assert tested.test_metrics == pytest.approx(whole.metrics, rel=1e-6)
    plain = lab.script(**changes).run(ranks=2, work="plain")
    for name, value in whole.checkpoint()["ema"]["raw"].items():
        assert_same(value, plain.weights[name])


LEARNED = {"loss": call("toys.recipes.Tempered"), "optimizer__include_loss": True}


@pytest.mark.parametrize("ranks", [1, 2])
def test_include_loss_trains_the_loss(lab, ranks):
    result = interrupted(lab.script(**IN_ORDER, **LEARNED), ranks)
    model, loss = seeded_net(), Tempered()
    expected = by_hand(
        model, lambda x, y: loss(model(x), y), loss.parameters(), size=4 * ranks
    )
    assert_same(dict(result.weights), expected, 1e-4)
    for saved in result.checkpoint()["loss"]:
        assert_same(saved["sharpness"], loss.sharpness.detach(), 1e-4)
    assert abs(loss.sharpness.item() - 1) > 0.01
    assert "WARNING" not in result.output


def test_a_learned_loss_resumes_inside_a_window_and_is_tested_as_trained(lab):
    script = lab.script(**LEARNED, accumulate=2, data__val=VAL, eval="loss")
    whole = interrupted(script, 2, step=1)
    tested = script.run("--test", "whole/latest.pth", work="whole")
    assert tested.test_metrics == pytest.approx(whole.metrics, rel=1e-6)


def test_without_include_loss_it_stays_fixed(lab):
    for number, choice in enumerate([None, False]):
        script = lab.script(**LEARNED | {"optimizer__include_loss": choice})
        result = script.run(work=str(number))
        assert result.checkpoint()["loss"][0]["sharpness"] == 1
        assert ("see `include_loss`" in result.output) == (choice is None)


def test_include_loss_needs_something_to_train(lab):
    assert "needs a `loss`" in lab.error(optimizer__include_loss=True)
    assert "does not go with `dist: fsdp`" in lab.error(**LEARNED, dist="fsdp")
    script = lab.script(**LEARNED | {"loss": call("torch.nn.CrossEntropyLoss")})
    assert "`loss` has no parameter to train" in script.fail().output


@pytest.mark.parametrize("trip", ["step 4 SIGTERM", "evaluate 1 SIGTERM"])
def test_after_evaluate_sees_the_new_metrics_before_the_save(lab, trip):
    script = lab.script(
        **SCORED, hooks=[call("toys.recipes.AfterEvaluation")], log="1 iter"
    )
    whole = script.run(ranks=2, work="whole", env=TRACE)
    seen = sorted(read_trace(lab.folder / "trace", "evaluated"), key=lambda s: s[:2])
    scores = whole.column("top1", "val")
    assert seen == [
        [rank, epoch, 3 * epoch + 3, {"top1": scores[epoch]}]
        for rank in range(2)
        for epoch in range(2)
    ]
    assert whole.column("lr") == [0.1] * 3 + [0.05] * 3
    assert whole.checkpoint("epoch_1.pth")["hooks"]["rates"][0]["lr"] == 0.05
    script.run(ranks=2, env={"TRIP": trip})
    assert_same_run(whole, script.run(ranks=2))
