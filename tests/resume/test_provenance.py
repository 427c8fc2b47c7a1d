"""runs.jsonl: which command and code made a run."""

import json
import subprocess

import torch

from lab import VAL, call

STOP = {"TRIP": "step 3 SIGTERM"}


def starts(folder):
    return list(map(json.loads, (folder / "runs.jsonl").read_text().splitlines()))


def git(lab, *words):
    author = ["-c", "user.name=Test", "-c", "user.email=test@example.com"]
    command = ["git", *author, *words]
    return subprocess.check_output(command, cwd=lab.folder, text=True).strip()


def commit(lab, text):
    git(lab, "init", "--quiet")
    git(lab, "add", lab.write("notes.txt", text).name)
    git(lab, "commit", "--quiet", "--message", "Change the notes")
    return git(lab, "rev-parse", "HEAD")


def test_each_start_adds_one_line_and_no_variable_of_the_environment(lab):
    variables = {"lr": 0.1, "note": "two\nlines"}
    script = lab.script(
        vars=variables,
        optimizer__lr="${lr}",
        checkpoint={"meta": {"note": "${note}"}},
        data__val=VAL,
        eval="loss",
    )
    script.run("--lr", 0.2, ranks=2, env=STOP | {"TOKEN": "kept-secret"})
    script.fail("--lr", 0.3)
    script.run("--lr", 0.2, ranks=2)
    script.run("--lr", 0.2)
    folder = script.run("--test", "work/latest.pth").folder
    first, second, third = starts(folder)
    assert first["command"] == script.argv(["--lr", 0.2], "work")
    expected = variables | {"lr": 0.2, "seed": 0, "load_from": None}
    assert expected.items() <= first["flags"].items()
    assert (first["commit"], first["dirty"]) == (None, None)
    assert (first["torch"], first["world_size"]) == (torch.__version__, 2)
    assert 0 == first["iteration"] < second["iteration"] < third["iteration"]
    assert [start["finished"] for start in (first, second, third)] == [0, 0, 1]
    assert "kept-secret" not in (folder / "runs.jsonl").read_text()
    (tested,) = starts(folder / "test")
    assert tested["flags"]["test"] == "work/latest.pth"


def test_the_commit_and_what_is_not_committed(lab):
    lab.write("mine.py", "from toys.models import Net\n")
    script = lab.script(model=call("mine.Net"))
    git(lab, "init", "--quiet")
    git(lab, "add", "mine.py")
    commits = [commit(lab, "first\n")]
    assert "WARNING" not in script.run(env=STOP).output
    commits.append(commit(lab, "second\n"))
    lab.write("notes.txt", "No run reads this.\n")
    edited = lab.write("mine.py", "from toys.models import Net  # a remark\n")
    result = script.run()
    found = starts(result.folder)
    assert [(s["commit"], s["dirty"]) for s in found] == list(zip(commits, [0, 1]))
    warning = "The run was under commit {}, and continues under {}."
    assert warning.format(*commits) in result.output
    assert "notes.txt" not in (result.folder / found[1]["diff"]).read_text()
    git(lab, "checkout", "mine.py")
    git(lab, "apply", result.folder / found[1]["diff"])
    assert "a remark" in edited.read_text()


def test_another_torch_is_warned_of(lab):
    script = lab.script()
    (start,) = starts(script.run(env=STOP).folder)
    lab.write("work/runs.jsonl", json.dumps(start | {"torch": "2.4.1"}))
    warning = f"under torch 2.4.1, and continues under {torch.__version__}."
    assert warning in script.run().output


def test_a_run_needs_neither_git_nor_a_whole_record(lab):
    script = lab.script()
    commit(lab, "first\n")
    script.run(env=STOP)
    record = lab.write("work/runs.jsonl", '{"command": ["tra')
    assert script.run(env={"PATH": ""}).status == "finished"
    assert json.loads(record.read_text().splitlines()[1])["commit"] is None
