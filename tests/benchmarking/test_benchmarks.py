"""The benchmarks run, at sizes too small to mean anything. No time is judged here."""

import subprocess
import sys

import pytest
import torch
from torchvision.models import resnet50

from benchmarks.resnet import ResNet50
from benchmarks.tables import CONTROL, in_rounds, print_table
from lab import ROOT, environment

SMALL = {
    "steps": "--only sgd --turns 1 --no-peers",
    "pipelines": "--only short --epochs 1 --no-peers",
    "rendering": "--specs 2",
    "opening": "--rows 400 --files 20",
    "recomputing": "--blocks 2 --tokens 16",
    "results": "--runs 10",
    "sharding": "--layers 2 --ranks 1",
    "scoring": "--images 50",
    "gpu": "--device cpu --batch 2 --side 32 --workers 0 --turn 1",
}


@pytest.mark.slow
@pytest.mark.parametrize("name", SMALL)
def test_a_benchmark_reports_specgen_and_a_control(name):
    command = [sys.executable, "-m", f"benchmarks.{name}", "--rounds=1"]
    output = subprocess.check_output(
        [*command, *SMALL[name].split()], cwd=ROOT, env=environment(), text=True
    )
    assert "| specgen" in output and f"| {CONTROL} |" in output


def test_ratios_are_taken_within_a_round(capsys):
    base, other = iter([1.0, 10.0, 2.0]), iter([3.0, 20.0, 2.0])
    readings = in_rounds({"base": base.__next__, "other": other.__next__}, 3)
    print_table("Work", "Seconds", readings)
    assert "| other | 3 | 2.000 | 1 to 3 |" in capsys.readouterr().out


def test_the_resnet_is_torchvisions():
    own, reference = ResNet50(), resnet50()
    weights = zip(own.state_dict(), reference.state_dict().values(), strict=True)
    own.load_state_dict(dict(weights))
    images = torch.randn(2, 3, 64, 64)
    torch.testing.assert_close(own(images), reference(images))
