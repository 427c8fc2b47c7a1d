"""A work folder has one writer, and a run can always be stopped."""

import shutil
import signal
import time

import pytest

from lab import assert_same_run, wait_until

PAUSE = {"TRIP": "step 3 pause"}


def paused(lab, script, **options):
    job = script.start(env=PAUSE, **options)
    wait_until((lab.folder / "tripped").exists)
    return job


@pytest.mark.both_forms
def test_a_job_whose_folder_was_made_anew_writes_nothing_into_it(lab):
    old = paused(lab, lab.script(optimizer__lr=0.5))
    shutil.rmtree(old.folder)
    new = lab.script().run()
    files = {path: path.read_bytes() for path in new.folder.iterdir()}
    lab.write("go", "")
    ended = old.wait()
    assert all(ended.codes) and "was deleted or moved" in ended.output
    assert {path: path.read_bytes() for path in new.folder.iterdir()} == files


def test_a_second_ctrl_c_ends_a_stuck_run_and_shows_where(lab):
    job = paused(lab, lab.script(data__workers=1))
    job.signal(signal.SIGINT)
    wait_until(lambda: "will save and stop" in job.output.read_text())
    time.sleep(1.2)  # Sooner, it would be torchrun's repeat of the first.
    job.signal(signal.SIGINT)
    ended = job.wait()
    assert ended.codes == [128 + signal.SIGINT] and "in trip" in ended.output


def test_repeated_signals_of_a_launcher_still_let_the_run_save(lab):
    script = lab.script()
    job = paused(lab, script)
    job.signal(signal.SIGINT)
    job.signal(signal.SIGINT)
    time.sleep(1.2)
    job.signal(signal.SIGTERM)
    lab.write("go", "")
    assert job.wait().status == "stopped"
    assert_same_run(script.run(), script.run(work="unbroken"))


BROKEN_WRITER = """from torch.utils.tensorboard import SummaryWriter

from toys.models import Net


def fail(*_, **__):
    raise BrokenPipeError("The tracker's helper has gone.")


SummaryWriter.add_scalar = SummaryWriter.close = fail
"""


@pytest.mark.both_forms
def test_a_trackers_failure_costs_no_checkpoint(lab):
    lab.write("mine.py", BROKEN_WRITER)
    script = lab.script(model={"_target_": "mine.Net"}, log={"to": ["tensorboard"]})
    result = script.run()
    assert result.output.count("A tracker has failed") == 1
    assert result.status == "finished" and result.checkpoint()["meta"]["epoch"] == 2
