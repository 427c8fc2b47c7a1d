"""Rendered scripts give the numbers that mmcv 1.7.2 gave, from its own settings."""

import json
import pickle
import shutil
import sys
import types
from collections import OrderedDict

import numpy as np
import pytest
import torch

from lab import call
from toys.faults import read_trace
from toys.recorded import DATA, RECORDED, tensor

SCHEDULES = {
    case["name"]: case for case in json.loads((DATA / "schedules.json").read_text())
}
HOOK_ORDER = json.loads((DATA / "hook_order.json").read_text())


def close(values):
    return pytest.approx(values, rel=1e-9, abs=1e-15)


def pasted(mmcv, batches=5, val_size=None):
    """mmcv's sections, word for word, under the keys of a spec."""
    runner, stepping = mmcv["runner"], mmcv.get("optimizer_config", {})
    spec = {
        "model": call("toys.recorded.Regressor"),
        "loss": call("torch.nn.MSELoss"),
        "data": {
            "train": call("toys.recorded.pairs", split="train", size=4 * batches),
            "batch_size": 4,
            "shuffle": False,
        },
        "epochs": runner.get("max_epochs"),
        "iters": runner.get("max_iters"),
        "optimizer": mmcv["optimizer"],
        "lr_schedule": mmcv["lr_config"],
        "momentum_schedule": mmcv["momentum_config"],
        "grad_clip": stepping.get("grad_clip"),
        "accumulate": stepping.get("cumulative_iters"),
        "workflow": mmcv.get("workflow"),
        "hooks": mmcv.get("custom_hooks"),
        "log": "1 iter",
        "checkpoint": "1000 iters",
    }
    if ["val", 1] in mmcv.get("workflow", []):
        spec["data"]["val"] = call("toys.recorded.pairs", split="val", size=val_size)
    return spec


def assert_weights(weights, expected):
    for name, values in expected.items():
        torch.testing.assert_close(
            weights[name].double(), tensor(values), rtol=1e-9, atol=1e-12
        )


def assert_trajectory(result, case):
    is_plain = result.log[0].get("mode") == "start"  # It logs no norm.
    for key in ("loss", "lr") if is_plain else ("loss", "lr", "grad_norm"):
        if case.get(key):
            assert result.column(key) == close(case[key])
    assert_weights(result.weights, case["final_weights"])


def rates_by_parameter(lab, case):
    spec = pasted(case["mmcv"], case["iters_per_epoch"])
    lab.script(spec, hooks=[call("toys.hooks.Groups")]).run(
        env={"TRACE": "trace"}, work="groups"
    )
    steps = [settings for _, settings in read_trace(lab.folder / "trace", "groups")]
    return {name: [step[name][0] for step in steps] for name in steps[0]}


@pytest.mark.mostly_slow
@pytest.mark.both_forms
@pytest.mark.parametrize(
    "name", [name for name, case in SCHEDULES.items() if not case.get("trap")]
)
def test_schedule(lab, name):
    case = SCHEDULES[name]
    spec = pasted(case["mmcv"], case["iters_per_epoch"])
    result = lab.script(spec, loss=call("torch.nn.L1Loss")).run()  # MSE would diverge.
    assert result.column("lr") == close(case["lr"])
    if case["momentum"]:
        assert result.column("momentum") == close(case["momentum"])
    if "lr_by_param" in case:
        assert rates_by_parameter(lab, case) == {
            k: close(v) for k, v in case["lr_by_param"].items()
        }


def test_a_schedule_by_epoch_is_refused_in_an_iters_run(lab):
    assert "would never apply" in lab.error(
        pasted(SCHEDULES["trap_iter_runner_lr_by_epoch"]["mmcv"])
    )


@pytest.mark.both_forms
def test_momentum_counts_iterations_in_an_iters_run(lab):
    result = lab.script(
        pasted(SCHEDULES["trap_iter_runner_momentum_default_unit"]["mmcv"])
    ).run()
    assert result.column("momentum") == close([0.9] * 5 + [0.45] * 5 + [0.225] * 10)


@pytest.mark.both_forms
def test_one_cycle_keeps_the_ratios_between_groups(lab):
    case = SCHEDULES["trap_onecycle_overrides_lr_mult"]
    rates = rates_by_parameter(lab, case)
    for name, factor in (("fc2.weight", 1), ("fc1.weight", 0.1), ("fc2.bias", 2)):
        assert rates[name] == close([factor * lr for lr in case["lr"]])


@pytest.mark.both_forms
def test_one_cycle_can_rise_in_one_step(lab):
    schedule = {"policy": "onecycle", "max_lr": 0.1, "pct_start": 0.1}
    rates = (
        lab.script(epochs=None, iters=10, lr_schedule=schedule, log="1 iter")
        .run()
        .column("lr")
    )
    assert [rates[0], rates[-1]] == close([0.1, 0.1 / 25 / 1e4])


def test_periods_that_are_too_short_fail_before_training(lab):
    schedule = {"policy": "CosineRestart", "periods": [6], "by_epoch": False}
    assert "add up to 6" in lab.error(lr_schedule=schedule, epochs=None, iters=7)
    result = lab.script(lr_schedule=schedule, log="1 iter").fail()
    assert "add up to 6, but the run has 12" in result.output and not result.records()


@pytest.mark.both_forms
@pytest.mark.parametrize("case", RECORDED["cases"], ids=lambda case: case["name"])
def test_trajectory(lab, case):
    result = lab.script(pasted(case["mmcv"])).run()
    assert_trajectory(result, case)
    if case["val"]:
        batches = list(zip(case["val"][::2], case["val"][1::2], strict=True))
        assert result.column("step", "val") == [
            first["after_train_iters"] for first, _ in batches
        ]
        assert result.column("loss", "val") == close(
            [(4 * a["loss"] + 2 * b["loss"]) / 6 for a, b in batches]
        )
    if "final_raw_weights" in case:
        saved = result.checkpoint()
        trained = saved["trained"] if lab.form == "plain" else saved["ema"]["raw"]
        assert_weights(trained, case["final_raw_weights"])


@pytest.mark.both_forms
def test_load_from_mmcv(lab):
    case = RECORDED["load_from"]
    assert_trajectory(
        lab.script(
            pasted(case["mmcv"]), load_from=str(DATA / case["checkpoint"])
        ).run(),
        case,
    )


@pytest.mark.parametrize("name", ["resume", "resume_iter"])
def test_resume_from_mmcv(lab, name):
    case = RECORDED[name]
    resume = {"from": str(DATA / case["checkpoint"]), "format": "mmcv"}
    script = lab.script(pasted(case["mmcv"]), resume=resume, checkpoint="1 iter")
    assert_trajectory(script.run(), case.get("uninterrupted", case))
    assert "finished" in script.run().output


def test_resume_in_mmcvs_own_folder_keeps_its_files(lab):
    case = RECORDED["resume"]
    lab.write("work/epoch_3.pth", (DATA / case["checkpoint"]).read_bytes())
    shutil.copy(DATA / case["checkpoint"], lab.folder / "work/epoch_2.pth")
    assert "format: mmcv" in lab.script(pasted(case["mmcv"])).fail().output
    resume = {"from": "work/epoch_2.pth", "format": "mmcv"}
    result = lab.script(pasted(case["mmcv"]), resume=resume, checkpoint="1 epoch").run()
    assert_trajectory(result, case)
    (kept,) = result.folder.glob("replaced_*/epoch_3.pth")
    assert kept.read_bytes() == (result.folder / "epoch_2.pth").read_bytes()


class Payload:
    def __reduce__(self):
        return open, ("ran", "w")


def test_mmcvs_metadata_is_read_past_and_never_run(lab, monkeypatch):
    config = type("ConfigDict", (OrderedDict,), {"__module__": "mmcv.utils.config"})
    for name in ("mmcv", "mmcv.utils", "mmcv.utils.config"):
        monkeypatch.setitem(sys.modules, name, types.SimpleNamespace(ConfigDict=config))
    case = RECORDED["resume"]
    saved = torch.load(DATA / case["checkpoint"], weights_only=True)
    saved["meta"] |= {
        "PALETTE": np.eye(3),
        "best": np.float64(0.5),
        "own": config(a=config(b=1)),
    }
    saved["meta"]["config"] = "open('ran', 'w')"
    torch.save(saved, lab.folder / "epoch_2.pth")
    script = lab.script(
        pasted(case["mmcv"]), resume={"from": "epoch_2.pth", "format": "mmcv"}
    )
    assert_trajectory(script.run(), case)
    torch.save(
        saved | {"more": Payload()}, lab.folder / "epoch_2.pth", pickle_module=pickle
    )
    assert_trajectory(script.run(work="other"), case)
    assert not (lab.folder / "ran").exists()


@pytest.mark.both_forms
@pytest.mark.parametrize(
    ("name", "fields"),
    [
        ("epoch_based", "stage mode epoch iter inner_iter"),
        ("iter_based", "stage mode iter"),
    ],
)
def test_hook_order(lab, name, fields):
    case = HOOK_ORDER[name]
    spec = pasted(case["mmcv"], case["train_batches"], val_size=8)
    lab.script(spec, hooks=[call("toys.hooks.Recorder")]).run(env={"TRACE": "trace"})
    keys = ["name", "stage", "mode", "epoch", "iter", "inner_iter"]
    calls = [
        dict(zip(keys, line, strict=True))
        for line in read_trace(lab.folder / "trace", "hook")
    ]
    assert [[c[f] for f in fields.split()] for c in calls] == [
        [c[f] for f in fields.split()] for c in case["calls"]
    ]
