"""`render --merge`: an edit is never lost, and success is never reported falsely."""

import errno
import os
import random
import re
import shutil
import signal
import sys
from functools import cache
from pathlib import Path

import pytest

import specgen
from projects import SPEC, commit, shell
from specgen.output import batch, transaction

SCRIPT, PATCH = Path("generated/a/train.py"), Path("generated/a/edits.patch")
RENDER = ("render", "specs")
MERGE, CHECK = (*RENDER, "--merge"), (*RENDER, "--check")
PLAIN = SPEC + "script: plain\n"
STEP = "            loss.backward()\n"
MINE = "            loss = 2 * loss  # mine: größer\n"


@pytest.fixture
def edited(project):
    project.write("specs/a.yaml", PLAIN)
    project.run(*RENDER)
    project.edit(SCRIPT, STEP, MINE + STEP)
    return project


def expected():
    return specgen.render("specs/a.yaml")["train.py"].replace(STEP, MINE + STEP)


def change_lr(project, old=0.1, new=0.2):
    project.edit("specs/a.yaml", f"lr: {old}", f"lr: {new}")


def forget(own_cache):
    shutil.rmtree(own_cache / "specgen", ignore_errors=True)


def test_edits_are_recorded_and_then_kept_without_the_flag(edited):
    assert "`--merge` keeps the edits" in edited.run_untouched(*RENDER).err
    change_lr(edited)
    assert f"merged {SCRIPT}" in edited.run(*MERGE).out
    assert SCRIPT.read_text() == expected()
    assert re.findall(r"(?m)^[-+] .*\n", PATCH.read_text()) == [f"+{MINE}"]
    edited.run_untouched(*CHECK, code=0)
    edited.run_untouched(*RENDER, code=0)

    change_lr(edited, 0.2, 0.3)
    stale = edited.run_untouched(*CHECK).out
    assert "stale" in stale and "\n+LR = 0.3" in stale and "mine" not in stale
    edited.run(*RENDER)
    assert SCRIPT.read_text() == expected()
    assert sorted(os.listdir(SCRIPT.parent)) == [
        "edits.patch",
        "manifest.json",
        "train.py",
    ]


def test_further_edits_need_the_flag_and_undone_ones_leave_no_patch(edited):
    edited.run(*MERGE)
    edited.edit(SCRIPT, "2 * loss", "3 * loss")
    assert "not the render plus edits.patch" in edited.run_untouched(*CHECK).out
    assert "edits that edits.patch lacks" in edited.run_untouched(*RENDER).err
    edited.run(*MERGE)
    assert "3 * loss" in PATCH.read_text()
    edited.edit(SCRIPT, MINE.replace("2", "3"), "")
    edited.run(*MERGE)
    assert not PATCH.exists()


def test_a_deleted_script_comes_back_and_force_drops_the_edits(edited):
    edited.run(*MERGE)
    SCRIPT.unlink()
    change_lr(edited)
    edited.run(*RENDER)
    assert SCRIPT.read_text() == expected()
    edited.run_untouched(*MERGE, "--force", code=2)
    edited.run(*RENDER, "--force")
    assert Path(f"{SCRIPT}.bak").read_text() == expected()
    assert not PATCH.exists() and "mine" not in SCRIPT.read_text()


def test_a_conflict_is_marked_and_nothing_takes_the_file_until_it_is_resolved(edited):
    edited.run(*MERGE)
    edited.write("specs/a.yaml", PLAIN + "accumulate: 2\n")
    sweep = ("sweep", "specs", "--python", sys.executable)
    assert "conflict with its new render" in edited.run_untouched(*sweep).err
    assert f"conflict {SCRIPT}" in edited.run(*RENDER, code=1).out
    assert f"conflicted {SCRIPT}" in edited.run_untouched(*CHECK).out
    for command in (RENDER, MERGE, sweep):
        assert "conflict markers" in edited.run_untouched(*command).err
    markers = r"(?s)<{7} your edits\n(.*?)={7}\n(.*?)>{7} new render\n"
    resolved, count = re.subn(markers, lambda m: MINE + m[2], SCRIPT.read_text())
    assert count == 1
    edited.write(SCRIPT, resolved)
    edited.run(*MERGE)
    edited.run(*CHECK)
    assert SCRIPT.read_text() == resolved and "/ window" in resolved


def test_a_clean_merge_that_breaks_the_script_is_a_conflict(edited):
    edited.edit(SCRIPT, "def build_model", "PASSES = EPOCHS\n\n\ndef build_model")
    edited.edit("specs/a.yaml", "epochs: 2", "iters: 2")
    edited.edit(SCRIPT, MINE, "")
    edited.run(*MERGE, code=1)
    assert "no longer defines EPOCHS" in SCRIPT.read_text()
    assert "conflicted" in edited.run(*CHECK, code=1).out


def test_without_the_earlier_render_it_refuses(edited, own_cache):
    forget(own_cache)
    change_lr(edited)
    assert "cannot be found" in edited.run_untouched(*MERGE).err


@pytest.mark.parametrize("committed", ["the render", "the edit", "the patch"])
@pytest.mark.parametrize("crlf", ["true", "false"])
def test_a_shallow_clone_merges(edited, own_cache, monkeypatch, committed, crlf):
    if committed == "the render":
        edited.edit(SCRIPT, MINE, "")
    elif committed == "the patch":
        edited.run(*MERGE)
    commit(edited.folder)
    clone = ("clone", "--depth=1", f"--config=core.autocrlf={crlf}")
    shell("git", *clone, edited.folder.as_uri(), "clone")
    monkeypatch.chdir("clone")
    edited.folder /= "clone"
    forget(own_cache)
    if committed == "the patch":
        edited.run_untouched(*CHECK, code=0)
    text = expected().replace(MINE, MINE + MINE)
    SCRIPT.write_text(text, newline="\r\n" if crlf == "true" else "\n")
    change_lr(edited)
    edited.run(*MERGE)
    assert SCRIPT.read_text() == expected().replace(MINE, MINE + MINE)
    assert (b"\r\n" in SCRIPT.read_bytes()) == (crlf == "true")
    edited.run(*CHECK)


def test_an_upgrade_merges_from_the_patch_alone(edited, own_cache, monkeypatch):
    edited.run(*MERGE)
    PATCH.write_text(re.sub(r"(?m) +$", "", PATCH.read_text()))  # as a hook trims it
    edited.run(*CHECK)
    forget(own_cache)
    usual, older = batch.render_files, SCRIPT.read_text()
    monkeypatch.setattr(
        batch, "render_files", lambda e: {"train.py": f"# New\n{usual(e)['train.py']}"}
    )
    edited.run(*RENDER)
    assert SCRIPT.read_text() == f"# New\n{older}"


def test_the_job_file_is_merged_and_diff_shows_the_edits(project):
    job = Path("generated/a/train.sbatch")
    project.write("specs/a.yaml", SPEC + "slurm: {time: 5}\n")
    project.run(*RENDER)
    commit(project.folder)
    project.edit(job, "export OMP", "module load cuda\nexport OMP")
    project.edit(SCRIPT, "def build_model", "# mine\ndef build_model")
    project.edit("specs/a.yaml", "time: 5", "time: 7")
    project.run(*MERGE)
    fresh = specgen.render("specs/a.yaml")["train.sbatch"]
    assert job.read_text() == fresh.replace(
        "export OMP", "module load cuda\nexport OMP"
    )
    shown = project.run("diff", "HEAD:specs", "specs").out
    assert "\n+module load cuda\n" in shown and "\n+# mine\n" in shown
    project.write("specs/a.yaml")
    assert "refusing to remove" in project.run_untouched(*MERGE).err


def with_fault(command, number, fault):
    """The status of a process whose `number`th change to a file meets the fault."""
    from specgen.cli import main

    if child := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    usual, changes = transaction.change, []

    def change(*arguments):
        changes.append(arguments)
        if len(changes) == number and fault == "full disk":
            raise OSError(errno.ENOSPC, "No space left on device")
        result = usual(*arguments)
        if len(changes) == number:
            os.kill(os.getpid(), signal.SIGKILL)
        return result

    transaction.change = change
    try:
        os._exit(main(list(command)))
    finally:
        os._exit(99)


CHANGES = ["", "seed: 4\n", "grad_clip: 1\n", "hooks: [ema]\n", "accumulate: 2\n"]


@cache
def render_of(change, render):
    return render("specs/a.yaml")["train.py"]


@pytest.mark.mostly_slow
@pytest.mark.parametrize("seed", range(12))
def test_edits_survive_any_changes_kills_and_full_disks(project, own_cache, seed):
    """Each edit is a numbered line, so a script less those lines must be the render."""
    draw, marks = random.Random(seed), []
    project.write("specs/a.yaml", PLAIN)
    project.run(*RENDER)
    for _ in range(6):
        lines = SCRIPT.read_text().splitlines(keepends=True)
        marks.append(f"# edit {len(marks)}\n")
        lines.insert(draw.randrange(60, 180), marks[-1])
        SCRIPT.write_text("".join(lines), newline=draw.choice(["\n", "\r\n"]))
        for _ in range(draw.randint(0, 2)):
            project.write("specs/a.yaml", PLAIN + draw.choice(CHANGES))
            fault, before = draw.choice(["kill", "full disk"]), project.snapshot()
            status = with_fault(MERGE, draw.randint(1, 5), fault)
            assert status in (0, 1, -signal.SIGKILL)
            assert all(mark in SCRIPT.read_text() for mark in marks)
            if status == 1 and "<<<<<<<" not in SCRIPT.read_text():
                assert project.snapshot() == before
            if draw.random() < 0.5:
                marks.append(f"# edit {len(marks)}\n")
                SCRIPT.write_text(SCRIPT.read_text() + marks[-1])
        change = draw.choice(CHANGES)
        project.write("specs/a.yaml", PLAIN + change)
        while with_fault(MERGE, 0, None) == 1:
            assert specgen.check("specs", "generated")
            resolve(marks)
        found = SCRIPT.read_text()
        assert sorted(re.findall(r"# edit \d+\n", found)) == sorted(marks)
        assert re.sub(r"# edit \d+\n", "", found) == render_of(change, specgen.render)
        assert not specgen.check("specs", "generated")
        assert not (SCRIPT.parent / ".rendering.json").exists()


def resolve(marks):
    def keep_both(conflict):
        return "".join(mark for mark in marks if mark in conflict[1]) + conflict[2]

    markers = r"(?s)<{7} your edits\n(.*?)={7}\n(.*?)>{7} new render\n"
    text, count = re.subn(markers, keep_both, SCRIPT.read_text())
    assert count
    SCRIPT.write_text(text)


@pytest.mark.parametrize("has_cache", [True, False])
@pytest.mark.parametrize(
    "change", ["grad_clip: 1\n", "grad_clip: 1\naccumulate: 2\n", "log: 7 iters\n"]
)
def test_a_script_that_is_put_back_does_not_undo_the_spec(
    edited, own_cache, has_cache, change
):
    edited.run(*MERGE)
    commit(edited.folder)
    earlier = SCRIPT.read_text()
    edited.write("specs/a.yaml", PLAIN + change)
    specgen.render_into("specs", "generated")
    carried = SCRIPT.read_text()
    if not has_cache:
        forget(own_cache)
    edited.write(SCRIPT, earlier)
    edited.run(*MERGE, code=1)
    assert SCRIPT.read_text().endswith(carried) and MINE in carried
    assert "conflicted" in edited.run(*CHECK, code=1).out


def test_a_conflict_may_be_resolved_in_ones_own_favour_or_begun_again(edited):
    edited.edit(SCRIPT, "LR = 0.1", "LR = 0.5")
    edited.run(*MERGE)
    mine = SCRIPT.read_text()
    change_lr(edited)
    edited.run(*RENDER, code=1)
    marked = SCRIPT.read_text()
    SCRIPT.unlink()
    edited.run(*RENDER, code=1)
    assert SCRIPT.read_text() == marked
    edited.write(SCRIPT, re.sub(r"(?m)^[<>]{7} .*\n", "", marked))
    assert "conflict markers" in edited.run_untouched(*MERGE).err
    edited.write(SCRIPT, mine)
    edited.run(*MERGE)
    edited.run(*CHECK)
    assert SCRIPT.read_text() == mine


@pytest.mark.parametrize("name", ["edits.patch", "manifest.json"])
def test_markers_in_a_record_fail_the_check_until_a_render_mends_it(edited, name):
    edited.run(*MERGE)
    path = SCRIPT.with_name(name)
    sound = path.read_text()
    edited.write(path, f"<<<<<<< HEAD\n{sound}=======\n>>>>>>> other\n")
    assert "conflict markers" in edited.run_untouched(*CHECK).out
    edited.run(*MERGE)
    assert path.read_text() == sound


def test_the_edits_follow_a_spec_and_a_folder_that_are_renamed(edited):
    edited.run(*MERGE)
    Path("specs/a.yaml").rename("specs/b.yaml")
    assert "rename this folder" in edited.run_untouched(*CHECK).out
    SCRIPT.parent.rename("generated/b")
    edited.run(*RENDER)
    assert MINE in Path("generated/b/train.py").read_text()
