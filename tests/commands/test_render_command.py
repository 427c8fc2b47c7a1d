"""`render`: drift, hand edits, orphans, and all or nothing."""

import errno
import json
import os
import shutil
import signal
from pathlib import Path

import pytest

import specgen
from projects import SPEC, SPECGEN, shell

SCRIPT, MANIFEST = Path("out/a/train.py"), Path("out/a/manifest.json")
RENDER = ("render", "specs", "-o", "out")
CHECK = (*RENDER, "--check")


@pytest.fixture
def rendered(project):
    project.write("specs/a.yaml")
    project.write("specs/b.yaml")
    project.run(*RENDER)
    return project


def test_a_second_render_touches_nothing(rendered):
    stamps = [path.stat().st_mtime_ns for path in (SCRIPT, MANIFEST)]
    assert f"unchanged {SCRIPT}" in rendered.run(*RENDER).out
    assert [path.stat().st_mtime_ns for path in (SCRIPT, MANIFEST)] == stamps
    assert rendered.run_untouched(*CHECK, code=0).out == "out is up to date\n"


def test_check_tells_the_four_kinds_of_drift_apart(rendered):
    rendered.write("specs/gone.yaml")
    rendered.run(*RENDER)
    os.remove("specs/gone.yaml")
    rendered.edit("specs/a.yaml", "lr: 0.1", "lr: 0.2")
    rendered.edit("out/b/train.py", "EPOCHS = 2", "EPOCHS = 3")
    rendered.write("specs/new.yaml")

    out = rendered.run_untouched(*CHECK).out
    states = {"a": "stale", "b": "edited", "new": "missing", "gone": "orphaned"}
    for name, state in states.items():
        assert f"{state} out/{name}/train.py: " in out
    assert "\n-LR = 0.1\n+LR = 0.2\n" in out
    assert "\n-EPOCHS = 3\n+EPOCHS = 2\n" in out
    drifts = specgen.check("specs", "out")
    assert {d.path.parent.name: d.state.value for d in drifts} == states


def test_check_makes_no_output_folder(project):
    project.write("specs/a.yaml")
    assert "missing" in project.run_untouched(*CHECK).out


def test_a_hand_edit_stops_all_writing(rendered):
    rendered.edit("specs/a.yaml", "lr: 0.1", "lr: 0.2")
    rendered.edit("out/b/train.py", "EPOCHS = 2", "EPOCHS = 3")
    err = rendered.run_untouched(*RENDER).err
    assert "refusing to overwrite `out/b/train.py`: it was changed by hand" in err


def test_force_keeps_every_backup_byte_for_byte(rendered):
    fresh, edits = SCRIPT.read_bytes(), [b"first\r\n\xff", b"second"]
    for edit in edits:
        SCRIPT.write_bytes(edit)
        assert ".bak" in rendered.run(*RENDER, "--force").out
    assert SCRIPT.read_bytes() == fresh
    backups = [Path("out/a/train.py.bak"), Path("out/a/train.py.2.bak")]
    assert [backup.read_bytes() for backup in backups] == edits


def test_a_stale_script_is_replaced_and_keeps_its_mode(rendered):
    SCRIPT.chmod(0o755)
    rendered.edit("specs/a.yaml", "lr: 0.1", "lr: 0.2")
    rendered.run(*RENDER, "--force")
    assert "LR = 0.2" in SCRIPT.read_text()
    assert SCRIPT.stat().st_mode & 0o777 == 0o755
    assert sorted(os.listdir("out/a")) == ["manifest.json", "train.py"]


def test_a_script_without_a_record_is_not_ours(project):
    project.write("specs/a.yaml")
    project.write(SCRIPT, "print('mine')")
    assert "no record" in project.run_untouched(*RENDER).err
    assert "No newline at end of file" in project.run_untouched(*CHECK).out


def test_a_checkout_with_crlf_is_no_edit(rendered):
    for path in (SCRIPT, MANIFEST, Path("specs/a.yaml")):
        path.write_bytes(path.read_bytes().replace(b"\n", b"\r\n"))
    rendered.run_untouched(*CHECK, code=0)
    rendered.run_untouched(*RENDER, code=0)
    rendered.edit("specs/a.yaml", "lr: 0.1", "lr: 0.2")
    (drift,) = specgen.check("specs", "out")
    assert drift.state is specgen.State.STALE
    assert drift.patch.count("\n+") == 2  # the header, and one line


@pytest.mark.parametrize("damage", ["<<<<<<< HEAD\n{", "[]", '{"files": 3}'])
def test_a_damaged_manifest_is_repaired(rendered, damage):
    whole = MANIFEST.read_text()
    MANIFEST.write_text(damage)
    rendered.run_untouched(*CHECK, code=0)
    rendered.run(*RENDER)
    assert MANIFEST.read_text() == whole


def test_the_manifest_names_the_version_that_last_changed_the_output(rendered):
    record = json.loads(MANIFEST.read_text())
    MANIFEST.write_text(json.dumps(record | {"specgen": "0.0.1"}))
    rendered.edit("specs/a.yaml", "epochs: 2", "epochs: 2  # a remark")
    rendered.run_untouched(*RENDER, code=0)
    rendered.edit("specs/a.yaml", "epochs: 2", "epochs: 3")
    rendered.run(*RENDER)
    assert json.loads(MANIFEST.read_text())["specgen"] == record["specgen"]


def test_a_manifest_of_a_newer_format_is_refused(rendered):
    rendered.edit(MANIFEST, '"format": 1', '"format": 2')
    assert "newer specgen" in rendered.run_untouched(*RENDER).err


def test_a_file_that_is_no_longer_rendered_goes_unless_edited(project):
    batch = Path("out/a/train.sbatch")
    project.write("specs/a.yaml", SPEC + "slurm: gpu\n")
    project.run(*RENDER)
    whole = batch.read_text()
    project.write("specs/a.yaml")
    batch.write_text(whole + "# mine\n")
    assert f"refusing to remove `{batch}`" in project.run_untouched(*RENDER).err
    batch.write_text(whole)
    assert f"orphaned {batch}" in project.run_untouched(*CHECK).out
    assert f"removed {batch}" in project.run(*RENDER).out
    assert not batch.exists()


def test_prune_removes_only_unedited_orphans(rendered):
    for name in ("plain", "edited", "shared"):
        rendered.write(f"specs/{name}.yaml")
    rendered.run(*RENDER)
    for name in ("plain", "edited", "shared"):
        os.remove(f"specs/{name}.yaml")
    rendered.edit("out/edited/train.py", "EPOCHS = 2", "EPOCHS = 3")
    rendered.write("out/shared/notes.txt", "mine")
    rendered.write("out/site/manifest.json", '{"files": {}}')
    assert "kept out/plain/train.py" in rendered.run_untouched(*RENDER, code=0).out

    # b.yaml is not named, but it still exists.
    reply = rendered.run(
        "render", "specs/a.yaml", "-o", "out", "--prune", "--force", code=1
    )
    assert "kept out/edited/train.py" in reply.out
    assert sorted(os.listdir("out")) == ["a", "b", "edited", "shared", "site"]
    assert os.listdir("out/shared") == ["notes.txt"]
    assert "EPOCHS = 3" in Path("out/edited/train.py").read_text()


def test_a_renamed_experiment_leaves_an_orphan(rendered):
    rendered.write("specs/a.yaml", SPEC + "name: c\n")
    assert "has the name `c` now" in rendered.run_untouched(*CHECK).out
    rendered.run(*RENDER, "--prune")
    assert sorted(os.listdir("out")) == ["b", "c"]


def test_prune_stays_inside_the_folder(rendered):
    shutil.copy(SCRIPT, "copy.py")
    rendered.edit(MANIFEST, '"train.py"', '"../../copy.py"')
    os.remove("specs/a.yaml")
    rendered.run_untouched(*RENDER, "--prune", code=0)


def test_a_moved_spec_keeps_its_script(rendered):
    os.renames("specs/a.yaml", "specs/sub/a.yaml")
    rendered.run(*RENDER)
    rendered.run("render", "specs/b.yaml", "-o", "out", "--prune")
    assert SCRIPT.exists()


@pytest.mark.parametrize("second", ["sub/a.yaml", "A.yml"])
def test_two_specs_of_one_name_are_refused(rendered, second):
    rendered.write(f"specs/{second}")
    err = rendered.run_untouched(*RENDER, "--force").err
    assert "same name" in err
    assert "specs/a.yaml" in err
    assert f"specs/{second}" in err


def test_two_specs_of_one_name_are_refused_one_after_the_other(rendered):
    rendered.write("other/a.yaml", SPEC + "seed: 1\n")
    other = ("render", "other/a.yaml", "-o", "out")
    assert "it comes from `specs/a.yaml`" in rendered.run_untouched(*other).err
    assert f"taken {SCRIPT}" in rendered.run_untouched(*other, "--check").out
    rendered.write("specs/a.yaml", SPEC + "name: c\n")
    rendered.run(*other)
    assert '"--seed", type=int, default=1,' in SCRIPT.read_text()


def test_a_folder_stands_for_its_specs(project):
    project.write("a.yaml")
    project.write("sub/b.YML")
    for skipped in ("_base.yaml", ".c.yaml", "_old/d.yaml", "out/e.yaml", "f.txt"):
        project.write(skipped, "not: a spec")
    project.run("render", ".", project.folder / "a.yaml", "-o", "out")
    assert sorted(os.listdir("out")) == ["a", "b", "e.yaml"]
    os.mkdir("empty")
    assert "no spec below `empty`" in project.run_untouched("render", "empty").err


def test_bad_specs_are_all_reported_and_nothing_is_written(project):
    project.write("specs/a.yaml")
    project.write("specs/b.yaml", SPEC + "sed: 1\n")
    project.write("specs/c.yaml", SPEC + "gpu: 1\n")
    err = project.run_untouched(*RENDER).err
    assert "specs/b.yaml:7:1" in err
    assert "specs/c.yaml:7:1" in err


@pytest.mark.parametrize(
    "failure", [OSError(errno.ENOSPC, "full"), KeyboardInterrupt()]
)
def test_a_failure_at_any_write_leaves_everything_as_it_was(
    rendered, monkeypatch, failure
):
    rendered.write("specs/new.yaml")
    rendered.edit("specs/a.yaml", "lr: 0.1", "lr: 0.2")
    rendered.write(SCRIPT, "mine")
    os.remove("specs/b.yaml")
    write_bytes, written = Path.write_bytes, []

    def failing(path, content):
        written.append(path)
        if len(written) == doomed:
            write_bytes(path, content[:3])
            raise failure
        return write_bytes(path, content)

    monkeypatch.setattr(Path, "write_bytes", failing)
    code = 1 if isinstance(failure, OSError) else 128 + signal.SIGINT
    for doomed in range(1, 6):  # a backup, two scripts and two manifests
        written.clear()
        rendered.run_untouched(*RENDER, "--force", "--prune", code=code)
        assert len(written) == doomed


def test_a_file_in_place_of_a_folder_is_named(rendered):
    rendered.edit("specs/a.yaml", "lr: 0.1", "lr: 0.2")
    rendered.write("specs/c.yaml")
    rendered.write("out/c", "a file")
    assert "out/c" in rendered.run_untouched(*RENDER).err


def test_several_processes_write_what_one_does(project):
    for number in range(17):
        project.write(f"specs/e{number}.yaml", SPEC + f"seed: {number}\n")
    shell(*SPECGEN, *RENDER, "--jobs", 2)
    project.run_untouched(*RENDER, "--jobs", 1, code=0)
    for number in (5, 16):
        project.write(f"specs/e{number}.yaml", SPEC + "sed: 1\n")
    assert shell(*SPECGEN, *RENDER, "-j2", code=1).count("did you mean `seed`") == 2


def test_folder_locale_and_hash_seed_change_nothing(project):
    ascii_only = {"LC_ALL": "C", "PYTHONCOERCECLOCALE": 0, "PYTHONUTF8": 0}
    for home in ("one", "two/deeper"):
        project.write(f"{home}/specs/_bäse.yaml")
        project.write(f"{home}/specs/übung.yaml", "extends: _bäse.yaml")
        project.write(f"{home}/specs/b.yaml", SPEC + "name: 实验\n")
    shell(*SPECGEN, *RENDER, cwd="one", LC_ALL="C.UTF-8", PYTHONHASHSEED=1)
    far = project.folder / "two/deeper"
    out = shell(
        *SPECGEN,
        "render",
        far / "specs",
        "-o",
        "two/deeper/out",
        PYTHONHASHSEED=2,
        **ascii_only,
    )
    assert "实验" in out
    files = project.snapshot()
    first = {
        k.removeprefix("one/"): v for k, v in files.items() if k.startswith("one/")
    }
    assert "out/übung/manifest.json" in first
    assert first == {name: files[f"two/deeper/{name}"] for name in first}
