"""When evaluation runs, what it saves, and what it leaves alone."""

import pytest

from lab import BASE, VAL, assert_same, call, changed, ref

EVALUATED = changed(BASE, {"data__val": VAL, "eval": {"type": "accuracy"}})
NOISY = changed(EVALUATED, {"model__noisy": True, "data__train__noisy": True})
BY_ITERS = {"epochs": None, "iters": 20}


@pytest.mark.parametrize(
    ("changes", "steps"),
    [
        ({}, [6, 12]),
        ({"epochs": 7, "eval__every": "3 epochs"}, [18, 36, 42]),
        ({"epochs": 6, "eval__every": "2 epochs", "eval__start": 3}, [18, 30, 36]),
        ({"eval__every": "5 iters", "eval__start": 0}, [0, 5, 10, 12]),
        (BY_ITERS, list(range(2, 21, 2))),
        (
            BY_ITERS | {"eval__every": "8 iters", "eval__start": "3 iters"},
            [3, 11, 19, 20],
        ),
    ],
)
def test_every_and_start(lab, changes, steps):
    result = lab.script(EVALUATED, **changes).run()
    assert result.column("step", "val") == steps
    assert result.metrics == {"top1": result.column("top1", "val")[-1]}
    assert len(result.evaluation_log.splitlines()) == len(steps)


@pytest.mark.parametrize(
    ("scores", "rule", "epoch"),
    [([0.2, 0.9, 0.9, 0.5], None, 2), ([3, 1, 0, 2], "less", 3), ([0] * 4, None, 1)],
)
def test_best_is_the_first_checkpoint_with_the_best_score(lab, scores, rule, epoch):
    options = {"type": call("toys.hooks.Scripted", scores=scores), "save_best": "score"}
    result = lab.script(EVALUATED, epochs=4, eval=options, eval__rule=rule).run()
    best = result.checkpoint("best.pth")
    assert best["meta"]["epoch"] == epoch
    assert_same(
        best["state_dict"], result.checkpoint(f"epoch_{epoch}.pth")["state_dict"]
    )


def test_a_name_that_the_users_metric_lacks_loses_no_training(lab):
    options = {"type": ref("toys.hooks.hit_rate"), "save_best": "score"}
    result = lab.script(EVALUATED, eval=options).fail()
    assert "no `score`, only ['hit_rate']" in result.output
    assert result.checkpoint()["meta"]["epoch"] == 1


@pytest.mark.mostly_slow
@pytest.mark.parametrize(
    ("changes", "ranks"),
    [
        ({"dist": "none", "freeze": "body.2", "data__workers": 1}, 1),
        ({"hooks": [{"type": "ema", "momentum": 0.3}], "accumulate": 2}, 2),
        ({"bf16": True}, 3),
        pytest.param({"dist": "fsdp"}, 3, marks=pytest.mark.slow),
    ],
)
def test_evaluation_changes_nothing_and_test_repeats_its_score(lab, changes, ranks):
    kinds = ["accuracy", "loss", ref("toys.hooks.hit_rate")]
    options = {"type": kinds, "every": "1 iter", "start": 0, "save_best": "loss"}
    val = {"data__val__noisy": True, "data__val_batch_size": 6}
    script = lab.script(NOISY, eval=options, **val, **changes)
    result = script.run(ranks=ranks)
    unevaluated = script.run("--no-validate", ranks=ranks, work="plain")
    assert not unevaluated.records("val")
    assert_same(result.weights, unevaluated.weights)
    best = min(result.records("val"), key=lambda record: record["loss"])
    tested = script.run("--test", result.folder / "best.pth").test_metrics
    assert tested == pytest.approx({name: best[name] for name in result.metrics}, 1e-12)
    assert tested["top1"] == tested["hit_rate"]


def test_a_name_with_a_slash_is_shown_and_can_be_watched(lab):
    options = {"type": {"_ref_": "toys.hooks.nested_scores"}, "save_best": "val/acc"}
    result = lab.script(data__val={"_target_": "toys.data.Points"}, eval=options).run()
    assert "val/acc 0.25" in result.evaluation_log and "best.pth" in result.checkpoints
