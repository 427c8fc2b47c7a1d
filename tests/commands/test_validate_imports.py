"""`validate --imports`."""

import sys
from pathlib import Path

import pytest

from projects import SPEC

MODULE = """
import pathlib
pathlib.Path("imported").touch()
LIMIT = 3

class Net:
    def __init__(self, num_classes, width=8):
        raise AssertionError("never constructed")

    @classmethod
    def pretrained(cls, name): ...

class Wide(Net):
    def __init__(self, depth=1, **options):
        super().__init__(**options)

def factory(**options):
    options.pop("widths", None)
    return Wide(**options)

def optimizer(params, lr): ...
def sampler(dataset, power=1): ...
def hook(): ...
"""
VALIDATE = ("validate", "a.yaml", "--imports")


def with_model(project, model, more=""):
    project.write("mine/nets.py", MODULE)
    text = SPEC.replace("{_target_: toys.models.Net}", model)
    project.write("a.yaml", text.replace("toys.data.Points", "builtins.list") + more)


@pytest.mark.parametrize(
    ("model", "marked", "words"),
    [
        ("{_target_: mine.net.Net}", "mine.net", ["no module `mine.net`", "`nets`?"]),
        ("{_target_: mien.nets.Net}", "mien", ["no module `mien`", "did you mean"]),
        ("{_target_: mine.nets.Nett}", "mine", ["has no `Nett`", "`Net`?"]),
        ("{_target_: mine.nets.Net.pretraind}", "mine", ["`pretrained`?"]),
        ("{_target_: mine.nets.Net, num_clases: 3}", "num_", ["`num_classes`?"]),
        ("{_target_: mine.nets.Net}", "mine", ["needs `num_classes`"]),
        (
            "{_target_: mine.nets.Net, num_classes: 3, z: 1}",
            "z:",
            ["it takes `num_classes`, `width`"],
        ),
        (
            "{_target_: mine.nets.Net, _args_: [1, 2, 3]}",
            "_args_",
            ["takes 2 positional"],
        ),
        (
            "{_target_: mine.nets.Net, _args_: [1], num_classes: 1}",
            "num_",
            ["by position"],
        ),
        ("{_target_: mine.nets.LIMIT}", "mine", ["cannot be called"]),
        ("{_target_: mine.nets.Wide, num_clases: 3}", "num_", ["`num_classes`?"]),
        ("{_target_: mine.nets.factory, num_clases: 3}", "num_", ["`num_classes`?"]),
        (
            "{_target_: torchvision.models.resnet18, num_clases: 3}",
            "num_",
            ["`num_classes`?"],
        ),
        (
            "{_target_: builtins.dict, a: [{b: {_ref_: math.py}}]}",
            "math",
            ["has no `py`"],
        ),
    ],
)
def test_a_mistake_is_found_at_its_place(project, model, marked, words):
    with_model(project, model)
    err = project.run(*VALIDATE, code=1).err
    assert err.count("error:") == 1
    assert f"a.yaml:1:{len('model: ') + model.index(marked) + 1}\n" in err
    assert all(word in err for word in words), err


@pytest.mark.parametrize(
    "model",
    [
        "{_target_: mine.nets.Net, _args_: [3], width: 4}",
        "{_target_: mine.nets.Net.pretrained, name: x}",
        "{_target_: mine.nets.factory, num_classes: 3, widths: 2, anything: 1}",
        "{_target_: builtins.dict, make: {_target_: mine.nets.Net, _partial_: true}}",
        "{_target_: builtins.dict, module: {_ref_: mine.nets}}",
    ],
)
def test_right_calls_pass_and_leave_no_trace(project, model):
    with_model(project, model)
    path = sys.path[:]
    assert project.run(*VALIDATE).out == "a.yaml: valid\n"
    assert sys.path == path
    assert "mine.nets" not in sys.modules


def test_the_scripts_own_arguments_and_keys_are_known(project):
    with_model(
        project,
        "{_target_: builtins.dict}",
        "hooks: [{_target_: mine.nets.hook, priority: LOW}]\n",
    )
    project.edit(
        "a.yaml",
        "type: SGD",
        "_target_: mine.nets.optimizer, paramwise: {bias_lr_mult: 2}",
    )
    project.edit("a.yaml", "data:", "data:\n  sampler: {_target_: mine.nets.sampler}")
    project.run(*VALIDATE)
    project.edit("a.yaml", ", lr: 0.1", "")
    assert "needs `lr`" in project.run(*VALIDATE, code=1).err


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("import absent", "No module named 'absent'"),
        ("raise SystemExit(4)", "SystemExit"),
        ("def", "SyntaxError"),
    ],
)
def test_a_module_that_fails_is_reported(project, line, cause):
    with_model(project, "{_target_: broken.Net}")
    project.write("broken.py", f"\n{line}\n")
    err = project.run(*VALIDATE, code=1).err
    assert "importing `broken` fails" in err
    assert cause in err
    assert "broken.py:2" in err or "broken.py, line 2" in err


def test_each_spec_imports_from_its_own_python_path(project):
    for name in ("a", "b"):
        project.write(f"{name}_code/net.py", f"def Net({name}): ...")
        text = SPEC.replace("toys.models.Net", f"net.Net, {name}: 1")
        project.write(f"{name}.yaml", f"{text}python_path: {name}_code\n")
    project.run("validate", "a.yaml", "b.yaml", "--imports")


def test_a_mistake_in_a_base_is_shown_there_beside_other_specs_mistakes(project):
    with_model(project, "{_target_: mine.nets.Nett}")
    project.write("b.yaml", "extends: a.yaml")
    project.write("c.yaml", SPEC + "sed: 1")
    err = project.run("validate", "b.yaml", "c.yaml", "--imports", code=1).err
    assert "a.yaml:1:19" in err
    assert "c.yaml:7:1" in err


def test_no_other_command_imports_the_users_code(project, monkeypatch):
    with_model(
        project,
        "{_target_: mine.nets.Net, num_classes: 3}",
        "lr_schedule: {_ref_: mine.nets.hook}",
    )
    monkeypatch.syspath_prepend(project.folder)
    for line in (
        "validate a.yaml",
        "render a.yaml",
        "explain a.yaml",
        "diff a.yaml a.yaml",
    ):
        project.run(*line.split())
    assert not Path("imported").exists()
    project.run(*VALIDATE)
    assert Path("imported").exists()
