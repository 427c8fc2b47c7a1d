"""Every pair of options renders to clean code, and a sample of the pairs trains."""

import ast
import random
import subprocess
import sys
from collections import Counter

import black
import pytest

from lab import assert_same_run
from options import all_pairs, combine, ranks_for

ROWS = all_pairs()
SAMPLE = set(random.Random(0).sample(range(len(ROWS)), 10))
QUICK = sorted(SAMPLE)[:3]


def top_level_names(tree):
    return [
        n.name if hasattr(n, "name") else ast.unparse(n.targets[0])
        for n in tree.body
        if isinstance(n, (ast.FunctionDef, ast.ClassDef, ast.Assign))
    ]


def unused_or_doubled(text):
    tree = ast.parse(text)
    reads = {
        n.id
        for n in ast.walk(tree)
        if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Load)
    }
    counts = Counter(top_level_names(tree))
    return [name for name, count in counts.items() if count > 1 or name not in reads]


def test_a_planted_definition_is_noticed(lab):
    text = lab.script().text
    assert unused_or_doubled(f"{text}def spare(): ...\ndef seeded(): ...\n") == [
        "seeded",
        "spare",
    ]


@pytest.mark.slow
@pytest.mark.parametrize("script", ["full", "plain"])
def test_every_pair_renders_compiles_and_lints(lab, script):
    for number, row in enumerate(all_pairs(script)):
        text = lab.script(combine(row), script=script).text
        compile(text, "train.py", "exec")
        assert unused_or_doubled(text) == [], row
        if number in SAMPLE:
            assert black.format_str(text, mode=black.Mode()) == text, row
    command = [
        sys.executable,
        "-m",
        "ruff",
        "check",
        "--isolated",
        "--target-version=py310",
        "--no-cache",
        ".",
    ]
    linted = subprocess.run(
        command, cwd=lab.folder, capture_output=True, text=True, check=False
    )
    assert linted.returncode == 0, linted.stdout


@pytest.mark.mostly_slow
@pytest.mark.parametrize(
    "number",
    [
        pytest.param(n, marks=[] if n in QUICK else pytest.mark.slow)
        for n in range(len(ROWS))
    ],
)
def test_pairs_train_and_resume(lab, number):
    row = ROWS[number]
    ranks = ranks_for(row, 1 + number % 3)
    script = lab.script(combine(row))
    result = script.run(ranks=ranks, work="unbroken")
    script.run(ranks=ranks, env={"TRIP": "step 2 SIGTERM"})
    assert_same_run(result, script.run(ranks=ranks))
    assert result.status == "finished"
    assert all(weight.isfinite().all() for weight in result.weights.values())
    assert result.checkpoint()["meta"]["iter"] == result.column("step", None)[-1] > 0
