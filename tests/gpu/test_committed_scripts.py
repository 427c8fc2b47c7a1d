"""Each committed script that needs no files of its own trains to its end on the GPU."""

import json
import math

import pytest
from launching import DEVICE, ROOT, TORCHRUN, needs_cuda, train

pytestmark = [pytest.mark.gpu] + [needs_cuda] * (DEVICE == "cuda")
VARIANTS = {path.stem for path in (ROOT / "spec/variants").glob("[a-z]*.yaml")}
EXAMPLES = {"digits", "digits_full", "gan", "super_resolution", "cluster", "fsdp"}


def logged_losses(work):
    lines = (work / "train.log.json").read_text().splitlines()
    records = map(json.loads, lines)
    return [record["loss"] for record in records if record.get("mode") == "train"]


@pytest.mark.parametrize("name", sorted(VARIANTS - {"editing_test"} | EXAMPLES))
def test_it_trains(tmp_path, name):
    text = (ROOT / "generated" / name / "train.py").read_text()
    launcher = [*TORCHRUN, "--nproc-per-node=1"] if "torchrun" in text else []
    train(name, tmp_path, launcher=launcher)
    losses = logged_losses(tmp_path)
    assert losses
    assert all(map(math.isfinite, losses))
    assert (tmp_path / "latest.pth").exists()
