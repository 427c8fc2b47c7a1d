"""Killed or stopped anywhere, the same command ends where an unbroken run does."""

import re
from collections import Counter

import pytest

from lab import BASE, VAL, assert_same, assert_same_run, call, changed, ref
from options import ADAM, BODY, HEAD, SGD
from toys.faults import read_trace

NOISY = changed(
    BASE,
    {
        "model": call("toys.models.Net", noisy=True),
        "data__train": call("toys.data.Points", size=36, noisy=True),
        "data__val": VAL,
        "optimizer": ADAM,
        "lr_schedule": {"policy": "CosineAnnealing", "by_epoch": False},
        "epochs": 3,
        "eval": {"type": "loss", "save_best": "loss"},
        "checkpoint": "2 iters",
        "log": "3 iters",
    },
)
EMA = {"type": "ema", "momentum": 0.3}
PHASES = [["train", 1], ["val", 1]]
ITERS = {"epochs": None, "iters": 14}
FEATURES = {
    "plain": {},
    "accumulate_fp16_ema": {
        "accumulate": 4,
        "fp16": {"loss_scale": {"init_scale": 2**19, "growth_interval": 2}},
        "grad_clip": 1,
        "hooks": [EMA],
    },
    "turns": {
        "optimizer": None,
        "optimizers": {
            "head": SGD | {"loss": HEAD, "every": 2},
            "body": ADAM | {"loss": BODY},
        },
        "accumulate": 3,
        "fp16": True,
    },
    "steps_itself": {
        "model": call("toys.models.Pair", noisy=True),
        "forward": "train_step",
        "optimizer": None,
        "optimizers": {"head": SGD, "body": ADAM},
        "eval__predict": ref("toys.models.predict_scores"),
    },
    "workflow_hooks": {
        "workflow": PHASES,
        "hooks": [call("toys.hooks.Drifting"), call("toys.hooks.Switch"), EMA],
    },
    "iters_workflow_hooks": ITERS
    | {
        "workflow": [["train", 3], ["val", 2]],
        "hooks": [call("toys.hooks.Drifting")],
        "eval__every": "4 iters",
    },
    "early_stopping": {
        "eval__every": "2 iters",
        "hooks": [{"type": "early_stopping", "patience": 3, "min_delta": 9}],
    },
    "grouped_set_epoch": {
        "data__group_by": "aspect_ratio",
        "hooks": ["set_epoch"],
        "data__workers": 1,
    },
    "legacy_hook": {
        "hooks": [call("toys.hooks.Legacy", priority="low")],
        "lr_schedule": None,
    },
    "stateful_loss": {"loss": call("toys.models.CountingLoss")},
    "sampler": {"data__sampler": call("torch.utils.data.RandomSampler")},
    "stream": ITERS
    | {"data__train": call("toys.data.Stream"), "data__split": "script"},
    "stateful_stream": ITERS
    | {"data__train": call("toys.data.StatefulStream"), "data__workers": 1}
    | {"data__split": "script"},
    "sometimes_unused": {
        "model": call("toys.models.Moody", spare=True),
        "dist__find_unused_parameters": True,
        "accumulate": 3,
        "optimizer": SGD,
    },
}
QUICK = [
    ("plain", 1),
    ("plain", 2),
    ("plain", 3),
    ("accumulate_fp16_ema", 3),
    ("turns", 3),
    ("sometimes_unused", 2),
]
QUICK += [(name, 1) for name in list(FEATURES)[3:-1]]


def text_records(result):
    """train.log is only added to, so lines repeat in it after a kill."""
    lines = (result.folder / "train.log").read_text().splitlines()
    records = [line[20:] for line in lines if line[20:].startswith(("train ", "val "))]
    return list(dict.fromkeys(re.sub(r"  time .*", "", line) for line in records))


@pytest.mark.mostly_slow
@pytest.mark.parametrize(
    ("feature", "ranks"),
    [
        pytest.param(
            name, ranks, marks=[] if (name, ranks) in QUICK else pytest.mark.slow
        )
        for name in FEATURES
        for ranks in (1, 2, 3)
    ],
)
def test_kills_and_stops_change_nothing(lab, feature, ranks):
    script = lab.script(NOISY, **FEATURES[feature])
    unbroken = script.run(ranks=ranks, work="unbroken")
    script.fail(ranks=ranks, env={"TRIP": f"step 4 SIGKILL {ranks - 1}"})
    script.run(ranks=ranks, env={"TRIP": "step 3 SIGTERM"})
    resumed = script.run(ranks=ranks)
    assert resumed.status == "finished"
    assert_same_run(unbroken, resumed)
    assert text_records(unbroken) == text_records(resumed)
    assert unbroken.evaluation_log == resumed.evaluation_log


def test_stopped_after_every_single_iteration(lab):
    script = lab.script(
        NOISY,
        data__batch_size=12,
        accumulate=2,
        epochs=2,
        checkpoint="1 epoch",
        workflow=PHASES,
    )
    unbroken, starts = script.run(work="unbroken"), 1
    while (result := script.run(env={"TRIP": "step 1 SIGTERM"})).status == "stopped":
        starts += 1
    assert starts == 7  # The last stop leaves an evaluation owed.
    assert_same_run(unbroken, result)


def test_the_worker_count_may_change(lab):
    unbroken = lab.script(NOISY).run(work="unbroken")
    lab.script(NOISY, data__workers=2).run(env={"TRIP": "step 5 SIGINT"})
    assert_same_run(unbroken, lab.script(NOISY, data__workers=1).run())


@pytest.mark.parametrize(
    ("dataset", "loaded"), [("Points", 10), ("StatefulStream", 16)]
)
def test_only_a_streams_last_batch_is_loaded_again(lab, dataset, loaded):
    data = {"data__train": call(f"toys.data.{dataset}")}
    data["data__split"] = "script" if "Stream" in dataset else None
    script = lab.script(**data, epochs=None, iters=12)
    script.run(env={"TRIP": "step 9 SIGTERM"})
    script.run(env={"TRACE": "trace"})
    assert len(read_trace(lab.folder / "trace", "load 0")) == loaded


@pytest.mark.parametrize(("before", "after"), [(2, 3), (3, 1), (1, 2)])
def test_another_process_count_goes_on_from_the_same_sample(lab, before, after):
    script = lab.script(
        NOISY,
        data__train=call("toys.data.Points", size=60),
        model__noisy=False,
        data__batch_size=2,
        accumulate=4,
        epochs=2,
        log="1 iter",
    )
    script.run(ranks=before, env={"TRIP": "step 3 SIGTERM", "TRACE": "trace"})
    result = script.run(ranks=after, env={"TRACE": "trace"})
    change = f"changes from {2 * before} to "
    assert f"global batch {change}{2 * after}" in result.output
    assert Counter(
        line[1] for line in read_trace(lab.folder / "trace", "load 0")
    ) == Counter(2 * list(range(60)))
    steps, rates = result.column("step"), result.column("lr")
    assert steps == list(range(1, len(steps) + 1)) and rates == sorted(
        rates, reverse=True
    )
    assert rates[-30 // after] == pytest.approx(
        ADAM["lr"] / 2
    )  # halfway through the data


def test_a_finished_run_says_so_and_changes_nothing(lab):
    script = lab.script(NOISY)
    first = script.run()
    files = {
        path: path.read_bytes()
        for path in first.folder.iterdir()
        if path.name not in ("train.log", "runs.jsonl", ".lock")
    }
    assert "has finished" in script.run().output
    assert all(path.read_bytes() == content for path, content in files.items())


def test_a_worse_score_after_a_resume_is_not_the_best(lab):
    metric = {
        "type": call("toys.hooks.Scripted", scores="${scores}"),
        "save_best": "score",
    }
    script = lab.script(
        vars={"scores": [0.2, 0.9]}, data__val=VAL, eval=metric, epochs=3
    )
    script.run(env={"TRIP": "step 13 SIGTERM"})
    resumed = script.run("--scores", 0.5, "--resume-from", "work/latest.pth")
    assert resumed.checkpoint("best.pth")["meta"]["epoch"] == 2


def test_a_change_of_precision_goes_on_only_when_it_is_accepted(lab):
    lab.script().run(env={"TRIP": "step 2 SIGTERM"})
    half = lab.script(fp16=True)
    assert "fp16.enabled: None -> True" in half.fail().output
    accepted = half.run("--resume-from", "work/latest.pth")
    assert "`scaler` is not taken from the checkpoint" in accepted.output
    assert "script has changed" in accepted.output and accepted.status == "finished"


def test_regrouping_keeps_each_parameters_state(lab):
    lab.script(optimizer=ADAM).run(env={"TRIP": "step 5 SIGTERM"})
    regrouped = lab.script(
        optimizer=ADAM | {"paramwise": {"bias_decay_mult": 1.0000001}}
    )
    result = regrouped.run("--resume-from", "work/latest.pth")
    assert len(result.checkpoint()["optimizer"]["param_groups"]) == 2
    assert_same(
        result.weights, lab.script(optimizer=ADAM).run(work="unbroken").weights, 1e-4
    )


def test_grouped_batches_resume_on_another_process_count(lab):
    script = lab.script(data__group_by="aspect_ratio", data__batch_size=2, epochs=1)
    script.run(env={"TRIP": "step 3 SIGTERM", "TRACE": "trace"})
    assert script.run(ranks=2, env={"TRACE": "trace"}).status == "finished"
    seen = [line[1] for line in read_trace(lab.folder / "trace", "load 0")]
    assert set(seen) == set(range(22)) and len(seen) <= 24


@pytest.mark.mostly_slow
@pytest.mark.parametrize("ranks", [2, 3])
@pytest.mark.parametrize("unused", [False, True])
def test_buffers_are_not_broadcast_again_inside_a_window(lab, ranks, unused):
    """DDP broadcasts them at the first pass of an accumulation window only."""
    options = {"broadcast_buffers": True, "find_unused_parameters": unused}
    script = lab.script(NOISY, dist=options, accumulate=4, epochs=None, iters=4)
    stopped = script.run(ranks=ranks, env={"TRIP": "step 2 SIGTERM"})
    assert stopped.status == "stopped"
    assert_same_run(script.run(ranks=ranks), script.run(ranks=ranks, work="unbroken"))
