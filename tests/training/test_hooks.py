import json

import pytest
from PIL import Image

from lab import VAL, assert_same, call
from toys.faults import read_trace

TRACE = {"TRACE": "trace"}
EVAL = {"data__val": VAL, "eval": "accuracy"}


def scripted(*scores):
    return {"type": call("toys.hooks.Scripted", scores=list(scores))}


def test_without_a_users_hook_there_is_no_runner(lab):
    assert "Runner" not in lab.text(hooks=["ema", "empty_cache", "set_epoch"])


@pytest.mark.both_forms
def test_priorities_order_users_and_built_in_hooks(lab):
    hooks = [
        call("toys.hooks.Recorder", name="late", priority="VERY_LOW"),
        {
            "type": "empty_cache",
            "at": ["before_epoch", "after_iter"],
            "priority": "LOW",
        },
        call("toys.hooks.CacheSpy"),
        call("toys.hooks.Recorder", name="usual"),
        call("toys.hooks.Recorder", name="early", priority=10),
    ]
    lab.script(hooks=hooks, epochs=1, data__batch_size=22).run(env=TRACE)
    order = " ".join(line[0] for line in read_trace(lab.folder / "trace", "hook"))
    plain, emptied = "early usual late", "early usual cache late"
    assert order == f"{plain} {emptied} {plain} {emptied} {plain} {plain}"


def test_general_stages_and_the_runners_attributes(lab):
    script = lab.script(
        **EVAL,
        hooks=[call("toys.hooks.General")],
        workflow=[["train", 1], ["val", 1]],
        epochs=1,
        log="1 iter",
    )
    result, trace = script.run(env=TRACE), lab.folder / "trace"
    assert read_trace(trace, "general") == [["train", 6, 22], ["val", 3, 11]]
    outputs = read_trace(trace, "outputs")
    assert outputs[0] == [
        "train",
        ["log_vars", "loss", "num_samples"],
        {"loss": result.column("loss")[0]},
        4,
    ]
    assert [line[3] for line in outputs] == [4, 4, 4, 4, 4, 2, 4, 4, 3]
    assert read_trace(trace, "end") == [
        [0, 1, 0.1, True, {"top1": result.metrics["top1"]}]
    ]
    assert f"max 1 6 in {result.folder}" in (result.folder / "train.log").read_text()


@pytest.mark.both_forms
def test_one_ranks_hook_ends_the_run_for_all(lab):
    script = lab.script(**EVAL, hooks=[call("toys.hooks.Quitter", at=2, on_rank=1)])
    for result in (script.run(ranks=2), script.run(ranks=2)):
        assert (
            result.status,
            result.checkpoint()["meta"]["iter"],
            result.column("step", "val"),
        ) == ("finished", 2, [2])


def test_a_state_that_cannot_be_saved_fails_before_training(lab):
    result = lab.script(hooks=[call("toys.hooks.Unsafe")]).fail()
    assert (
        "Unsafe.state_dict() may hold tensors and plain values only" in result.output
        and not result.records()
    )


def test_ema_moves_once_per_update_and_is_what_gets_scored(lab):
    changes = {"data__val": VAL, "eval": "loss", "accumulate": 4}
    script = lab.script(
        **changes, hooks=[{"type": "ema", "momentum": 0.2, "warm_up": 0}]
    )
    averaged, plain = script.run(), lab.script(**changes).run(work="plain")
    assert averaged.checkpoint()["ema"]["updates"] == 3
    assert_same(averaged.checkpoint()["ema"]["raw"], dict(plain.weights))
    assert (
        script.run("--test", "work/latest.pth").test_metrics
        == averaged.metrics
        != plain.metrics
    )


def test_ema_starts_from_the_loaded_weights_and_takes_an_interval(lab):
    start = lab.script().run(work="start").weights
    hooks = [{"type": "ema", "momentum": 0.5, "warm_up": 0, "interval": 100}]
    result = lab.script(
        hooks=hooks, load_from="start/latest.pth", checkpoint="1 iter"
    ).run()
    after_one = result.checkpoint("iter_1.pth")["ema"]["raw"]
    assert_same(
        dict(result.weights),
        {name: (start[name] + after_one[name]) / 2 for name in start},
        1e-4,
    )


@pytest.mark.both_forms
def test_early_stopping_waits_out_its_patience(lab):
    hooks = [
        {"type": "early_stopping", "metric": "score", "patience": 2, "min_delta": 0.05}
    ]
    script = lab.script(
        data__val=VAL,
        eval=scripted(0.1, 0.1, 0.5, 0.52, 0.4, 0.9),
        hooks=hooks,
        epochs=6,
    )
    for result in (script.run(), script.run()):
        assert (result.status, result.checkpoint()["meta"]["epoch"]) == ("finished", 5)


def test_a_further_checkpoint_interval(lab):
    result = lab.script(hooks=[{"type": "checkpoint", "every": "5 iters"}]).run()
    assert result.checkpoints == [
        "epoch_1.pth",
        "epoch_2.pth",
        "iter_10.pth",
        "iter_12.pth",
        "iter_5.pth",
        "latest.pth",
    ]


@pytest.mark.both_forms
def test_visuals_are_grids_of_named_outputs(lab):
    visual = {
        "type": "visual",
        "names": ["inputs", "targets"],
        "every": "2 iters",
        "range": [-1, 1],
        "bgr": True,
    }
    script = lab.script(
        model=call("toys.models.Painter"),
        data__train=call("toys.data.pictures", masks=True),
        hooks=[visual],
    )
    folder = script.run().folder / "visuals"
    assert sorted(path.name for path in folder.iterdir()) == [
        "iter_2.png",
        "iter_4.png",
    ]
    with Image.open(folder / "iter_2.png") as grid:
        assert grid.size == (2 * 34, 4 * 34) and grid.getpixel((40, 5)) == (
            255,
            255,
            255,
        )
        assert min(grid.getpixel((5, 5))) >= 127


@pytest.mark.slow
def test_the_profiler_writes_a_trace(lab):
    result = lab.script(hooks=[{"type": "profiler", "active": 2}]).run()
    events = json.loads((result.folder / "profile/rank_0.json").read_text())[
        "traceEvents"
    ]
    assert sum("SGD.step" in event.get("name", "") for event in events) == 2


def test_a_hook_without_a_stage_is_pointed_out(lab):
    assert (
        "object has no method named"
        in lab.script(hooks=[call("builtins.object")]).run().output
    )


@pytest.mark.both_forms
def test_a_hook_may_keep_its_own_names_on_the_runner(lab):
    lab.script(hooks=[call("toys.hooks.Stepper")], epochs=1).run(env={"TRACE": "trace"})
    seen = read_trace(lab.folder / "trace", "stepper")
    assert seen == [[1, 4], [2, 4], [3, 4], [4, 4], [5, 4], [6, 2]]
