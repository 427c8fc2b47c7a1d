"""`make goldens` refreshes what these tests compare with."""

import difflib
import json

import black
import jsonschema
import pytest
from ruamel.yaml import YAML

from lab import ROOT
from specgen.checks.experiment import load_experiment
from specgen.emit.rendering import render_files
from specgen.language.schema import root_schema
from specgen.reference import reference

ALL_SPECS = sorted((ROOT / "spec").rglob("*.yaml"))
SPECS = [path for path in ALL_SPECS if not path.name.startswith("_")]


def assert_committed(path, text):
    committed = path.read_text("utf-8") if path.exists() else ""
    difference = difflib.unified_diff(
        committed.splitlines(True), text.splitlines(True), str(path), "fresh"
    )
    if committed != text:
        pytest.fail(
            f"Run `make goldens`, and read the diff:\n{''.join(difference)}",
            pytrace=False,
        )


@pytest.mark.parametrize("path", SPECS, ids=lambda path: path.stem)
def test_the_committed_script_is_fresh(path):
    experiment = load_experiment(path)
    for name, text in render_files(experiment).items():
        assert_committed(ROOT / "generated" / experiment.name / name, text)


def test_no_golden_is_left_over():
    assert {path.name for path in (ROOT / "generated").iterdir()} == {
        load_experiment(path).name for path in SPECS
    }


def test_black_leaves_a_script_untouched():
    text = (ROOT / "generated/digits/train.py").read_text("utf-8")
    assert black.format_str(text, mode=black.Mode()) == text


def test_the_reference_follows_the_schema():
    assert_committed(ROOT / "docs/spec.md", reference())


def test_editors_accept_the_specs_and_catch_mistakes():
    jsonschema.Draft202012Validator.check_schema(root_schema())
    validator = jsonschema.Draft202012Validator(root_schema())
    for path in ALL_SPECS:
        validator.validate(
            json.loads(json.dumps(YAML(typ="safe", pure=True).load(path)))
        )
    for wrong in (
        {"epoch": 1},
        {"epochs": "many"},
        {"lr_schedule": {"policy": "step", "power": 2}},
    ):
        assert not validator.is_valid(wrong)
