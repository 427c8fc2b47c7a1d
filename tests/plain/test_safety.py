"""A plain script resumes exactly or refuses, says why, and loses nothing."""

import os
import shutil
import signal

import pytest
import torch

from lab import (
    BASE,
    VAL,
    Script,
    assert_same,
    assert_same_result,
    call,
    changed,
    wait_until,
)
from options import ADAM
from toys.faults import read_trace

SPEC = changed(
    BASE,
    {
        "script": "plain",
        "model": call("toys.models.Net", noisy=True),
        "data__train": call("toys.data.Points", noisy=True),
        "data__val": VAL,
        "optimizer": ADAM,
        "epochs": 3,
        "eval": "accuracy",
    },
)
BEST = {"eval": {"type": "loss", "save_best": "loss"}}
IN_EPOCH_2 = {"TRIP": "step 8 SIGKILL"}
OWN_MODEL = """\
from toys.models import Net


def build():
    return Net(width=8)
"""


def files_of(folder):
    paths = (path for path in folder.rglob("*") if path.is_file())
    return {path: path.read_bytes() for path in paths if path.name != ".lock"}


def refusal(script, *flags, **options):
    """Its message. It must leave the work folder as it was."""
    before = files_of(script.lab.folder / "work")
    output = script.fail(*flags, **options).output
    assert "Traceback" not in output
    assert files_of(script.lab.folder / "work") == before
    return output


def edited(script, old, new):
    assert script.text.count(old) == 1
    path = script.lab.new_file("edited").with_suffix(".py")
    path.write_text(script.text.replace(old, new))
    return Script(path, script.lab)


def test_a_run_leaves_just_its_own_files(lab):
    script = lab.script(SPEC, **BEST)
    result = script.run()
    script.run("--test", "work/best.pth")
    names = {str(path.relative_to(result.folder)) for path in files_of(result.folder)}
    own = {"latest.pth", "best.pth", "train.log.json", "metrics.json"}
    assert names == own | {"test/metrics.json", "test/flags.json"}
    assert result.test_metrics["loss"] == min(result.column("loss", "val"))
    assert "minutes left" in result.output
    assert "finished epoch 3  step 18/18" in result.output.splitlines()[-1]


def test_a_finished_run_says_so_and_trains_nothing(lab):
    script = lab.script(SPEC)
    checkpoint = (script.run().folder / "latest.pth").read_bytes()
    again = script.run(env={"TRIP": "step 1 raise"})
    assert "finished" in again.output
    assert (again.folder / "latest.pth").read_bytes() == checkpoint


@pytest.mark.parametrize("name", ["SIGTERM", "SIGINT"])
def test_a_signal_ends_the_run_and_the_log_is_only_added_to(lab, name):
    script = lab.script(SPEC, log="1 iter")
    ended = script.fail(env={"TRIP": f"step 9 {name}"})
    log = (ended.folder / "train.log.json").read_bytes()
    resumed = script.run()
    assert (resumed.folder / "train.log.json").read_bytes().startswith(log)
    assert resumed.column("step") == [*range(1, 9), *range(7, 19)]
    assert_same_result(resumed, script.run(work="unbroken"))


@pytest.mark.mostly_slow
@pytest.mark.parametrize("keep", [None, 1])
def test_a_kill_at_each_step_of_each_save_loses_nothing(lab, keep):
    model = call("toys.disks.watched", model=SPEC["model"])
    script = lab.script(SPEC, **BEST, model=model, epochs=2, checkpoint={"keep": keep})
    unbroken = script.run(work="unbroken")
    for number in range(1, 20):
        work = f"killed_{number}"
        killed = script.start(work=work, env={"TRIP": f"disk {number} SIGKILL"}).wait()
        if not any(killed.codes):
            break
        resumed = script.run(work=work)
        assert_same_result(unbroken, resumed)
        assert resumed.checkpoints == unbroken.checkpoints
    assert 4 < number < 19


def test_half_a_checkpoint_replaces_nothing(lab):
    model = call("toys.faults.with_faulty_saves", model=SPEC["model"])
    script = lab.script(SPEC, model=model)
    assert (
        script.fail(env={"TRIP": "write 2 SIGKILL"}).checkpoint()["meta"]["epoch"] == 1
    )
    assert_same_result(script.run(), script.run(work="unbroken"))


def test_a_full_disk_costs_no_checkpoint(lab):
    script = lab.script(SPEC, model=call("toys.disks.filling", model=SPEC["model"]))
    script.fail(env=IN_EPOCH_2)
    failed = script.fail(env={"FULL": 0})
    assert "No space left" in failed.output
    assert failed.checkpoint()["meta"]["epoch"] == 1
    assert_same_result(script.run(), script.run(work="unbroken"))


def test_a_damaged_checkpoint_is_named(lab):
    script = lab.script(SPEC)
    os.truncate(script.fail(env=IN_EPOCH_2).folder / "latest.pth", 900)
    assert "latest.pth: RuntimeError" in refusal(script)
    assert "Cannot read missing.pth" in refusal(script, "--test", "missing.pth")


def test_code_in_a_checkpoint_is_not_run(lab):
    class Payload:
        def __reduce__(self):
            return open, ("ran", "w")

    torch.save({"state_dict": Payload()}, lab.folder / "payload.pth")
    for flag in ("--test", "--resume-from"):
        assert "Cannot read" in refusal(lab.script(SPEC), flag, "payload.pth")
    assert not (lab.folder / "ran").exists()


@pytest.mark.parametrize("second", ["plain", "full"])
@pytest.mark.parametrize("first", ["plain", "full"])
def test_a_second_job_is_told_which_process_has_the_folder(lab, first, second):
    script = lab.script(SPEC, script=first, data__workers=1)
    job = script.start(env={"TRIP": "step 8 pause"})
    wait_until((lab.folder / "tripped").exists)
    flags = ["--fresh"] if second == "plain" else []
    output = refusal(lab.script(SPEC, script=second), *flags)
    assert f"process {job.processes[0].pid} on " in output
    os.kill(job.processes[0].pid, signal.SIGKILL)  # Its worker lives on for a while.
    job.wait()
    assert script.run().status == "finished"


@pytest.mark.parametrize("machine", ["bucket", "windows"])
def test_it_runs_without_links_and_locks(lab, machine):
    script = lab.script(SPEC, **BEST, checkpoint={"keep": 2})
    env = {"MACHINE": f"toys.machines:{machine}"}
    assert "has no locks" in script.fail(env=env | IN_EPOCH_2).output
    assert_same_result(script.run(env=env), script.run(work="unbroken"))


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("forward", ["supervised", "train_step"])
def test_a_loss_that_is_not_finite_stops_every_rank(lab, forward, ranks):
    model = call("toys.models.StepNet")
    script = lab.script(SPEC, model=model, forward=forward, data__batch_size=4 // ranks)
    failed = script.fail(ranks=ranks, env={"TRIP": f"step 8 nan {ranks - 1}"})
    assert "is nan. The last checkpoint is untouched." in failed.output
    assert "Traceback" not in failed.output
    assert failed.checkpoint()["meta"]["epoch"] == 1


@pytest.mark.parametrize("fp16", [False, True])
def test_a_save_between_two_lines_of_the_log_holds_no_nan(lab, fp16):
    data = call("toys.awkward.poisoned_points", index=9)
    options = {"data__train": data, "data__shuffle": False, "checkpoint": "1 iter"}
    failed = lab.script(SPEC, **options, fp16=fp16).fail()
    assert "not finite" in failed.output
    assert failed.checkpoint()["meta"]["iter"] == 2


@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_each_sample_is_scored_once(lab, ranks):
    script = lab.script(SPEC, epochs=1, data__val_batch_size=5)
    result = script.run(ranks=ranks, env={"TRACE": "trace"})
    scored = [index for _, index, *_ in read_trace(lab.folder / "trace", "load 1")]
    assert sorted(scored) == list(range(11))
    assert (
        script.run("--test", "work/latest.pth", ranks=3).test_metrics == result.metrics
    )


@pytest.mark.parametrize(
    ("changes", "shown"),
    [
        ({"optimizer__lr": 0.02}, "-LR = 0.01\n+LR = 0.02\n"),
        ({"model__width": 4}, "+    return Net(noisy=True, width=4)"),
        ({"bf16": True}, "torch.autocast"),
        ({"hooks": ["ema"]}, "update_average"),
        ({"seed": 1}, "+flags {'seed': 1}"),
        ({"data__val__size": 12}, "+samples in data.val: 12"),
    ],
)
def test_a_changed_spec_is_refused_with_the_diff_and_the_ways_on(lab, changes, shown):
    lab.script(SPEC).fail(env=IN_EPOCH_2)
    output = refusal(lab.script(SPEC, **changes))
    assert shown in output
    assert all(way in output for way in ("--work-dir", "--fresh", "--resume-from"))


def test_hand_edits_flags_and_the_count_of_ranks_are_part_of_the_experiment(lab):
    script = lab.script(SPEC, vars={"lr": 0.01}, optimizer__lr="${lr}")
    script.run()  # A finished run is not taken for the new experiment's either.
    doubled = edited(script, "loss.backward()", "(2 * loss).backward()")
    assert "+            (2 * loss).backward()" in refusal(doubled)
    reordered = edited(script, "[args.seed, epoch]", "[args.seed, 0]")
    assert "[args.seed, 0]" in refusal(reordered)
    assert "'lr': 0.5" in refusal(script, "--lr", 0.5)
    assert "-1 ranks\n+2 ranks" in refusal(script, ranks=2)


@pytest.mark.parametrize("folder", [".", "../library"])
def test_the_users_modules_count_but_for_comments_and_layout(lab, folder):
    lab.folder /= "project"
    module = lab.write(f"{folder}/own_model.py", OWN_MODEL)
    options = {"model": call("own_model.build"), "python_path": [folder]}
    script = lab.script(SPEC, **options)
    env = {"PYTHONDONTWRITEBYTECODE": 1}
    script.fail(env=env | IN_EPOCH_2)
    module.write_text(OWN_MODEL.replace("width=8", "width=8, noisy=True"))
    assert "own_model.py has changed" in refusal(script, env=env)
    module.write_text(OWN_MODEL.replace("(width=8)", "(\n  width = 8  # wide\n)"))
    assert script.run(env=env).status == "finished"


def test_other_class_names_are_another_experiment(lab):
    script = lab.script(SPEC, data__train=call("toys.awkward.named_points"))
    script.fail(env=IN_EPOCH_2 | {"CLASSES": "cat dog owl"})
    assert "['dog', 'cat', 'owl']" in refusal(script, env={"CLASSES": "dog cat owl"})


def test_what_changes_no_result_is_never_refused(lab):
    spec = changed(SPEC, {"data__workers": 1, "checkpoint": {"every": 2, "keep": 1}})
    spec |= {"vars": {"lines": 4}, "log": "${lines} iters"}
    spec["checkpoint"]["every"] = "2 iters"
    unbroken = lab.script(spec).run(work="unbroken")
    lab.script(spec).fail(env=IN_EPOCH_2)
    changes = {"data__workers": 2, "checkpoint": {"every": "5 iters", "keep": 3}}
    script = lab.script(spec, **changes, name="renamed", vars__lines=3, device="cpu")
    script = edited(script, "loss.backward()", "loss.backward(  # a remark\n)")
    script.path.write_bytes(
        b"\xef\xbb\xbf" + script.text.replace("\n", "\r\n").encode()
    )
    shutil.move(lab.folder / "work", lab.folder / "moved")
    resumed = script.run("--lines", 7, work="moved")
    assert "start epoch 1  step 6/18" in resumed.output
    assert_same_result(unbroken, resumed)


def test_fresh_moves_the_old_run_aside(lab):
    old = files_of(lab.script(SPEC, **BEST).run().folder)
    lab.write("work/notes.txt", "mine")
    script = lab.script(SPEC, **BEST, optimizer__lr=0.02)
    result = script.run("--fresh")
    (aside,) = result.folder.glob("replaced_*")
    assert files_of(aside) == {aside / path.name: old[path] for path in old}
    assert (result.folder / "notes.txt").exists()
    assert f"The old run is now in {aside}." in result.output
    assert_same_result(result, script.run(work="other"))


def test_fresh_moves_nothing_at_a_restart_or_beside_resume_from(lab):
    script = lab.script(SPEC)
    script.fail(env=IN_EPOCH_2)
    both = script.fail("--fresh", "--resume-from", "work/latest.pth")
    assert "and not both" in both.output
    restarted = script.run("--fresh", env={"TORCHELASTIC_RESTART_COUNT": 1})
    assert "start epoch 1  step 6/18" in restarted.output
    assert not list(restarted.folder.glob("replaced_*"))


def test_the_last_line_has_the_step_that_was_reached(lab):
    stop = {"type": "early_stopping", "metric": "loss", "patience": 1, "min_delta": 9}
    script = lab.script(SPEC, eval="loss", hooks=[stop])
    assert "finished epoch 2  step 12/18" in script.run().output
    assert "finished epoch 1  step 3/18" in script.run("--smoke").output


def test_classes_without_an_order_refuse_no_resume(lab):
    code = "import os\nfrom toys.data import Points\n\n\nclass Pets(Points):\n"
    lab.write("pets.py", code + "    classes = {str(os.getpid())}\n")
    script = lab.script(SPEC, data__train=call("pets.Pets"))
    script.fail(env=IN_EPOCH_2)
    assert script.run().status == "finished"


def test_an_empty_validation_set_is_named(lab):
    script = lab.script(SPEC, eval="accuracy", data__val__size=0)
    assert "the dataset is empty" in script.fail().output


def test_resume_from_accepts_a_change_and_the_new_learning_rate_wins(lab):
    lab.script(SPEC).run()
    longer = lab.script(SPEC, epochs=5, optimizer__lr=0.002)
    flags = ["--resume-from", "work/latest.pth"]
    longer.fail(*flags, env=IN_EPOCH_2)
    result = longer.run()  # The folder now belongs to the new experiment.
    assert result.column("lr") == [0.01] * 3 + [0.002] * 2
    steps = {int(s["step"]) for s in result.checkpoint()["optimizer"]["state"].values()}
    assert steps == {30}


@pytest.mark.parametrize(
    "changes",
    [
        {"optimizer": {"type": "SGD", "lr": 0.1}},
        {"freeze": "body.0"},
        {"optimizer__paramwise": {"bias_lr_mult": 2}},
        {"model__width": 4},
    ],
)
def test_another_optimizer_or_other_parameters_are_refused(lab, changes):
    lab.script(SPEC).fail(env=IN_EPOCH_2)
    script = lab.script(SPEC, **changes)
    assert "`script: full`" in refusal(script, "--resume-from", "work/latest.pth")


def test_state_in_another_memory_layout_is_refused(lab):
    options = {"model": call("toys.models.Painter"), "data__val": None, "eval": None}
    options["data__train"] = call("toys.data.pictures", masks=True)
    lab.script(SPEC, **options).run()
    script = lab.script(SPEC, **options, channels_last=True, epochs=4)
    assert "`script: full`" in refusal(script, "--resume-from", "work/latest.pth")


def test_a_named_start_goes_on_by_the_same_command_and_overwrites_no_run(lab):
    script = lab.script(SPEC, **BEST, epochs=4, checkpoint={"keep": 9})
    source = script.run(work="source")
    flags = ["--resume-from", "source/epoch_1.pth"]
    script.fail(*flags, env={"TRIP": "step 1 SIGKILL"})
    script.fail(*flags, env=IN_EPOCH_2)
    resumed = script.run(*flags)
    assert "start epoch 2  step 12/24" in resumed.output
    assert_same(resumed.weights, source.weights)
    assert_same_result(resumed, script.run(*flags, work="unbroken"))
    for other in ("source/epoch_2.pth", "work/epoch_2.pth"):
        assert "would overwrite" in refusal(script, "--resume-from", other)


def test_a_finished_checkpoint_is_saved_into_the_new_folder(lab):
    script = lab.script(SPEC)
    source = script.run(work="source")
    assert_same(
        script.run("--resume-from", "source/latest.pth").weights, source.weights
    )


def test_a_best_checkpoint_that_is_all_that_is_left_is_not_overwritten(lab):
    (lab.script(SPEC, **BEST).run().folder / "latest.pth").unlink()
    assert "has changed" in refusal(lab.script(SPEC, **BEST, optimizer__lr=1e-5))


def test_neither_form_takes_over_the_others_folder_by_itself(lab):
    plain, full = lab.script(SPEC), lab.script(
        SPEC, script="full", checkpoint={"keep": 1}
    )
    whole = full.run()
    assert "needs `script: full`" in refusal(plain)
    assert plain.run("--test", "work/latest.pth").test_metrics == whole.metrics

    plain.fail(work="taken", env=IN_EPOCH_2)
    assert "is a plain script's" in full.fail(work="taken").output
    taken = full.run("--resume-from", "taken/latest.pth", work="taken")
    assert_same(taken.weights, whole.weights)
    assert taken.checkpoints == ["epoch_3.pth", "latest.pth"]


def test_a_test_takes_the_seed_and_the_vars_of_its_run(lab):
    options = {"vars": {"width": 8, "size": 11}, "model__width": "${width}"}
    script = lab.script(SPEC, **options, data__val__size="${size}", eval="loss")
    result = script.run("--width", 4, "--size", 7, "--seed", 5)
    tested = script.run("--test", "work/latest.pth")
    assert "'seed': 5" in tested.output
    assert tested.test_metrics == result.metrics
    script.run("--test", "work/latest.pth", "--size", 11)
    assert tested.test_metrics != result.metrics


def test_a_credential_is_written_nowhere(lab):
    model = call("toys.awkward.gated", token="${hf_token}", pad="${pad_token}")
    options = {
        "vars": {"hf_token": "", "pad_token": "<pad>"},
        "log__to": ["tensorboard"],
    }
    script = lab.script(SPEC, **options, model=model)
    first = script.fail("--hf-token", "planted-1", env=IN_EPOCH_2)
    second = script.run("--hf-token", "planted-2")
    script.run("--hf-token", "planted-3", "--test", "work/latest.pth")
    written = b"".join(files_of(second.folder).values())
    assert b"planted" not in written + (first.output + second.output).encode()
    assert "'pad_token': '?'" in refusal(script, "--hf-token=x", "--pad-token=?")


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"accumulate": 4, "eval__every": "9 epochs", "checkpoint": "9 epochs"},
        {"epochs": None, "iters": 900},
    ],
)
def test_a_trial_trains_scores_and_saves_in_a_temporary_folder(lab, changes):
    script = lab.script(SPEC, eval={"type": "accuracy"}, **changes)
    (lab.folder / "tmp").mkdir()
    result = script.run("--smoke", env={"TMPDIR": lab.folder / "tmp", "TRACE": "trace"})
    assert 3 <= len(read_trace(lab.folder / "trace", "step")) <= 6
    assert result.output.count(" val ") == 1 and " train " in result.output
    assert not result.folder.exists()
    assert not list(lab.folder.glob("tmp/**/*.pth"))


def test_a_stream_and_a_torch_that_is_too_old_are_named(lab):
    assert "`script: full`" in refusal(
        lab.script(SPEC, data__train=call("toys.data.Stream"))
    )
    old = {"MACHINE": "toys.machines:old_torch"}
    assert "needs torch 2.4" in refusal(lab.script(SPEC), env=old)


def test_a_model_with_lazy_layers_resumes(lab):
    script = lab.script(SPEC, model=call("toys.awkward.Lazy"))
    script.fail(env=IN_EPOCH_2)
    assert_same_result(script.run(), script.run(work="unbroken"))


@pytest.mark.slow
def test_torchrun_restarts_a_group_whose_rank_was_killed(lab):
    script = lab.script(SPEC)
    env = {"TRIP": "step 5 SIGKILL 1", "TRIP_ONCE": 1}
    restarted = script.torchrun(env=env, launcher=["--max-restarts=1"])
    assert restarted.output.count("start epoch") == 2
    assert_same_result(restarted, script.run(ranks=2, work="unbroken"))
