"""The runtime as the linker sees it."""

import subprocess
import sys

import pytest

from lab import ROOT
from specgen.emit.imports import import_lines
from specgen.emit.library import SECTIONS, definitions, known_imports
from specgen.emit.link import join_definitions


def test_each_module_stands_in_one_section():
    modules = [path.stem for path in (ROOT / "templates/runtime").glob("[!_]*.py")]
    assert sorted(" ".join(SECTIONS.values()).split()) == sorted(modules)


@pytest.mark.parametrize("one_process", [False, True])
def test_no_definition_needs_a_later_one(one_process):
    support = join_definitions(list(definitions(one_process).values()))
    linted = subprocess.run(
        [sys.executable, "-m", "ruff", "check", "--isolated", "--select=F821", "-"],
        input=f"{import_lines(known_imports().values())}\n{support}\n",
        capture_output=True,
        text=True,
        check=False,
    )
    assert linted.returncode == 0, linted.stdout


def test_a_script_that_only_tests_holds_nothing_of_training():
    text = (ROOT / "generated/editing_test/train.py").read_text()
    assert "# --- Evaluation ---" in text
    for name in ("class Stop", "class Run:", "class Progress", "Optimizer"):
        assert name not in text
