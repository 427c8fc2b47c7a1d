"""specgen's commands, on plain specs and on what plain runs leave behind."""

import os
import sys

import pytest

import specgen
from lab import BASE, ROOT, VAL, call, changed, environment
from projects import SPEC as SPEC_TEXT
from specgen.plots.logs import read_run

SPEC = changed(
    BASE,
    {
        "script": "plain",
        "vars": {"lr": 0.1},
        "optimizer__lr": "${lr}",
        "data__val": VAL,
        "eval": {"type": ["loss", "accuracy"]},
        "log": "2 iters",
    },
)


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"dist": "fsdp"}, "`dist.mode: fsdp`"),
        ({"slurm": "gpu"}, "`slurm`"),
        ({"export": "onnx"}, "`export`"),
        ({"data__split": "script"}, "`data.split`"),
        ({"checkpoint": "5 minutes"}, "`checkpoint.every`"),
        ({"resume": "never"}, "`resume.from`"),
        ({"hooks": ["profiler"]}, "`profiler`"),
        ({"hooks": [call("mmdet.core.SyncNormHook")]}, "`hooks`"),
        ({"eval__type": "confusion"}, "`eval.type: confusion`"),
        ({"optimizer": "LBFGS", "vars": None}, "`type: LBFGS`"),
    ],
)
def test_a_key_that_it_cannot_have_is_named_with_its_place(lab, changes, named):
    message = lab.error(SPEC, **changes)
    assert named in message.splitlines()[0] and "exp.yaml:" in message
    assert "write `script: full`" in message
    assert lab.text(SPEC, **changes, script="full")


def test_render_says_where_plain_would_serve(project):
    project.write("specs/default.yaml")
    project.write("specs/lean.yaml", f"{SPEC_TEXT}script: lean\n")
    project.write("specs/chosen.yaml", f"{SPEC_TEXT}script: full\n")
    project.write("specs/short.yaml", f"{SPEC_TEXT}script: plain\n")
    project.write("specs/sharded.yaml", f"{SPEC_TEXT}dist: fsdp\n")
    (note,) = [
        n for n in project.run("render", "specs").out.splitlines() if "note" in n
    ]
    assert "`script: plain` would serve `default`, `lean`" in note.replace(" and", ",")
    assert "note" not in project.run("render", "specs").out


def test_diff_and_explain(project):
    schedule = "lr_schedule: {policy: step, step: [1]}\nscript: plain\n"
    project.write("a.yaml", SPEC_TEXT + schedule)
    project.write("b.yaml", "extends: a.yaml\noptimizer: {lr: 0.2}\n")
    assert "-LR = 0.1\n+LR = 0.2" in project.run("diff", "a.yaml", "b.yaml").out
    explained = project.run("explain", "b.yaml", "--iters-per-epoch", 5).out
    assert "script: plain" in explained and "0.02" in explained


def test_results_labels_runs_that_were_launched_by_hand(lab):
    script = lab.script(SPEC)
    runs = {
        (lr, seed): script.run("--lr", lr, "--seed", seed, work=f"runs/{lr}_{seed}")
        for lr in (0.1, 0.01)
        for seed in (0, 1)
    }
    script.fail("--lr", 0.5, work="runs/killed", env={"TRIP": "step 9 SIGKILL"})
    script.run("--lr", 0.1, work="runs/0.1_0")  # It has finished already.
    table = specgen.results(lab.folder / "runs")
    assert (table.columns, table.warnings) == (["lr"], [])
    assert [left.reason for left in table.left_out] == ["running, or killed"]
    for row in table.rows:
        losses = [runs[row.values["lr"], seed].metrics["loss"] for seed in row.seeds]
        assert row.scores["loss"].mean == pytest.approx(sum(losses) / 2)

    script.run("--test", "runs/0.1_1/latest.pth", work="runs/0.1_1")
    (row,) = specgen.results(lab.folder / "runs", evaluation="test").rows
    assert row.scores["loss"].mean == runs[0.1, 1].metrics["loss"]
    assert "lr" in specgen.plot(lab.folder / "runs", lab.folder / "runs.png").shown


def test_results_names_a_tested_checkpoint_that_is_another_runs(lab):
    script = lab.script(SPEC)
    for name in "ab":
        script.run("--seed", ord(name), work=f"runs/{name}")
        script.run("--test", lab.folder / "runs/a/latest.pth", work=f"runs/{name}")
    rows = specgen.results(lab.folder / "runs", evaluation="test").rows
    tested = {row.values["test"] for row in rows}
    assert tested == {"latest.pth", str(lab.folder / "runs/a/latest.pth")}


def test_results_warns_of_a_run_whose_seed_and_ranks_have_changed(lab):
    script = lab.script(SPEC, epochs=4)
    script.fail(ranks=2, env={"TRIP": "step 5 SIGKILL"})
    script.run("--resume-from", "work/latest.pth", "--seed", 1)
    warnings = " ".join(specgen.results(lab.folder / "work").warnings)
    assert "with seed=0, and later with 1" in warnings
    assert "with world_size=2, and later with 1" in warnings


def test_results_follows_the_runs_own_rule(lab):
    options = {"eval__save_best": "top1", "eval__rule": "less"}
    script = lab.script(SPEC, **options)
    scores = [
        script.run("--lr", lr, work=f"runs/{lr}").metrics["top1"] for lr in (0, 0.1)
    ]
    (best,) = [row for row in specgen.results(lab.folder / "runs").rows if row.is_best]
    assert best.scores["top1"].mean == min(scores) < max(scores)


def test_the_later_lines_count_even_after_one_that_a_full_disk_cut_short(lab):
    options = {"eval__every": "2 iters", "data__train__size": 40}
    abandoned = lab.script(SPEC, **options).fail(env={"TRIP": "step 10 SIGKILL"})
    with (abandoned.folder / "train.log.json").open("a") as log:
        log.write('{"mode": "val", "epo')
    result = lab.script(SPEC, epochs=1).run(
        "--lr", 1e-4
    )  # No checkpoint is in its way.
    series = read_run(result.folder)
    assert list(series["train", "lr"].items()) == [(2, 1e-4), (4, 1e-4), (6, 1e-4)]
    (row,) = specgen.results(result.folder, evaluation="best").rows
    assert row.scores["loss"].mean == result.metrics["loss"]


@pytest.fixture
def sweep(lab, monkeypatch):
    monkeypatch.chdir(lab.folder)

    def run(**env):
        with monkeypatch.context() as patch:
            for name, value in environment(CUDA_VISIBLE_DEVICES="", **env).items():
                patch.setenv(name, value)
            return specgen.sweep("exp.yaml", jobs=2, python=sys.executable)

    return run


@pytest.mark.slow
def test_a_sweep_tells_failed_runs_and_goes_on_with_them(lab, sweep):
    lab.spec(SPEC, sweep={"lr": [0.1, 0.01]})
    failed = sweep(TRIP="step 9 nan")
    assert {(report.state, report.remark) for report in failed} == {
        ("failed", "The loss is nan. The last checkpoint is untouched.")
    }
    assert {left.reason for left in specgen.results("work_dirs").left_out} == {"failed"}
    assert [(r.state, r.seconds > 0) for r in sweep()] == [("finished", True)] * 2
    assert [(r.state, r.seconds, r.remark) for r in sweep()] == [
        ("finished", None, "")
    ] * 2
    assert [row.values for row in specgen.results("work_dirs").rows] == [
        {"lr": 0.01},
        {"lr": 0.1},
    ]


@pytest.mark.slow
def test_a_sweep_of_tests(lab, sweep):
    weights = os.fspath(lab.script(SPEC).run().folder / "latest.pth")
    spec = {key: SPEC[key] for key in ("script", "model")}
    spec |= {"data": {"test": VAL | {"size": "${size}"}}, "vars": {"size": 5}}
    lab.spec(spec, eval="accuracy", load_from=weights, sweep={"size": [5, 9]})
    assert [report.state for report in sweep()] == ["finished"] * 2
    assert [report.seconds for report in sweep()] == [None] * 2
    table = specgen.results("work_dirs")
    assert [row.values for row in table.rows] == [{"size": 5}, {"size": 9}]


def test_the_variants_and_all_examples_and_starters_that_can_be_are_plain():
    from specgen.basis.traits import Traits
    from specgen.checks.experiment import load_experiment
    from specgen.checks.plain_keys import obstacles

    folders = ("spec/variants", "spec/examples", "templates/starters/*")
    for path in (p for folder in folders for p in ROOT.glob(f"{folder}/[a-z]*.yaml")):
        traits = Traits(load_experiment(path).spec)
        assert traits.plain or (obstacles(traits) and path.parent.name == "examples")
