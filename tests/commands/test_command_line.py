"""Help, exit status, colour, and the Python API's names."""

import json
import os
import pty
import shlex
import subprocess
import sys
from contextlib import suppress
from importlib.metadata import version

import pytest

import specgen
from lab import ROOT
from projects import SPEC, SPECGEN, clean_environment, shell
from specgen.cli import COMMANDS, make_parser


@pytest.mark.parametrize("command", [[], *([name] for name in COMMANDS)])
def test_help_has_examples_that_parse(project, command):
    lines = project.run(*command, "--help").out.splitlines()
    examples = [line for line in lines if line.startswith("  specgen ")]
    assert examples
    for example in examples:
        make_parser().parse_args(
            shlex.split(example.split(" > ")[0], comments=True)[1:]
        )


def test_version(project):
    assert project.run("--version").out == f"specgen {version('torch-specgen')}\n"


@pytest.mark.parametrize(
    "line",
    [
        "",
        "rendre",
        "render",
        "render a --check --force",
        "init vae",
        "explain a --processes 0",
    ],
)
def test_a_wrong_command_line_exits_with_2(project, line):
    assert "usage: specgen" in project.run_untouched(*line.split(), code=2).err


def test_schema_prints_the_schema(project):
    expected = json.loads((ROOT / "spec/schema.json").read_text("utf-8"))
    assert json.loads(project.run("schema").out) == expected


def on_terminal(*argv, **env):
    ours, theirs = pty.openpty()
    process = subprocess.Popen(
        [*SPECGEN, *argv],
        stdout=theirs,
        stderr=theirs,
        env=clean_environment(TERM="xterm", **env),
    )
    os.close(theirs)
    shown = b""
    with suppress(OSError):  # how Linux says that the other end has closed
        while chunk := os.read(ours, 4096):
            shown += chunk
    os.close(ours)
    process.wait()
    return shown.decode()


def test_colour_on_a_terminal_only(project):
    project.write("a.yaml", SPEC + "sed: 1\n")
    assert "\033[1;31merror:\033[0m unknown key" in on_terminal("validate", "a.yaml")
    assert on_terminal("validate", "a.yaml", NO_COLOR=1).startswith(
        "error: unknown key"
    )
    assert "\033" not in project.run("validate", "a.yaml", code=1).err


def test_a_closed_pipe_is_no_traceback():
    reading, writing = os.pipe()
    os.close(reading)
    done = subprocess.run(
        [*SPECGEN, "schema"], stdout=writing, stderr=subprocess.PIPE, check=False
    )
    os.close(writing)
    assert done.stderr == b""


def test_imports_come_late_and_no_module_hides_a_function(project):
    project.write("a.yaml")
    program = """
import sys, specgen, specgen.cli
specgen.cli.make_parser()
assert not {"black", "jinja2", "jsonschema", "mmengine"} & set(sys.modules)
import specgen.checks.validation, specgen.output.write
assert all(callable(getattr(specgen, name)) for name in specgen.__all__)
specgen.render("a.yaml"), specgen.explain("a.yaml")
assert not {"torch", "numpy", "matplotlib", "toys"} & set(sys.modules)
"""
    shell(sys.executable, "-c", program)


def test_the_api_renders_what_the_command_writes(project):
    path = project.write("a.yaml")
    files = specgen.render(path)
    assert os.listdir() == ["a.yaml"]
    (outcome,) = specgen.render_into([path], "out")
    assert (outcome.action, outcome.path.read_text()) == ("wrote", files["train.py"])
    assert specgen.validate(path) == [path]
    assert specgen.check(path, "out") == []
    project.write("a.yaml", SPEC + "sed: 1\n")
    with pytest.raises(specgen.SpecError) as raised:
        specgen.render(path)
    assert [problem.place.line for problem in raised.value.problems] == [7]
