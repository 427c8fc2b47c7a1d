"""A mean has the loss's own denominator, in an update and in an evaluation."""

import math

import pytest
import torch

from lab import assert_same, assert_same_result, call, ref
from toys import pitfalls

TEXT = {
    "model": call("toys.pitfalls.Tagger"),
    "data": {"train": call("toys.pitfalls.sentences"), "shuffle": False},
    "epochs": 2,
    "optimizer": {"type": "SGD", "lr": 0.5},
}
LANGUAGE = {
    "model": call("toys.pitfalls.language_model"),
    "forward": "loss_dict",
    "data__train__mapping": True,
}
BY_CLASS = call("torch.tensor", _args_=[[float(n) for n in range(1, 10)]])


def weights(lab, size, ranks=1, **changes):
    script = lab.script(TEXT, data__batch_size=size, **changes)
    return dict(script.run(work=f"work_{next(lab.numbers)}", ranks=ranks).weights)


@pytest.mark.both_forms
@pytest.mark.mostly_slow
@pytest.mark.parametrize(
    ("size", "ranks", "split", "task"),
    [
        (1, 2, {"accumulate": 3}, {}),
        (1, 1, {"accumulate": 6}, {"grad_clip": 0.1}),
        (2, 3, {"weigh_by": "labels"}, {}),
        (
            2,
            1,
            {"accumulate": 3},
            {"loss": call("torch.nn.CrossEntropyLoss", weight=BY_CLASS)},
        ),
        (3, 1, {"accumulate": 2}, LANGUAGE),
        (
            2,
            1,
            {"accumulate": 3, "weigh_by": "labels"},
            {"data__train": call("toys.pitfalls.sentences", count=11, padded=False)},
        ),
    ],
)
def test_an_update_is_that_of_all_its_batches_joined(lab, size, ranks, split, task):
    joined = weights(lab, 6, **task)
    assert_same(weights(lab, size, ranks, **split, **task), joined, 2e-3)


@pytest.mark.slow
def test_so_it_is_under_fsdp(lab):
    sharded = weights(lab, 1, 2, accumulate=3, dist="fsdp")
    assert_same(sharded, weights(lab, 6), 2e-3)


@pytest.mark.both_forms
def test_other_runs_weigh_each_batch_alike(lab):
    whole = {"data__train": call("toys.pitfalls.sentences", count=11, padded=False)}
    by_default = weights(lab, 2, accumulate=3, **whole)
    assert_same(by_default, weights(lab, 2, accumulate=3, weigh_by="batches", **whole))
    alike = weights(lab, 2, accumulate=3, weigh_by="batches")["head.bias"]
    assert not alike.allclose(weights(lab, 6)["head.bias"], atol=1e-3)


@pytest.mark.both_forms
def test_a_run_resumes_exactly_inside_a_window(lab):
    script = lab.script(TEXT, data__batch_size=1, accumulate=3, checkpoint="2 iters")
    script.fail(env={"TRIP": "step 5 SIGKILL"}, ranks=2)
    assert_same_result(script.run(ranks=2), script.run(ranks=2, work="unbroken"))


@pytest.mark.both_forms
def test_a_batch_without_a_label_does_not_end_the_run(lab):
    result = lab.script(TEXT, data__batch_size=1, log="1 iter").run()
    losses = result.column("loss")
    assert losses[3] == 0 and all(map(math.isfinite, losses))


def test_a_batch_without_a_sample_gives_way_to_another(lab):
    data = {"train": call("toys.pitfalls.holes"), "batch_size": 4, "shuffle": False}
    result = lab.script(data=data | {"collate": ref("toys.pitfalls.readable")}).run()
    assert "has emptied a batch" in result.output and result.status == "finished"


@pytest.mark.slow
@pytest.mark.both_forms
def test_a_language_models_loss_is_the_whole_sets(lab):
    val = {"data__val": call("toys.pitfalls.sentences", mapping=True), "eval": "loss"}
    script = lab.script(TEXT, **LANGUAGE, **val, data__batch_size=2)
    result = script.run(ranks=2)
    model = pitfalls.language_model()
    model.load_state_dict(result.weights)
    batch = torch.utils.data.default_collate(pitfalls.sentences(mapping=True))
    assert result.metrics["loss"] == pytest.approx(model(**batch).loss.item(), rel=1e-5)


@pytest.mark.both_forms
def test_labels_must_be_there_to_weigh_by(lab):
    task = {
        "loss": call("torch.nn.CrossEntropyLoss", reduction="sum"),
        "weigh_by": "labels",
    }
    assert "`weigh_by: labels` needs" in lab.script(**task).fail().output
    assert "needs one loss" in lab.error(forward="train_step", weigh_by="labels")


@pytest.mark.slow
@pytest.mark.both_forms
def test_sparse_gradients_pass_on_three_ranks(lab):
    task = {"model__sparse": True, "optimizer__fused": False, "weigh_by": "labels"}
    assert_same(weights(lab, 2, 3, **task), weights(lab, 6), 2e-3)
