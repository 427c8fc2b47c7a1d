"""A run that a release left unfinished ends where that release would have ended it."""

import json
import shutil

import pytest

from lab import ROOT, Result, assert_same

RECORDED = ROOT / "tests/data/format_1"
# The ranks, and the iteration of the newest checkpoint.
CASES = {
    "mid_window": (3, 4),
    "mid_evaluation": (1, 18),
    "hook_state": (2, 6),
    "optimizers": (2, 2),
    "stream": (2, 4),
    "fsdp": (2, 7),
    "calls": (1, 5),
    "8791dc3/lean_recipe": (2, 7),
    "8791dc3/lean_killed": (1, 9),
    "8791dc3/lean_stream": (2, 4),
    "8791dc3/full_adapter": (3, 4),
    "8791dc3/full_old_torch": (1, 10),
}


def outcome(result):
    state = result.checkpoint()
    if place := state.get("stream"):  # The release noted where it stood, and no more.
        state["stream"] = place.get("until", [place["passes"], place["read"]])[:2]
    state.get("hooks", {}).pop("on_device", None)  # The release did not note that.
    records = [
        {name: value for name, value in record.items() if "time" not in name}
        for record in result.records(None)
    ]
    notes = ("run", "history", "flags", "label_shares")
    return {k: v for k, v in state.items() if k not in notes}, records


@pytest.mark.parametrize("case", CASES)
def test_a_recorded_folder_resumes(lab, case):
    ranks, iteration = CASES[case]
    shutil.copytree(RECORDED / case / "work", lab.folder / "work", symlinks=True)
    spec = RECORDED / case / "exp.yaml"
    if case == "stream":  # the changelog's upgrade step
        upgraded = {"extends": str(spec), "data": {"split": "script"}}
        spec = lab.write("exp.yaml", json.dumps(upgraded))
    resumed = lab.render(spec).run(ranks=ranks)
    assert f"at iteration {iteration}." in resumed.output
    assert resumed.status == "finished"
    released = Result([], "", RECORDED / case / "unbroken")
    # Another processor may round differently. A stream's model is in float32.
    tolerance = 1e-3 if case.endswith("stream") else 1e-6
    assert_same(outcome(resumed), outcome(released), tolerance)
    assert (
        resumed.checkpoint()["run"]["settings"]
        == released.checkpoint()["run"]["settings"]
    )
