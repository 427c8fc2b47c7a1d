"""Options outside the table of pairs: each gives the full form's result, after a kill too."""

import pytest
import torch

from lab import BASE, VAL, assert_same, assert_same_result, call, changed, ref
from options import ADAM, RESTARTS, SGD
from toys.models import Net

SPEC = changed(
    BASE,
    {
        "model": call("toys.models.Net", noisy=True),
        "data__train": call("toys.data.Points", size=36, noisy=True),
        "data__val": VAL,
        "optimizer": ADAM,
        "epochs": 3,
        "eval": {"type": ["loss", "accuracy"], "save_best": "loss"},
    },
)
ITERS = {"epochs": None, "iters": 14}
EVERY_RULE = {
    "bias_lr_mult": 2,
    "bias_decay_mult": 0.5,
    "norm_decay_mult": 0,
    "dwconv_decay_mult": 0.25,
    "dcn_offset_lr_mult": 0.1,
    "custom_keys": {"body.0": {"lr_mult": 3}, ".0.bias": {"decay_mult": 2}},
}
LEGACY = call("toys.hooks.Legacy", priority="low")


def ema(**options):
    return {"hooks": [{"type": "ema", "momentum": 0.3} | options]}


FEATURES = {
    "ema_ramp": ema(ramp="exp", gamma=4, copies=2, interval=2),
    "ema_inverse": ema(ramp="inverse", gamma=4) | {"accumulate": 2},
    "ema_interval": ema(interval=3, warm_up=0) | {"freeze": "body.0"},
    "phases": {
        "lr_schedule": [
            {"policy": "linear", "start_factor": 0.1, "unit": "iters", "end": 3},
            {"policy": "CosineAnnealing", "begin": 1, "smooth": True},
        ],
        "momentum_schedule": [{"policy": "exp", "gamma": 0.99}],
    },
    "warm_up_by_epoch": {
        "lr_schedule": {"policy": "poly", "warmup": "exp", "warmup_iters": 1},
        "lr_schedule__warmup_by_epoch": True,
    },
    "scheduler_by_epoch": {"lr_schedule": {"scheduler": RESTARTS, "every": "1 epoch"}},
    "dynamic_intervals": {
        "eval__every": "4 iters",
        "eval__dynamic_intervals": [[8, 2]],
    },
    "late_evaluation": {"eval__start": 2},
    "epochs_in_iters": ITERS | {"eval__every": "1 epoch", "checkpoint": "1 epoch"},
    "opening_val_phase": {"workflow": [["val", 1], ["train", 2]]},
    "val_phases_by_iters": ITERS | {"workflow": [["train", 3], ["val", 2]]},
    "val_hooks": {
        "workflow": [["train", 1], ["val", 1]],
        "hooks": [call("toys.hooks.Drifting"), call("toys.hooks.Switch")],
        "data__workers": 1,
    },
    "hook_with_buffers_and_rates": {"hooks": [LEGACY], "checkpoint": "2 iters"},
    "hook_that_thaws": {
        "freeze": "body",
        "hooks": [call("toys.awkward.Thawing", at=4)],
        "optimizer": SGD | {"paramwise": {"bias_lr_mult": 2}},
        "accumulate": 3,
        "grad_clip": 0.5,
    },
    "thaw_by_epoch": {"freeze": {"names": "body", "until": "2 epochs"}} | ema(),
    "stateful_loss": {"loss": call("toys.models.CountingLoss")},
    "sometimes_unused": {
        "model": call("toys.models.Moody", spare=True),
        "dist__find_unused_parameters": True,
        "accumulate": 3,
        "checkpoint": "1 iter",
        "optimizer": SGD,
    },
    "selected": {
        "model": call("toys.models.KeyedNet"),
        "data__train__keys": ["points", "label"],
        "data__val__keys": ["points", "label"],
        "select": {"inputs": ["points"], "targets": "label", "output": "logits"},
    },
    "val_collate": {
        "data__collate": ref("toys.data.doubled_collate"),
        "data__val_collate": "stack",
        "data__workers": 1,
    },
    "early_stopping": {
        "hooks": [{"type": "early_stopping", "patience": 1, "min_delta": 9}]
    },
    "initial_weights": ema()
    | {
        "load_from": [
            {"path": "weights.pth", "take": "body", "into": "body", "skip": "2.*"},
            {"path": "weights.safetensors", "skip": "body"},
        ]
    },
}


@pytest.mark.mostly_slow
@pytest.mark.parametrize(
    ("feature", "ranks"),
    [
        pytest.param(name, ranks, marks=[pytest.mark.slow] * (ranks > 1))
        for number, name in enumerate(FEATURES)
        for ranks in (1, 2 + number % 2)
    ],
)
def test_it_trains_as_the_full_form_does(lab, feature, ranks):
    from safetensors.torch import save_file

    weights = Net(noisy=True).state_dict()
    torch.save({"state_dict": weights}, lab.folder / "weights.pth")
    save_file(weights, lab.folder / "weights.safetensors")
    spec = changed(SPEC, FEATURES[feature])
    full = lab.script(spec, script="full").run(ranks=ranks, work="full")
    plain = lab.script(spec, script="plain")
    late = 2 * full.checkpoint()["meta"]["iter"] // 3
    plain.fail(ranks=ranks, env={"TRIP": f"step {late} SIGKILL"})
    resumed = plain.run(ranks=ranks)
    assert_same_result(full, resumed)
    assert_same_result(full, plain.run(ranks=ranks))  # A finished run stays as it is.


@pytest.mark.parametrize("left_out", [None, *EVERY_RULE])
def test_the_parameter_groups_are_the_full_forms(lab, left_out):
    rules = {name: value for name, value in EVERY_RULE.items() if name != left_out}
    optimizer = SGD | {"weight_decay": 0.1, "paramwise": rules}
    groups = []
    for form in ("plain", "full"):
        script = lab.script(
            script=form, model=call("toys.models.Layers"), optimizer=optimizer
        )
        saved = script.run(work=form).checkpoint()["optimizer"]["param_groups"]
        groups.append([(g["lr"], g["weight_decay"], len(g["params"])) for g in saved])
    assert groups[0] == groups[1] and len(groups[0]) > 4


@pytest.mark.parametrize("model", ["Observing", "Growing"])
@pytest.mark.parametrize(
    "options",
    [{}, ema(), {"workflow": [["train", 1], ["val", 1]], "eval": None}],
    ids=["evaluation", "ema", "val_phase"],
)
def test_validation_teaches_the_buffers_nothing(lab, model, options):
    spec = changed(SPEC, {"model": call(f"toys.awkward.{model}")})
    validated = changed(spec, options | {"data__val_batch_size": 8})
    plain = lab.script(validated, script="plain").run()
    assert_same_result(lab.script(validated, script="full").run(work="full"), plain)
    alone = lab.script(spec, hooks=options.get("hooks"), eval=None, data__val=None)
    assert_same(dict(plain.weights), dict(alone.run(work="alone").weights))


def test_predictions_are_written_on_request_and_are_the_full_forms(lab):
    written = []
    for form in ("plain", "full"):
        script = lab.script(SPEC, script=form, eval__save_predictions=True)
        weights = script.run(work=form).folder / "latest.pth"
        tested = script.run("--test", weights, ranks=2, work=form)
        written.append((tested.folder / "test/predictions.json").read_text().strip())
    assert written[0] == written[1]


@pytest.mark.slow
def test_spawned_workers_give_the_same_run(lab):
    script = lab.script(SPEC, script="plain", data__workers=1, epochs=2)
    forked = script.run("--seed", 3, work="forked")
    start = 'if __name__ == "__main__":\n'
    spawning = f'{start}    torch.multiprocessing.set_start_method("spawn")\n'
    script.path.write_text(script.text.replace(start, spawning))
    assert_same_result(forked, script.torchrun("--seed", 3, ranks=1))


@pytest.mark.slow
def test_a_compiled_model_and_its_average_train_as_in_the_full_form(lab):
    options = ema() | {"model": call("toys.models.Compiled"), "compile": True}
    plain, full = (
        lab.script(SPEC, **options, script=form, epochs=1).run(work=form)
        for form in ("plain", "full")
    )
    assert_same(dict(plain.weights), dict(full.weights))
    assert plain.metrics == full.metrics


@pytest.mark.slow
def test_trackers_get_each_step_once_across_a_kill(lab):
    from mlflow import MlflowClient
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    to = ["tensorboard", "mlflow", "wandb"]
    script = lab.script(SPEC, script="plain", log={"every": "3 iters", "to": to})
    script.fail(env={"TRIP": "step 14 SIGKILL"})
    result = script.run()
    logged = dict(zip(result.column("step"), result.column("loss"), strict=True))
    board = EventAccumulator(str(result.folder / "tensorboard")).Reload()
    shown = {event.step: event.value for event in board.Scalars("train/loss")}
    assert shown == pytest.approx(logged)
    client = MlflowClient(f"sqlite:///{result.folder}/mlflow.db")
    run = (result.folder / "mlflow_run_id").read_text()
    sent = [(m.step, m.value) for m in client.get_metric_history(run, "train/loss")]
    assert sorted(sent) == sorted(logged.items())
    assert len(list(result.folder.glob("wandb/offline-run-*"))) == 2
