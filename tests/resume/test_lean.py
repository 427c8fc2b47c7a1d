"""Where a full script repairs, a lean one refuses, and loses nothing."""

import os
import re

import pytest
import torch

from lab import ROOT, VAL, Script, assert_same, assert_same_run

STOP = {"TRIP": "step 3 SIGTERM"}
BEST = {"data__val": VAL, "eval": {"type": "accuracy", "save_best": "top1"}}


@pytest.fixture
def form():
    return "lean"


def refuses(script, *flags):
    folder = script.lab.folder / "work"
    before = {p: p.read_bytes() for p in folder.glob("*") if p.name != "train.log"}
    output = script.fail(*flags).output
    assert "`script: full`" in output and len(output.splitlines()) == 1, output
    assert {path: path.read_bytes() for path in before} == before


def test_going_back_or_starting_over_another_run(lab):
    script = lab.script()
    script.run(work="source")
    script.run()
    refuses(script, "--resume-from", "work/epoch_1.pth")
    refuses(script, "--resume-from", "source/epoch_1.pth")


def test_a_truncated_checkpoint(lab):
    script = lab.script(epochs=3)
    script.fail(env={"TRIP": "step 14 SIGKILL"})
    os.truncate(lab.folder / "work/epoch_2.pth", 900)
    refuses(script)


def test_another_optimizer_or_other_parameters(lab):
    lab.script().run(env=STOP)
    for changes in ({"optimizer": "Adam"}, {"freeze": "body"}):
        refuses(lab.script(**changes), "--resume-from", "work/latest.pth")


def test_a_best_checkpoint_that_is_all_that_is_left(lab):
    script = lab.script(**BEST)
    for path in script.run().folder.glob("[el]*.pth"):
        path.unlink()
    refuses(script)


def test_weights_under_other_names(lab):
    weights = lab.script().run(work="source").weights
    wrapped = {f"module.{name}": value for name, value in weights.items()}
    for content in (wrapped, {"model": weights}, torch.nn.Linear(1, 1)):
        torch.save(content, lab.folder / "weights.pth")
        refuses(lab.script(), "--load-from", "weights.pth")


def test_a_sharded_run(lab):
    lab.script(dist="fsdp").run(env=STOP)
    before = sorted((lab.folder / "work").rglob("*"))
    assert "iter_3.dcp" in lab.script().fail().output
    assert sorted((lab.folder / "work").rglob("*")) == before


def test_a_lost_link_is_no_fresh_start(lab):
    script = lab.script(**BEST)
    (script.run(env={"TRIP": "step 8 SIGTERM"}).folder / "latest.pth").unlink()
    resumed = script.run()
    assert "iter_8.pth at iteration 8" in resumed.output
    assert_same_run(resumed, script.run(work="unbroken"))


def test_a_named_start_resumes_by_the_same_command(lab):
    script = lab.script(epochs=3)
    whole = script.run(work="source")
    flags = ["--resume-from", "source/epoch_1.pth"]
    script.run(*flags, env=STOP)
    resumed = script.run(*flags)
    assert "at iteration 9" in resumed.output
    assert_same(resumed.weights, whole.weights)


@pytest.mark.slow
def test_the_manuals_changes_by_hand(lab):
    text = (ROOT / "generated/digits/train.py").read_text()
    page = (ROOT / "docs/script.md").read_text()
    patches = re.findall(r"```diff\n(.*?)```", page, re.DOTALL)
    for patch in patches:
        lines = patch.splitlines(keepends=True)
        old, new = ("".join(n[1:] for n in lines if n[0] != sign) for sign in "+-")
        assert text.count(old) == 1
        text = text.replace(old, new)
    script = Script(lab.write("edited/train.py", text), lab)
    result = script.run()
    assert len(patches) == 2 and result.column("top1")[-1] > 0.9
    plain = Script(ROOT / "generated/digits/train.py", lab).run(work="plain")
    assert result.column("loss")[-1] > 10 * plain.column("loss")[-1]
