"""`diff`: two specs, two folders, and revisions in git."""

import os

import pytest

import specgen
from projects import SPEC, commit
from specgen.review import summaries

OLD_BASE, BASE = "HEAD:specs/_base.yaml", "specs/_base.yaml"


@pytest.fixture
def repository(project):
    project.write(BASE, SPEC.replace("epochs: 2\n", ""))
    project.write("specs/a.yaml", "extends: _base.yaml\nepochs: 1\n")
    project.write("specs/sub/b.yaml", "extends: ../a.yaml\nepochs: 5\n")
    project.write("specs/own_lr.yaml", "extends: a.yaml\noptimizer: {lr: 0.5}\n")
    project.write("specs/alone.yaml")
    project.write("compose.yaml", "services: {web: {extends: [}}")
    commit(project.folder)
    project.edit(BASE, "lr: 0.1", "lr: 0.2")
    return project


def test_settings_come_first_and_then_the_code(project):
    project.write("a.yaml")
    project.write("b.yaml", "extends: a.yaml\nfp16: true\noptimizer: {lr: 1e-2}")
    settings, code = project.run_untouched(
        "diff", "a.yaml", "b.yaml", code=0
    ).out.split("\n\n", 1)
    assert settings.splitlines() == [
        "Settings, a.yaml -> b.yaml",
        "  optimizer.lr  0.1 -> 0.01",
        "  fp16.enabled  (not set) -> true",
    ]
    assert code.startswith("--- a/a/train.py\n+++ b/b/train.py\n")
    assert "\n-LR = 0.1\n+LR = 0.01\n" in code
    assert "autocast" in code


def test_another_spelling_is_no_difference(project):
    project.write("a.yaml", SPEC + "dist: none\nseed: 0")
    project.write("x:y/a.yaml", SPEC.replace("0.1", "1e-1") + "dist: {mode: none}")
    assert project.run("diff", "a.yaml", "x:y/a.yaml").out == "No differences.\n"


def test_a_revision_brings_its_own_bases(repository):
    out = repository.run("diff", "HEAD:specs/a.yaml", "specs/a.yaml").out
    assert "optimizer.lr  0.1 -> 0.2" in out
    assert "touches 2 experiments of the 3 that it is a base of: a, b." in out
    commit(repository.folder)
    comparison = specgen.diff("main~1:specs/sub/b.yaml", "main:specs/sub/b.yaml")
    ((setting,),) = [change.settings for change in comparison.experiments]
    assert (setting.key, setting.before, setting.after) == (
        "optimizer.lr",
        "0.1",
        "0.2",
    )


def test_markdown_says_what_a_changed_base_touches(repository):
    out = repository.run("diff", OLD_BASE, BASE, "--format", "markdown").out
    assert out.startswith("### 2 of 3 experiments changed\n")
    assert f"The change to `{BASE}` touches 2 experiments of the 3" in out
    assert "\n| `optimizer.lr` | `0.1` | `0.2` | `a`, `b` |\n" in out
    assert "<summary><code>b/train.py</code>: +1 -1</summary>\n\n```diff\n" in out


def test_folders_pair_their_specs(repository):
    os.rename("specs/alone.yaml", "specs/new.yaml")
    out = repository.run("diff", "HEAD:specs", "specs", "--format=markdown").out
    assert out.startswith("### 4 of 5 experiments changed\n")
    assert "Added: `new`.\n\nRemoved: `alone`." in out
    assert "touches 2 experiments" in out
    assert "added specs/new.yaml" in repository.run("diff", "HEAD:specs", "specs/").out


def test_markdown_stays_short_enough_to_post(repository, monkeypatch):
    monkeypatch.setattr(summaries, "CODE_BUDGET", 400)
    out = repository.run("diff", OLD_BASE, BASE, "--format=markdown").out
    assert out.count("<details>") == 1
    assert out.endswith("Left out for length: the changes to 1 file.\n")


def test_the_users_text_cannot_break_the_markdown(project):
    project.write("a.yaml")
    project.write("b.yaml", "extends: a.yaml\nmodel: {note: 'x|y ``` z'}")
    out = project.run("diff", "a.yaml", "b.yaml", "--format=markdown").out
    assert '| ```` "x\\|y ``` z" ```` |' in out
    assert "\n````diff\n" in out


def test_paths_in_a_revision_are_read_as_git_reads_them(repository):
    os.chdir("specs")
    for old in ("HEAD:./a.yaml", "HEAD:specs/a.yaml"):
        assert "0.1 -> 0.2" in repository.run("diff", old, "a.yaml").out
    assert (
        "`HEAD:./a.yaml`?"
        in repository.run("diff", "HEAD:a.yaml", "a.yaml", code=1).err
    )


def test_a_revision_with_bom_crlf_and_a_link_reads_like_the_disk(project):
    project.write("ü ber.yaml", "\ufeff" + SPEC.replace("\n", "\r\n"))
    os.symlink("ü ber.yaml", "_base.yaml")
    project.write("a.yaml", "extends: _base.yaml")
    commit(project.folder)
    assert project.run("diff", "HEAD:a.yaml", "a.yaml").out == "No differences.\n"


@pytest.mark.parametrize(
    ("side", "words"),
    [
        ("nope:specs/a.yaml", "no revision `nope`"),
        ("HEAD:specs/z.yaml", "`HEAD` has no `specs/z.yaml`"),
        ("HEAD:compose.yaml", "--> HEAD:compose.yaml:1:"),
        ("specs/z.yaml", "cannot read `specs/z.yaml`"),
        ("specs", "is a folder"),
    ],
)
def test_a_bad_side_is_named(repository, side, words):
    assert words in repository.run("diff", side, "specs/a.yaml", code=1).err


def test_a_change_that_breaks_an_heir_is_an_error(repository):
    repository.edit(BASE, "lr: 0.2", "lr: 0.2, momentun: 0.9")
    assert "momentun" in repository.run("diff", OLD_BASE, BASE, code=1).err


def test_a_revision_needs_a_repository(project, monkeypatch):
    monkeypatch.setenv("GIT_CEILING_DIRECTORIES", str(project.folder.parent))
    project.write("a.yaml")
    assert "error: git: " in project.run("diff", "HEAD:a.yaml", "a.yaml", code=1).err
