"""The `torch` key at render time, and its scripts on today's torch."""

import argparse

import numpy as np
import pytest
import torch

from lab import VAL, assert_same_run, call
from parts.old_torch.before_2_4 import load_beside_objects, load_safely


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"compile": True}, "`compile` needs torch 2.4"),
        ({"dist": "fsdp"}, "`dist: fsdp` needs torch 2.14"),
        ({"export": "onnx"}, "`export: onnx` needs torch 2.14"),
        ({"device": "mps"}, "needs torch 2.0"),
        ({"device": "cpu", "fp16": True}, "`fp16` on a CPU needs torch 2.3"),
        ({"optimizer": "Adafactor"}, "Adafactor needs torch 2.5"),
        ({"optimizer__fused": True}, "`fused` needs torch 2.4"),
        (
            {"data__batch_transform": call("torchvision.transforms.v2.MixUp")},
            "torch 2.1",
        ),
        ({"torch": "1.12"}, "starts at 1.13"),
        ({"torch": 2.1}, "in quotes"),
    ],
)
def test_what_a_version_lacks_is_refused(lab, changes, message):
    assert message in lab.error(**{"torch": "1.13"} | changes)


@pytest.mark.parametrize(
    ("changes", "version"),
    [({}, "2.4"), ({"optimizer": "Adafactor"}, "2.5"), ({"torch": "2.10"}, "2.10")],
)
def test_a_key_raises_the_default(lab, changes, version):
    text = lab.text(**changes)
    assert f'"torch>={version}"' in text and f"needs torch {version}. " in text


def test_a_torch_that_is_too_old_is_told_the_key(lab):
    machine = {"MACHINE": "toys.machines:old_torch"}
    assert "The spec's `torch`" in lab.script().fail(env=machine).output
    lab.script(torch="2.3").run(env=machine)


@pytest.mark.parametrize("version", [None, "1.13"])
def test_todays_torch_has_nothing_to_warn_of(lab, version):
    script = lab.script(
        torch=version,
        model=call("toys.models.Net", noisy=True),
        hooks=["ema", call("toys.hooks.Drifting")],
        data__val=VAL,
        eval="accuracy",
    )
    outputs = script.run(ranks=2, env={"TRIP": "step 2 SIGTERM"}).output
    result = script.run(ranks=2)
    assert_same_run(script.run(ranks=2, work="unbroken"), result)
    assert "Warning" not in outputs + result.output


def test_the_old_reader_runs_nothing_that_a_file_names(tmp_path):
    plain = {
        "weight": torch.ones(2).bfloat16(),
        "lr": 0.1,
        "kinds": {1},
        "of": torch.half,
    }
    torch.save(plain, tmp_path / "plain.pth")
    assert str(load_safely(tmp_path / "plain.pth")) == str(plain)
    torch.save(
        plain | {"args": argparse.Namespace(a=np.ones(2))}, tmp_path / "more.pth"
    )
    with pytest.raises(Exception, match="GLOBAL argparse.Namespace"):
        load_safely(tmp_path / "more.pth")
    loaded = load_beside_objects(tmp_path / "more.pth")
    assert loaded["lr"] == 0.1 and vars(loaded["args"]) == {}
