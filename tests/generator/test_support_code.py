"""The runtime as the linker sees it, and names that must not pass unnoticed."""

import dataclasses
import re
import shutil
from types import SimpleNamespace

import pytest
from jinja2 import UndefinedError

from lab import ROOT
from specgen.emit import library
from specgen.emit.settling import specialized
from specgen.emit.templating import templates
from specgen.plan import make_plan
from specgen.plan.code import Code
from specgen.plan.plain.shape import Shape
from specgen.plan.slots import Slots
from specgen.plan.switches import Switches

RUNTIME = ROOT / "templates/runtime"
SOURCES = [*RUNTIME.rglob("*.py"), *(ROOT / "templates").rglob("*.j2")]


def names_after(owner, paths=SOURCES):
    pattern = rf"(?<![\w`]){owner}\.(\w+)"
    return {name for path in paths for name in re.findall(pattern, path.read_text())}


def test_every_folder_has_its_place_in_a_script():
    found = (ROOT / "templates").glob("*/*/__init__.py")
    folders = {"/".join(path.parts[-3:-1]) for path in found}
    assert folders == set(library.FOLDERS)


def test_the_plan_has_every_switch_and_just_the_slots_that_are_used():
    plain = [path for path in SOURCES if path.parent.name == "plain"]
    assert names_after("has", plain) <= set(dir(Shape)) | {"spec"}
    assert names_after("has", set(SOURCES) - set(plain)) <= set(dir(Switches)) | {
        "spec"
    }
    assert names_after("spec") == {field.name for field in dataclasses.fields(Slots)}


def test_the_shared_parts_are_whole():
    parts = list((ROOT / "templates/parts").rglob("*.py"))
    assert len(parts) > 20
    for owner in ("has", "spec", "args", "world"):
        assert names_after(owner, parts) == set()


def test_a_name_that_is_defined_twice_fails(tmp_path, monkeypatch):
    shutil.copytree(ROOT / "templates", tmp_path, dirs_exist_ok=True)
    (tmp_path / "runtime/guards/again.py").write_text("def seeded(): ...\n")
    monkeypatch.setattr(library, "asset_dir", lambda _: tmp_path)
    monkeypatch.setattr(library, "modules_in", library.modules_in.__wrapped__)
    with pytest.raises(LookupError, match="defines `seeded` twice"):
        library.definitions.__wrapped__()


def test_a_misspelt_name_fails(lab):
    experiment = lab.load(lab.spec())
    plan = make_plan(experiment)
    for key in ("epoch", "data.batchsize", "dist.timout"):
        with pytest.raises(KeyError, match=key):
            Code(experiment.spec).value(key)
    for text in ("{% if has.emma %}{% endif %}", "{{ data.wrokers }}"):
        with pytest.raises(UndefinedError):
            templates().from_string(text).render(vars(plan))
    with pytest.raises(AttributeError):
        specialized("x = 1 if has.emma else 2", plan.has, plan.spec)
    with pytest.raises(LookupError, match="planned no `keep`"):
        specialized("x = spec.keep", plan.has, plan.spec)


SWITCHED = """\
def f():
    if has.a:
        # é stays
        x = 1
    elif has.b:
        x = spec.size if not has.a else 0
    elif world.rank == 0:
        x = "spec.size"
    try:
        g((1 if has.b else 2) * x)
    except OSError:
        if has.a:
            h()
        else:
            raise"""


@pytest.mark.parametrize(
    ("on", "expected"),
    [
        ("a", "# é stays|x = 1|try:|    g(2 * x)|except OSError:|    h()"),
        ("b", "x = SIZE|g(1 * x)"),
        ("distributed", 'if world.rank == 0:|    x = "spec.size"|g(2 * x)'),
        ("none", 'x = "spec.size"|g(2 * x)'),
    ],
)
def test_settling_leaves_the_branch_that_applies(on, expected):
    has = SimpleNamespace(**{name: name == on for name in ("a", "b", "distributed")})
    lines = specialized(SWITCHED, has, SimpleNamespace(size="SIZE")).splitlines()
    assert [line[4:] for line in lines[1:]] == expected.split("|")


@pytest.mark.both_forms
def test_a_script_that_only_tests_holds_nothing_of_training(lab):
    text = lab.render(ROOT / "spec/variants/editing_test.yaml").text
    assert "def evaluate(" in text
    of_training = ("class Stop", "class Run:", "class Progress", "class Checkpoints")
    for name in (*of_training, "Optimizer"):
        assert name not in text
