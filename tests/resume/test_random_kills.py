"""Specs drawn from the option space are killed at random moments until they finish.

SPECGEN_KILLS=200 goes on drawing specs until that many kills have landed.
"""

import os
import random
import signal
import time
from collections import Counter

import pytest

from lab import Lab, Result, assert_same_result, assert_same_run, wait_until
from options import combine, draw, ranks_for
from task_specs import TASKS


def drawn_script(lab, seed, generator):
    choices = draw(seed, lab.form)
    spec, ranks = combine(choices), ranks_for(choices, generator.randint(1, 3))
    length = {"epochs": 6} if "epochs" in spec else {"iters": 33}
    return lab.script(spec, **length), ranks


def kill_until_finished(script, ranks, generator):
    kills = Counter()
    unbroken = script.run(ranks=ranks, work="unbroken")
    duration = sum(
        (record["step"] - before) * record["time"]
        for before, record in zip(
            [0, *unbroken.column("step")], unbroken.records(), strict=False
        )
    )
    while True:
        job = script.start(ranks=ranks)
        wait_until(
            lambda job=job: "Training in" in job.output.read_text()
            or not job.processes[0].is_alive()
        )
        # The window widens, so that a run with long gaps between saves still ends.
        time.sleep(generator.uniform(0, duration) * (0.25 + kills.total() / 30))
        number = generator.choice(
            [signal.SIGKILL, signal.SIGKILL, signal.SIGKILL, signal.SIGTERM]
        )
        job.signal(number, generator.choice([None, [generator.randrange(ranks)]]))
        result = job.wait()
        if result.status == "finished":
            assert_same_run(unbroken, result)
            return kills
        assert -signal.SIGKILL in result.codes or (
            result.status == "stopped" and not any(result.codes)
        ), result.output
        kills[number.name] += 1


def kill_plain_until_finished(script, ranks, generator):
    kills = Counter()

    def started(**options):
        job = script.start(ranks=ranks, **options)
        wait_until(
            lambda: "start epoch" in job.output.read_text()
            or not job.processes[0].is_alive()
        )
        return job

    job, began = started(work="unbroken"), time.monotonic()
    wait_until(
        lambda: "finished" in job.output.read_text() or not job.processes[0].is_alive()
    )
    duration, unbroken = time.monotonic() - began, job.wait()
    assert not any(unbroken.codes), unbroken.output
    while True:
        job = started()
        time.sleep(generator.uniform(0, duration) * (0.25 + kills.total() / 30))
        job.signal(
            signal.SIGKILL, generator.choice([None, [generator.randrange(ranks)]])
        )
        result = job.wait()
        if result.status == "finished":
            assert_same_result(unbroken, result)
            assert unbroken.checkpoints == result.checkpoints
            return kills
        assert -signal.SIGKILL in result.codes, result.output
        kills["SIGKILL"] += 1


KILLERS = {"plain": kill_plain_until_finished, "full": kill_until_finished}


@pytest.mark.slow
@pytest.mark.parametrize("form", ["full", "plain"])
def test_nothing_is_lost(tmp_path, form):
    wanted, kills, seed = int(os.getenv("SPECGEN_KILLS", "25")), Counter(), 0
    while kills["SIGKILL"] < wanted:
        print(f"seed {seed}: {draw(seed, form)}")
        generator = random.Random(seed)
        script, ranks = drawn_script(Lab(tmp_path / str(seed), form), seed, generator)
        kills += KILLERS[form](script, ranks, generator)
        seed += 1
    print(f"{dict(kills)} in {seed} specs")


@pytest.mark.slow
@pytest.mark.parametrize("task", TASKS)
def test_each_task_survives_kills_in_both_forms_to_the_same_result(tmp_path, task):
    results = []
    for form, kill in KILLERS.items():
        lab = Lab(tmp_path / form, form)
        script = lab.script(TASKS[task](lab), epochs=4)
        ranks = 1 + list(TASKS).index(task) % 2
        print(form, kill(script, ranks, random.Random(task)))
        results.append(Result([], "", lab.folder / "work"))
    assert_same_result(*results)
