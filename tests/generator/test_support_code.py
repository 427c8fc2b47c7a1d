"""The support code as the linker sees it, and names that must not pass unnoticed."""

import ast
import re
import shutil

import pytest
from jinja2 import UndefinedError

from lab import ROOT, VAL, call
from specgen.basis.code import Code
from specgen.basis.switches import Switches
from specgen.basis.torch_versions import NEWEST, OLDEST
from specgen.emit import library
from specgen.emit.templating import templates
from specgen.plan import make_plan
from specgen.plan.plain.shape import Shape

TEMPLATES = ROOT / "templates"


def global_names(path):
    """Those that a module reads, and neither defines nor imports."""
    return library.free_names(path.read_text())


def test_every_folder_has_its_place_in_a_script():
    found = [
        path.parent.relative_to(TEMPLATES) for path in TEMPLATES.rglob("__init__.py")
    ]
    folders = {path.as_posix() for path in found if len(path.parts) > 1}
    assert folders == {*library.FOLDERS, library.OLD_TORCH}


def test_the_plan_has_every_switch_that_a_template_asks_for():
    for form, switches in (("plain", Shape), ("full", Switches)):
        text = "".join(path.read_text() for path in (TEMPLATES / form).rglob("*.j2"))
        assert set(re.findall(r"\bhas\.(\w+)", text)) <= {*dir(switches), "spec"}


def test_the_support_code_knows_nothing_of_a_script():
    paths = [*TEMPLATES.glob("parts/**/*.py"), *TEMPLATES.glob("runtime/**/*.py")]
    assert len(paths) > 80
    assert {path.name: global_names(path) for path in paths if global_names(path)} == {}


@pytest.mark.parametrize("name", ["detr", "fsdp", "timm_recipe", "cluster", "bccd"])
def test_a_script_holds_each_definition_as_it_stands(name):
    text = (ROOT / "generated" / name / "train.py").read_text()
    support = library.definitions(library.FOLDERS, NEWEST)
    is_plain = "# Support code" not in text
    if is_plain:
        support = library.definitions(library.SHARED_FOLDERS, NEWEST)
    held = {getattr(node, "name", "") for node in ast.parse(text).body} & support.keys()
    assert len(held) > 20
    assert [name for name in held if support[name].text not in text] == []


def test_what_stands_in_for_an_old_torch_has_a_newer_twin():
    newer = library.definitions(library.FOLDERS, NEWEST).keys()
    imported = library.known_imports(library.FOLDERS).keys()
    older = library.definitions(library.FOLDERS, OLDEST)
    helpers = {
        name for each in older.values() for name in library.free_names(each.text)
    }
    assert older.keys() - newer - imported - helpers == set()


def test_a_name_that_is_defined_twice_fails(tmp_path, monkeypatch):
    shutil.copytree(TEMPLATES, tmp_path, dirs_exist_ok=True)
    (tmp_path / "runtime/features/again.py").write_text("def reseed(): ...\n")
    monkeypatch.setattr(library, "asset_dir", lambda _: tmp_path)
    monkeypatch.setattr(library, "modules_in", library.modules_in.__wrapped__)
    with pytest.raises(LookupError, match="defines `reseed` twice"):
        library.definitions.__wrapped__(library.FOLDERS, NEWEST)


def test_a_misspelt_name_fails(lab):
    experiment = lab.load(lab.spec())
    plan = make_plan(experiment)
    for key in ("epoch", "data.batchsize", "dist.timout"):
        with pytest.raises(KeyError, match=key):
            Code(experiment.spec).value(key)
    for text in ("{% if has.emma %}{% endif %}", "{{ data.wrokers }}"):
        with pytest.raises(UndefinedError):
            templates().from_string(text).render(vars(plan))


@pytest.mark.both_forms
@pytest.mark.parametrize("length", [{}, {"epochs": None, "iters": 5}])
def test_no_name_of_the_users_steers_what_a_script_holds(lab, length):
    def held(stem, argument):
        text = lab.text(
            model=call(f"mine.{stem}Net"),
            loss=call(f"mine.{stem}"),
            data__train=call(f"mine.{stem}Data", **{argument: True}),
            data__val=VAL | {"transform": call(f"mine.{stem}Step")},
            eval=["coco", "loss"],
            **length,
        )
        return [
            node.name for node in ast.parse(text).body if hasattr(node, "name")
        ], text

    usual, text = held("Usual", "option")
    assert "class Cursor" not in text
    for stem in ("Upstream", "Iterable", "RetinaNet", "Fcos", "Normalize", "FocalLoss"):
        assert held(stem, "streaming")[0] == usual


@pytest.mark.both_forms
def test_a_script_that_only_tests_holds_nothing_of_training(lab):
    text = lab.render(ROOT / "spec/variants/editing_test.yaml").text
    assert "def evaluate(" in text
    for name in ("class History", "class Progress", "class Checkpoints", "Optimizer"):
        assert name not in text


def test_a_name_is_imported_from_one_place_in_all_support_code():
    """A script has one list of imports."""
    sources = {}
    for path in sorted(ROOT.glob("templates/[pr]*/**/*.py")):
        for node in ast.parse(path.read_text()).body:
            is_outside = isinstance(
                node, ast.ImportFrom
            ) and not node.module.startswith(("parts", "runtime"))
            for alias in node.names if is_outside else ():
                sources.setdefault(alias.asname or alias.name, set()).add(node.module)
    assert len(sources) > 50
    assert {
        name: found for name, found in sources.items() if found - {min(found)}
    } == {}
