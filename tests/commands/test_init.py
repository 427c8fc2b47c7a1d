"""`init`: each starter validates, renders and learns."""

import json
import re
import shlex
from pathlib import Path

import pytest
from jsonschema import Draft202012Validator
from ruamel.yaml import YAML

import specgen
from lab import Lab
from specgen.cli.commands.init import missing_packages
from specgen.starting.starters import KINDS

HAS_LEARNT = {
    "classification": lambda metrics: metrics["top1"] > 0.95,
    "detection": lambda metrics: metrics["mAP"] > 0.9,
    "segmentation": lambda metrics: metrics["mIoU"] > 0.85,
    "text": lambda metrics: metrics["perplexity"] < 10,  # Guessing bytes gives 256.
    "restoration": lambda metrics: metrics["psnr"] > 26,  # The input has 20.
    "gan": lambda metrics: max(metrics.values()) < 0.6,  # A black image has about 2.5.
}


@pytest.mark.parametrize("kind", KINDS)
def test_the_printed_commands_work(project, monkeypatch, kind):
    out = project.run("init", kind, "my project").out
    enter, render, train = map(shlex.split, out.partition("Next:\n")[2].splitlines())
    assert enter == ["cd", "my project"]
    monkeypatch.chdir("my project")
    project.run(*render[1:])
    project.run("validate", ".", "--imports")
    assert Path(train[1]).is_file()
    Lab(Path.cwd()).render(f"{kind}.yaml").run("--smoke")


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_each_starter_learns_on_two_processes(lab, kind):
    specgen.init(kind, lab.folder)
    result = lab.render(lab.folder / f"{kind}.yaml").run(ranks=2)
    assert HAS_LEARNT[kind](result.metrics), result.metrics


@pytest.mark.parametrize("kind", KINDS)
def test_an_editor_finds_the_schema_and_accepts_the_spec(project, kind):
    specgen.init(kind)
    text = Path(f"{kind}.yaml").read_text()
    named = re.match(r"# yaml-language-server: \$schema=(.+)", text)[1]
    editor = Draft202012Validator(json.loads(Path(named).read_text()))
    spec = YAML(typ="safe").load(text)
    editor.validate(spec)
    assert not editor.is_valid(spec | {"epoch": 1})


def test_the_suggested_lines_render(project):
    specgen.init("classification")
    spec = Path("classification.yaml")
    text, count = re.subn(r"(?m)^# (fp16|accumulate|hooks):", r"\1:", spec.read_text())
    spec.write_text(text)
    assert count == 3
    assert "autocast" in specgen.render(spec)["train.py"]


def test_nothing_is_overwritten(project):
    project.write(".gitignore", "mine")
    project.run("init", "gan")
    project.run_untouched("init", "gan", code=0)
    assert Path(".gitignore").read_text() == "mine"
    assert "`model.py`" in project.run_untouched("init", "detection").err
    assert "cannot write" in project.run_untouched("init", "gan", "model.py").err


def test_a_package_that_is_not_installed_is_named(lab):
    script = lab.text().replace('"numpy"', '"numpy", "no-such-package>=2"', 1)
    assert missing_packages(script) == ["no-such-package>=2"]
