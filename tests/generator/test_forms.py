"""The two forms of a script: how long they are, and how they differ."""

import ast
import difflib
import re
import statistics

import pytest

from lab import BASE, ROOT, VAL, changed
from specgen.emit.library import definitions

VARIANTS = [path.stem for path in (ROOT / "spec/variants").glob("[a-z]*.yaml")]
EXAMPLES = [path.stem for path in (ROOT / "spec/examples").glob("[a-z]*.yaml")]
FULL = [path.stem for path in (ROOT / "spec/full").glob("*.yaml")]
USUAL_RECIPE = changed(
    BASE,
    {
        "script": "lean",
        "data__val": VAL,
        "data__workers": 4,
        "optimizer": {"type": "AdamW", "lr": 0.001, "weight_decay": 0.05},
        "lr_schedule": {"policy": "CosineAnnealing", "by_epoch": False},
        "lr_schedule__warmup": "linear",
        "lr_schedule__warmup_iters": 100,
        "bf16": True,
        "accumulate": 2,
        "grad_clip": 1,
        "hooks": ["ema"],
        "eval": {"type": "accuracy", "save_best": "top1"},
        "checkpoint__keep": 2,
    },
)


def golden(name):
    return (ROOT / "generated" / name / "train.py").read_text("utf-8")


def top_level(text):
    nodes = ast.parse(text).body
    return {node.name: node for node in nodes if hasattr(node, "name")}


def test_no_script_outgrows_the_size_that_the_manual_gives(lab):
    lines = {name: golden(name).count("\n") for name in VARIANTS + EXAMPLES + FULL}
    train = top_level(golden("digits"))["train"]
    measured = {
        "`digits`": lines["digits"],
        "Its `train()`": train.end_lineno - train.lineno + 1,
        "The median of the 19 variants": statistics.median(map(lines.get, VARIANTS)),
        "A usual recipe": lab.text(USUAL_RECIPE).count("\n"),
        "The longest example or variant": max(map(lines.get, VARIANTS + EXAMPLES)),
        "`digits` in the full form": lines["digits_full"],
    }
    page = (ROOT / "docs/script.md").read_text()
    for subject, size in measured.items():
        (stated,) = re.findall(
            rf"^\| {re.escape(subject)}(?::[^|]*)? \| ([\d,]+) \|", page, re.MULTILINE
        )
        assert size <= int(stated.replace(",", "")), subject


@pytest.mark.parametrize("name", VARIANTS + EXAMPLES)
def test_the_examples_and_variants_are_lean(name):
    assert "# --- Guards" not in golden(name)


def test_the_full_goldens_hold_every_guard():
    guards = {d.name for d in definitions().values() if d.heading.startswith("Guards")}
    held = {name for full in FULL for name in top_level(golden(full))}
    assert guards <= held


def test_a_full_script_has_every_function_of_the_lean_one_and_the_same_loop():
    lean, full = top_level(golden("digits")), top_level(golden("digits_full"))
    # Where `full` searches and repairs, `lean` has these.
    assert lean.keys() - full.keys() == {"iteration_of", "refuse_to_overwrite"}
    lines = [ast.unparse(script["train"]).splitlines() for script in (lean, full)]
    removed, added = (line for line in difflib.ndiff(*lines) if line[0] in "+-")
    assert removed[1:].replace("len(", "count_samples(") == added[1:]


def test_the_manual_quotes_the_script_as_it_is():
    for page in ("README.md", "docs/script.md"):
        text = (ROOT / page).read_text()
        blocks = re.findall(r"^```python\n(.*?)^```", text, re.MULTILINE | re.DOTALL)
        assert blocks and all(block in golden("digits") for block in blocks), page
