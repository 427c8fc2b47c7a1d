"""Every pair of options renders to clean code, and a sample of the pairs trains."""

import ast
import random
import subprocess
import sys
from collections import Counter

import black
import pytest

from options import all_pairs, combine, ranks_for

ROWS = all_pairs()
SAMPLE = set(random.Random(0).sample(range(len(ROWS)), 10))


def unused_definitions(text):
    tree = ast.parse(text)
    reads = Counter(
        n.id
        for n in ast.walk(tree)
        if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Load)
    )
    names = [
        n.name if hasattr(n, "name") else ast.unparse(n.targets[0])
        for n in tree.body
        if isinstance(n, (ast.FunctionDef, ast.ClassDef, ast.Assign))
    ]
    assert len(names) == len(set(names))
    return [name for name in names if not reads[name]]


def test_every_pair_renders_compiles_and_lints(lab):
    for number, row in enumerate(ROWS):
        text = lab.script(combine(row)).text
        compile(text, "train.py", "exec")
        assert unused_definitions(text) == [], row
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


@pytest.mark.parametrize(
    "number",
    [
        pytest.param(n, marks=[] if n in SAMPLE else pytest.mark.slow)
        for n in range(len(ROWS))
    ],
)
def test_pairs_train(lab, number):
    row = ROWS[number]
    result = lab.script(combine(row)).run(ranks=ranks_for(row, 1 + number % 3))
    assert result.status == "finished"
    assert all(weight.isfinite().all() for weight in result.weights.values())
    assert result.checkpoint()["meta"]["iter"] == result.column("step")[-1] > 0
