"""Which checkpoint a run starts from, and what it refuses to write over."""

import shutil

import pytest
import torch
from safetensors.torch import save_file

from lab import ROOT, VAL, assert_same, assert_same_run, call

STOP = {"TRIP": "step 3 SIGTERM"}
VARS = {
    "vars": {"width": 8, "lr": 0.1},
    "model__width": "${width}",
    "optimizer__lr": "${lr}",
}


@pytest.mark.parametrize(
    ("changes", "shown"),
    [
        ({"seed": 1}, "seed: 0 -> 1"),
        ({"optimizer__lr": 0.2}, "optimizer.lr: 0.1 -> 0.2"),
        ({"optimizer": {"type": "Adam", "lr": 0.1}}, "optimizer.type: SGD -> Adam"),
        ({"epochs": 3}, "epochs: 2 -> 3"),
        ({"data__batch_size": 2}, "data.batch_size: 4 -> 2"),
        (
            {"data__train": call("toys.data.Points", seed=2)},
            "toys.data.Points() -> toys.data.Points(seed=2)",
        ),
        (
            {"model": call("toys.models.Aging")},
            "model: toys.models.Net() -> toys.models.Aging()",
        ),
        (
            {"lr_schedule": "CosineAnnealing"},
            "lr_schedule.policy: None -> CosineAnnealing",
        ),
    ],
)
def test_a_changed_setting_stops_the_run_until_it_is_accepted(lab, changes, shown):
    lab.script().run(env=STOP)
    script = lab.script(**changes)
    refused = script.fail()
    assert (
        shown in refused.output
        and "--resume-from" in refused.output
        and "Traceback" not in refused.output
    )
    assert (refused.status, refused.checkpoints) == (
        "stopped",
        ["iter_3.pth", "latest.pth"],
    )
    accepted = script.run("--resume-from", "work/latest.pth")
    assert accepted.status == "finished" and "at iteration 3" in accepted.output


def test_flags_count_as_settings_and_the_new_rate_wins(lab):
    script = lab.script(**VARS, lr_schedule={"policy": "step", "step": 1})
    script.run(env=STOP)
    assert "vars.width: 8 -> 4" in script.fail("--width", 4).output
    assert (
        "does not fit this model"
        in script.fail("--width", 4, "--resume-from", "work/latest.pth").output
    )
    assert script.run("--lr", 0.5, "--resume-from", "work/latest.pth").column("lr") == [
        0.5,
        0.05,
    ]


def test_logging_and_saving_may_change_and_the_old_source_is_kept(lab):
    first = lab.script()
    first.run(env=STOP)
    second = lab.script(
        log="1 iter", checkpoint={"every": "5 iters", "keep": 9}, data__workers=1
    )
    result = second.run()
    assert (result.folder / "train.py").read_text() == second.text
    assert (result.folder / "train.until_iter_3.py").read_text() == first.text


def test_a_named_checkpoint_is_only_where_a_run_starts(lab):
    lab.script().run(work="source")
    script = lab.script(
        resume={"from": "source/epoch_1.pth", "optimizer": False}, epochs=3
    )
    unbroken = script.run(work="unbroken")
    assert "fresh state" in unbroken.output and unbroken.column("step") == [12, 18]
    assert unbroken.column("loss") != lab.script(
        resume="source/epoch_1.pth", epochs=3
    ).run(work="kept").column("loss")
    script.run(env=STOP)
    shutil.rmtree(lab.folder / "source")
    assert_same_run(unbroken, script.run())


def test_going_back_sets_later_checkpoints_aside(lab):
    script = lab.script(**VARS, epochs=3)
    old = (script.run().folder / "epoch_3.pth").read_bytes()
    flags = ["--lr", 0.5, "--resume-from", "work/epoch_1.pth"]
    script.run(*flags, env=STOP)
    result = script.run(*flags)
    assert "iter_9.pth" in result.output and result.column("lr") == [0.1, 0.5, 0.5]
    assert [
        path.read_bytes() for path in result.folder.glob("replaced_*/epoch_3.pth")
    ] == [old]


def test_a_start_from_elsewhere_sets_another_runs_files_aside(lab):
    lab.script().run(work="source")
    lab.script(seed=3).run()
    result = lab.script().run("--resume-from", "source/epoch_1.pth")
    assert sorted(p.name for p in result.folder.glob("replaced_*/*.pth")) == [
        "epoch_1.pth",
        "epoch_2.pth",
    ]
    assert result.column("step") == [12]


def test_a_copied_latest_is_enough(lab):
    script = lab.script()
    script.run(work="source", env=STOP)
    lab.write("work/latest.pth", (lab.folder / "source/latest.pth").read_bytes())
    assert_same(script.run().weights, script.run(work="unbroken").weights)


def test_never_refuses_a_used_folder(lab):
    script = lab.script(resume="never")
    script.run()
    refused = script.fail()
    assert "`resume: never`" in refused.output and refused.status == "finished"


@pytest.mark.parametrize("flag", ["--resume-from", "--load-from"])
def test_a_missing_file_is_no_fresh_start(lab, flag):
    result = lab.script().fail(flag, "absent.pth", ranks=2)
    assert (
        "Cannot read absent.pth" in result.output
        and "Traceback" not in result.output
        and not result.checkpoints
    )


def test_a_checkpoint_to_resume_outranks_initial_weights(lab):
    torch.save({"head.bias": torch.ones(3)}, lab.folder / "start.pth")
    script = lab.script(load_from="start.pth")
    unbroken = script.run(work="unbroken")
    script.run(env=STOP)
    (lab.folder / "start.pth").unlink()
    assert_same(script.run().weights, unbroken.weights)


def test_initial_weights_in_their_usual_forms(lab):
    weights = dict(lab.script().run(work="source").weights)
    torch.save(weights, lab.folder / "bare.pth")
    torch.save({"model": weights, "epoch": 1}, lab.folder / "model.pth")
    torch.save(
        {"state_dict": {f"module._orig_mod.{k}": v for k, v in weights.items()}},
        lab.folder / "wrapped.pth",
    )
    save_file(weights, lab.folder / "weights.safetensors")
    for path in (
        "source/latest.pth",
        "bare.pth",
        "model.pth",
        "wrapped.pth",
        "weights.safetensors",
    ):
        result = lab.script(load_from=path, optimizer__lr=0, epochs=1).run(
            work=f"from_{path[:4]}"
        )
        assert_same(dict(result.weights), weights)


def test_initial_weights_that_fit_in_part_or_not_at_all(lab):
    weights = lab.script().run(work="source").weights
    wider = {"model__classes": 5, "optimizer__lr": 0}
    assert (
        "head.weight: [3, 8] in the file, [5, 8]"
        in lab.script(**wider, load_from="source/latest.pth").fail().output
    )
    result = lab.script(
        **wider, load_from={"path": "source/latest.pth", "skip": "head.*"}
    ).run()
    assert "Missing keys: ['head.weight', 'head.bias']" in result.output
    assert torch.equal(result.weights["body.0.weight"], weights["body.0.weight"])
    torch.save({"module_a.weight": torch.zeros(1)}, lab.folder / "other.pth")
    assert (
        "it starts with ['module_a.weight']"
        in lab.script().fail("--load-from", "other.pth", work="none").output
    )


def test_a_pickle_is_never_run(lab):
    torch.save(torch.nn.Linear(1, 1), lab.folder / "whole.pth")
    result = lab.script().fail(
        "--load-from", "whole.pth", env={"TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD": 1}
    )
    assert "loading it would run torch.nn.modules.linear.Linear" in result.output


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_smoke_run_trains_scores_saves_and_reloads_elsewhere(lab, ranks):
    scratch = lab.write("scratch/.keep", "").parent
    result = lab.script(data__val=VAL, eval="accuracy", epochs=500).run(
        "--smoke", ranks=ranks, env={"TMPDIR": scratch}
    )
    assert (
        "top1" in result.output
        and "at iteration 3" in result.output
        and "Resumed from" in result.output
    )
    assert not result.folder.exists() and not list(scratch.glob("smoke*"))


def test_a_work_folder_of_format_1_resumes(lab):
    """Never write this folder anew: later releases must go on reading it."""
    saved = ROOT / "tests/data/format_1"
    shutil.copytree(saved / "work", lab.folder / "work")
    script = lab.render(saved / "exp.yaml")
    resumed, unbroken = script.run(ranks=2), script.run(ranks=2, work="unbroken")
    assert ".pth at iteration 5" in resumed.output
    assert_same(
        *(
            {k: v for k, v in r.checkpoint().items() if k not in ("run", "history")}
            for r in (resumed, unbroken)
        ),
        1e-6,
    )
    assert resumed.column("loss", None) == pytest.approx(unbroken.column("loss", None))


def test_going_back_twice_with_other_settings_goes_back_twice(lab):
    script = lab.script(**VARS, epochs=3)
    script.run()
    for rate in (0.5, 0.01):
        result = script.run("--lr", rate, "--resume-from", "work/epoch_1.pth")
        assert result.column("lr") == [0.1, rate, rate]


def test_a_moved_project_goes_on_from_its_newest_checkpoint(lab):
    lab.script().run(work="old/source")
    script = lab.script(epochs=3)
    script.run("--resume-from", "old/source/epoch_1.pth", work="old/work", env=STOP)
    (lab.folder / "old").rename(lab.folder / "new")
    result = script.run("--resume-from", "new/source/epoch_1.pth", work="new/work")
    assert "at iteration 9" in result.output and not list(
        result.folder.glob("replaced*")
    )


def test_a_fresh_run_keeps_the_files_that_were_in_its_folder(lab):
    lab.write("home/work/train.py", "mine")
    lab.write("home/work/best.pth", "mine")
    script = lab.script(vars={"keep": 1}, checkpoint__keep="${keep}")
    result = script.run(
        "--work-dir=~/work",
        "--keep=-1",
        work="home/work",
        env={"HOME": lab.folder / "home"},
    )
    kept = [
        *result.folder.glob("train.until*"),
        *result.folder.glob("replaced_*/best.pth"),
    ]
    assert [path.read_text() for path in kept] == ["mine", "mine"]
    assert result.checkpoints == ["epoch_1.pth", "epoch_2.pth", "latest.pth"]


def test_a_docstring_added_by_hand_hides_no_change(lab):
    script = lab.script(model=call("toys.models.Net", width=8))
    header = "def build_model() -> nn.Module:\n"
    script.path.write_text(script.text.replace(header, f'{header}    """Mine."""\n'))
    script.run(env=STOP)
    script.path.write_text(script.text.replace("width=8", "width=9"))
    assert "Net(width=8) -> toys.models.Net(width=9)" in script.fail().output
