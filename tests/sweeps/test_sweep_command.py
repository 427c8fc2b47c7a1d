"""What `specgen sweep` starts, when and where. A stand-in takes the place of Python."""

import json
import os
import re
import shlex
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest
from sweep_support import make_run

import specgen
from lab import PATIENCE, wait_until
from projects import SPEC, SPECGEN, clean_environment
from specgen.sweeps.processes import last_words

TAGGED = SPEC.replace("Net}", 'Net, tag: "${tag}"}') + "vars: {tag: a}\n"
COMMAND = ["sweep", "exp.yaml", "--python", "./python"]


@pytest.fixture(autouse=True)
def stand_in(project, monkeypatch):
    words = [sys.executable, "-S", str(Path(__file__).with_name("stand_in.py"))]
    project.write("python", f'#!/bin/sh\nexec {shlex.join(words)} "$@"\n').chmod(0o755)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    yield
    project.write("go", "")  # Whatever still waits, ends.


@pytest.fixture
def launch(project):
    commands = []

    def start(*options, **env):
        output = Path(f"output_{len(commands)}.txt")
        with output.open("w") as file:
            command = subprocess.Popen(
                [*SPECGEN, *COMMAND, *options],
                env=clean_environment(**env),
                stdout=file,
                stderr=file,
            )
        command.printed = output.read_text
        commands.append(command)
        return command

    yield start
    for command in commands:
        command.kill()
        command.wait()


def write_spec(project, *tags, more=""):
    project.write("exp.yaml", f"{TAGGED}{more}sweep: {json.dumps({'tag': tags})}\n")


def starts(key="tag"):
    with suppress(FileNotFoundError):
        lines = Path("starts.jsonl").read_text().splitlines()
        return [json.loads(line)[key] for line in lines]
    return []


def test_a_failure_stops_no_other_run_and_only_what_is_left_is_started(project):
    write_spec(project, "raise", "a $(b)", "die", "quit")
    shown = project.run(*COMMAND, code=1).out
    assert starts() == ["raise", "a $(b)", "die", "quit"]
    assert "[2/4] finished work_dirs/exp/tag=a_b_@" in shown
    counts, raised, died, left = shown.splitlines()[-4:]
    assert counts == "4 runs: 1 finished, 3 failed"
    assert raised == "failed work_dirs/exp/tag=raise: ValueError: planted fault"
    assert "tag=die: it was ended by signal 9" in died
    assert "tag=quit: it ended without saying that" in left
    assert "failed" in Path("work_dirs/exp/tag=die/status.json").read_text()
    assert "Traceback" in Path("work_dirs/exp/tag=raise/sweep.out").read_text()

    project.write("mended", "")
    write_spec(project, "new", "raise", "a $(b)", "die", "quit")
    assert "5 runs: 5 finished (1 already had)" in project.run(*COMMAND).out
    assert starts()[4:] == ["new", "raise", "die", "quit"]


@pytest.mark.parametrize(
    ("output", "reason"),
    [
        ("2030-01-01 10:00:00 train epoch 1\nloss is nan.\n", "^loss is nan.$"),
        ("chatter\n".join(map(str, range(99))) + "\nloss is nan.\n", " loss is nan.$"),
        ('Traceback \n  File "a"\n    b()\nOSError: ' + "x" * 999, "^OSError: x+...$"),
    ],
    ids=["message", "message after prints", "long exception"],
)
def test_the_reason_for_a_failure(output, reason):
    assert re.search(reason, last_words(output))


def test_a_finished_run_of_another_spec_does_not_pass_for_this_one(project):
    write_spec(project, "a", "b", "c")
    make_run("work_dirs/exp/tag=c", {}, "stopped", tag="c", seed=8)
    make_run("work_dirs/exp/tag=a", {}, tag="a", seed=7)
    make_run("work_dirs/exp/tag=b", {}, tag="b")
    reply = project.run(*COMMAND, code=1)
    assert "tag=a: It holds a finished run with seed=7, not 0." in reply.out
    assert "tag=c (its last start had seed=8, not 0)" in reply.out
    assert starts() == ["b", "c"]  # The script judges a run of another version of it.


def test_no_run_starts_under_a_script_that_has_changed(project):
    write_spec(project, "edit", "b")
    first, second = specgen.sweep("exp.yaml", python="./python")
    assert (first.state, first.values) == ("finished", {"tag": "edit"})
    assert (second.state, starts()) == ("failed", ["edit"])
    assert "has changed since this command began" in second.remark


def test_each_run_has_gpus_and_a_port_of_its_own(project, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6,7,8")
    write_spec(project, "hold 1", "hold 2", "third", more="gpus: 2\n")
    news = []

    def listen(report):
        news.append(report.state)
        if news == ["started", "started"]:
            wait_until(lambda: len(starts()) == 2)
            project.write("go", "")

    specgen.sweep("exp.yaml", python="./python", on_change=listen)
    assert news[:3] == ["started", "started", "finished"]
    assert sorted(starts("gpus")[:2]) == ["4,5", "6,7"]
    first, second, _ = starts("argv")
    assert first[:3] == ["-m", "torch.distributed.run", "--nproc_per_node=2"]
    assert first[4].startswith("--master_port=") and first[4] != second[4]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("visible", "jobs", "at_once"),
    [("", None, 1), ("", 2, 2), ("0,1,2", 2, 2), ("0", 3, 1), ("0,0", None, 2)],
)
def test_how_many_run_at_once(project, monkeypatch, visible, jobs, at_once):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    write_spec(project, "a", "b", "c")
    news = []
    specgen.sweep("exp.yaml", jobs=jobs, python="./python", on_change=news.append)
    assert [report.state for report in news].index("finished") == at_once


@pytest.mark.slow
def test_refusals(project, monkeypatch):
    write_spec(project, "a", more="dist: {nodes: 2}\n")
    assert "runs on one machine" in project.run_untouched(*COMMAND).err
    write_spec(project, "a", more="gpus: 2\nwork_dir: same\n")
    reply = project.run_untouched("sweep", "exp.yaml", "--python", "./absent")
    assert "there is no program `./absent`" in reply.err
    project.write("twin.yaml", Path("exp.yaml").read_text())
    reply = project.run("sweep", "twin.yaml", *COMMAND[1:], code=1)
    assert "would share `same/tag=a`" in reply.err
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    assert "`gpus: 2`, and 1 can be seen" in project.run(*COMMAND, code=1).out
    assert starts() == []


@pytest.mark.slow
def test_a_spec_without_a_sweep_is_one_run(project):
    project.write("exp.yaml", TAGGED)
    project.run(*COMMAND)
    assert starts("argv") == [["generated/exp/train.py", "--work-dir=work_dirs/exp"]]


@pytest.mark.slow
def test_two_commands_share_the_runs_and_none_is_started_twice(project, launch):
    write_spec(project, "hold 1", "hold 2", "c", "d")
    commands = [launch(), launch()]
    wait_until(lambda: len(starts()) == 2)
    project.write("go", "")
    for command in commands:
        assert command.wait(PATIENCE) == 0, command.printed()
        assert "4 runs: 4 finished" in command.printed()
    assert sorted(starts()) == ["c", "d", "hold 1", "hold 2"]


@pytest.mark.slow
def test_a_run_that_outlives_its_command_is_waited_for(project, launch):
    write_spec(project, "hold", "b")
    killed = launch()
    wait_until(starts)
    killed.kill()
    killed.wait()
    command = launch()
    wait_until(lambda: "finished work_dirs/exp/tag=b" in command.printed())
    assert "waiting work_dirs/exp/tag=hold" in command.printed()
    project.write("go", "")
    assert (command.wait(PATIENCE), starts()) == (0, ["hold", "b"])


@pytest.mark.slow
def test_a_signal_reaches_every_run_and_a_later_ctrl_c_kills(project, launch):
    write_spec(project, "hold", "hold deaf", "c")
    command = launch("--jobs=2")
    wait_until(lambda: len(starts()) == 2)
    command.terminate()
    wait_until(lambda: "stop" in Path("work_dirs/exp/tag=hold/status.json").read_text())
    wait_until(lambda: command.printed().count("] saving") == 2)
    assert command.poll() is None
    wait_until(lambda: command.poll() is not None or command.send_signal(signal.SIGINT))
    assert "3 runs: 2 stopped, 1 not started" in command.printed()
    for pid in starts("pid"):
        with pytest.raises(ProcessLookupError):
            os.kill(pid, 0)
