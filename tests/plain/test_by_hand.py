"""The committed scripts, changed by hand as their owners would, still train and resume."""

import re
import signal

import pytest

from lab import ROOT, Script, assert_same, wait_until

CHANGES = {
    "non_dist": {
        "lr = base * LR_GAMMA ** bisect_right(LR_STEP_EPOCHS, epoch)": "lr = base / 2**epoch",
        "values = mean_losses(history)": 'values = mean_losses(history) | {"own": 1.0}',
    },
    "dist_coco": {
        'losses["loss"].backward()': '(0.5 * losses["loss"]).backward()',
        "metrics = evaluate(model, val_set)": 'metrics = evaluate(model, val_set) | {"own": 1.0}',
    },
    "editing_iters": {
        "compute_losses(model, batch, optimizers)": "compute_losses(model, [x.flip(-1) for x in batch], optimizers)",
        '"ssim": ssim(*pair)}': '"ssim": ssim(*pair), "own": 1.0}',
    },
}


def golden(name):
    return ROOT / "generated" / name / "train.py"


def edited(lab, name, changes):
    text = golden(name).read_text()
    for old, new in changes.items():
        assert text.count(old) == 1, old
        text = text.replace(old, new)
    return Script(lab.write("edited/train.py", text), lab)


def manuals_changes():
    page = (ROOT / "docs/script.md").read_text()
    for patch in re.findall(r"```diff\n(.*?)```", page, re.DOTALL):
        lines = patch.splitlines(keepends=True)
        yield ["".join(line[1:] for line in lines if line[0] != sign) for sign in "+-"]


@pytest.mark.parametrize("page", ["README.md", "docs/script.md"])
def test_the_manual_quotes_the_script_as_it_is(page):
    text = (ROOT / page).read_text()
    blocks = re.findall(r"^```python\n(.*?)^```", text, re.MULTILINE | re.DOTALL)
    assert blocks
    assert all(block in golden("digits").read_text() for block in blocks)


@pytest.mark.slow
def test_the_manuals_changes_resume_exactly(lab):
    script = edited(lab, "digits", dict(manuals_changes()))
    unbroken = script.run(work="unbroken")
    assert unbroken.metrics["top1"] > 0.9
    assert unbroken.column("loss")[-1] > 0.5  # the least that smoothed labels allow
    assert unbroken.checkpoint()["swa"]["n_averaged"] == 10

    job = script.start()
    wait_until((job.folder / "latest.pth").exists)
    job.signal(signal.SIGKILL)
    assert job.wait().status == "running"
    assert_same(script.run().checkpoint()["swa"], unbroken.checkpoint()["swa"])


@pytest.mark.slow
@pytest.mark.parametrize("name", CHANGES)
def test_a_change_is_shown_and_then_has_its_effect(lab, name):
    before = Script(golden(name), lab).run().weights
    script = edited(lab, name, CHANGES[name])
    assert "The experiment has changed" in script.fail().output
    after = script.run("--fresh")
    assert any(record.get("own") == 1 for record in after.records(None))
    assert any(not before[key].equal(after.weights[key]) for key in before)
