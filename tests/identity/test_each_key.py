"""Every key of the schema makes the experiment, but for those that are listed here."""

import ast
import json
import re

import pytest

from lab import BASE
from schema_cases import cases
from specgen.checks.experiment import load_experiment
from specgen.emit.rendering import render_files

CHANGES_NO_RESULT = re.compile(
    r"(name|script|torch|work_dir|device|gpus|export)$"
    r"|(log|checkpoint|resume|slurm)\."
    r"|data\.(workers|persistent_workers)$"
    r"|dist\.(nodes|backend|timeout|wait_timeout)$"
    r"|hook\.(checkpoint|visual|profiler|empty_cache)\."
    r"|eval\.(save_images|save_predictions)"
)
RECORDED_AS_FLAGS = ("seed", "load_from.path")


def render(spec):
    return render_files(load_experiment("exp.yaml", lambda *_: json.dumps(spec)))


def compared(files):
    """What a full script compares, with its constants and builders spelt out."""
    texts = {}
    for node in ast.parse(files["train.py"].partition("# Support code")[0]).body:
        name = node.targets[0].id if isinstance(node, ast.Assign) else None
        texts[name or getattr(node, "name", None)] = node
    tables = [each.value for each in texts["describe_experiment"].body[1:3]]
    names = {n.id for t in tables for n in ast.walk(t) if isinstance(n, ast.Name)}
    used = [texts[name] for name in sorted(names & texts.keys())]
    return list(map(ast.unparse, tables + used)), ast.unparse(texts["make_parser"])


@pytest.mark.parametrize(
    ("make", "values"),
    [
        pytest.param(make, values, id=key, marks=[pytest.mark.slow] * (number % 15 > 0))
        for number, (key, make, _, values) in enumerate(cases())
        if key != "script" and not re.search(r"(cyclic|OneCycle)\.by_epoch", key)
    ],
)
def test_a_key_counts_unless_it_changes_no_result(make, values, request):
    key = request.node.callspec.id
    second = None if values[0] == values[1] else values[1]
    one, flags = compared(render(make(values[0])))
    other, other_flags = compared(render(make(second)))
    if CHANGES_NO_RESULT.match(key):
        assert one == other
    elif key in RECORDED_AS_FLAGS:
        assert flags != other_flags
    else:
        assert one != other


@pytest.mark.parametrize(
    "feature",
    [
        {"fp16": True},
        {"fp16": {}},
        {"bf16": True},
        {"hooks": ["ema"]},
        {"hooks": ["precise_bn"]},
        {"hooks": ["set_epoch"]},
        {"compile": True},
        {"grad_clip": 1},
        {"lr_schedule": "CosineAnnealing"},
        {"dist": "fsdp"},
    ],
    ids=str,
)
def test_switching_a_feature_on_with_its_defaults_counts(feature):
    assert compared(render(BASE))[0] != compared(render(BASE | feature))[0]
