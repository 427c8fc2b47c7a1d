"""State that a user adds to a script, as the manual shows it."""

import pytest

from lab import ROOT, assert_same
from manual import blocks

pytestmark = pytest.mark.both_forms
KILL = {"TRIP": "step 9 SIGKILL"}


def added_lines():
    (patch,) = blocks(ROOT / "docs/resume.md", "diff")
    return [line[1:].strip() for line in patch.splitlines() if line.startswith("+")]


def with_slope(lab, is_saved):
    building, training, entry, use = added_lines()
    script = lab.script(dist="none")
    text = script.text.replace(
        "    state = {", f"    {building}\n    {training}\n    state = {{"
    )
    if is_saved:
        text = text.replace("    state = {", f"    state = {{{entry}")
    scaled = use[use.index("slope(") : use.index(", targets")]
    assert text.count("cross_entropy(model(inputs)") == 1
    script.path.write_text(
        text.replace("cross_entropy(model(inputs)", f"cross_entropy({scaled}")
    )
    return script


def test_an_added_entry_is_trained_and_resumes_exactly(lab):
    script = with_slope(lab, is_saved=True)
    unbroken = script.run(work="unbroken").checkpoint()
    assert (unbroken["slope"]["weight"] != 0.25).any()
    script.fail(env=KILL)
    resumed = script.run().checkpoint()
    for name in ("state_dict", "slope"):
        assert_same(dict(resumed[name]), dict(unbroken[name]))


def test_a_trained_parameter_that_no_entry_holds_stops_the_run(lab):
    failed = with_slope(lab, is_saved=False).fail()
    assert "Add its module to `state`" in failed.output and not failed.checkpoints
