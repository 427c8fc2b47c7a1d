"""`specgen results`, and the bands of `specgen plot`."""

import csv
import io
import json
import math
import shutil
import statistics
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest
from sweep_support import SWEPT, make_run

import specgen
from lab import ROOT
from projects import shell
from specgen.plots.bands import curves_of, runs_below

TOP1 = {0.01: [0.5, 0.6, 0.85], 0.1: [0.7, 0.8, 0.9], 1.0: [0.1, 0.2, 1 / 3]}
RELEASED = ROOT / "tests/data/format_1"


@pytest.fixture
def grid(project):
    """Each run's first evaluation is 0.05 better than its last in top1."""
    for lr, scores in TOP1.items():
        for seed, top1 in enumerate(scores):
            log = [{"top1": top1 + 0.05, "loss": 9.0}, {"top1": top1, "loss": lr}]
            make_run(f"runs/{lr}_{seed}", log, lr=lr, width=4, seed=seed)


def test_a_row_for_each_setting(project, grid):
    reply = project.run("results", "runs", "--metrics", "top1")
    assert reply.err == ""
    assert reply.out.splitlines()[:4] == [
        "lr    top1               n",
        "0.01  0.6500 ± 0.1803    3",
        "0.1   0.8000 ± 0.1000 *  3",
        "1.0   0.2111 ± 0.1171    3",
    ]
    assert "last evaluation" in reply.out and "* marks the highest top1" in reply.out


@pytest.mark.parametrize("form_of_text", ["csv", "json"])
def test_csv_and_json_keep_full_precision(project, grid, form_of_text):
    reply = project.run("results", "runs", "--format", form_of_text)
    is_csv = form_of_text == "csv"
    rows = csv.DictReader(io.StringIO(reply.out)) if is_csv else json.loads(reply.out)
    for row, (lr, scores) in zip(rows, TOP1.items(), strict=True):
        found = [float(row[key]) for key in ("lr", "top1_mean", "top1_std", "n")]
        wanted = [lr, statistics.mean(scores), statistics.stdev(scores), 3]
        assert found == pytest.approx(wanted, rel=1e-15, abs=0)
        assert float(row["loss_std"]) == 0
    assert "last evaluation" in reply.err


def test_the_best_evaluation_is_taken_whole(grid):
    table = specgen.results("runs", evaluation="best")
    assert table.rows[1].scores["top1"].mean == pytest.approx(0.85)
    assert table.rows[1].scores["loss"].mean == 9
    assert "evaluation with the best top1" in table.text()
    table = specgen.results("runs", metrics=["loss"], evaluation="best")
    assert [row.scores["loss"].mean for row in table.rows] == list(TOP1)
    assert [row.is_best for row in table.rows] == [True, False, False]


@pytest.mark.parametrize(
    ("options", "order"),
    [
        ({"sort": "top1"}, [0.1, 0.01, 1]),
        ({"sort": "top1", "rule": "less"}, [1, 0.01, 0.1]),
        ({"sort": "loss"}, [0.01, 0.1, 1]),
    ],
)
def test_sorting_puts_the_best_first(grid, options, order):
    rows = specgen.results("runs", **options).rows
    assert [row.values["lr"] for row in rows] == order


def test_a_metric_without_a_known_direction_needs_a_rule(project):
    for lr in (1, 2):
        make_run(f"runs/{lr}", {"oddness": lr}, lr=lr)
    make_run("runs/3", {"oddness": math.nan}, lr=3)
    assert "tells no best row" in project.run("results", "runs").err
    assert "--rule" in project.run("results", "runs", "--evaluation=best", code=1).err
    rows = specgen.results("runs", rule="greater").rows
    assert [row.is_best for row in rows] == [False, True, False]


def test_unfinished_and_failed_runs_are_listed_apart(project):
    for seed, state in enumerate(["finished", "failed", "stopped", "running"]):
        make_run(f"runs/{state}", {"top1": seed}, state, seed=seed)
    make_run("runs/unscored", {"top1": 9}, seed=9, no_validate=True)
    project.write("runs/early/sweep.out", "")
    reply = project.run("results", "runs", "--format=csv")
    assert reply.out == "experiment,top1_mean,top1_std,n\nexp,0.0,,1\n"
    assert reply.err.splitlines()[1:] == [
        "note: left out `runs/early`: has not begun, or was killed early",
        "note: left out `runs/failed`: failed",
        "note: left out `runs/running`: running, or killed",
        "note: left out `runs/stopped`: stopped",
        "note: left out `runs/unscored`: last started with `--no-validate`",
    ]
    assert "no run has finished" in project.run("results", "runs/failed", code=1).err


@pytest.mark.parametrize(
    ("starts", "warning"),
    [
        ([{"commit": "b"}], "the runs of `exp` differ in code: commit"),
        ([{"script": "2"}], "the runs of `exp` differ in code: script"),
        ([{"dirty": True}], "the runs of `exp` differ in code: uncommitted changes"),
        (
            [{"commit": "b"}, {"iteration": 5}],
            "the runs of `exp` differ in code: commit",
        ),
        ([{}, {"iteration": 5}], None),
        ([{}, {"commit": "b", "script": "2", "iteration": 9, "finished": True}], None),
        ([{"commit": "b"}, {}], None),  # The first start left no checkpoint.
        (
            [{"flags": {"seed": 1, "lr": 2}}, {"iteration": 5}],
            "`runs/1` was started with lr=2, and later with 1",
        ),
    ],
)
def test_doubts_about_a_row(project, starts, warning):
    make_run("runs/0", {"top1": 0}, lr=1)
    make_run("runs/1", {"top1": 1}, starts=starts, lr=1, seed=1)
    table = specgen.results("runs")
    assert [row.n for row in table.rows] == [2]
    assert table.warnings == [warning] * bool(warning)


@pytest.mark.parametrize(
    ("other", "column"),
    [
        (
            {"starts": [{"command": ["generated/b/train.py"], "script": "2"}]},
            "experiment",
        ),
        ({"starts": [{"world_size": 2}]}, "world_size"),
        ({"load_from": "start.pth"}, "load_from"),
        ({"resume_from": "elsewhere/epoch_1.pth"}, "resume_from"),
    ],
)
def test_runs_that_differ_in_more_than_their_seeds_are_not_averaged(
    project, other, column
):
    make_run("runs/0", {"top1": 0})
    make_run("runs/1", {"top1": 1}, seed=1, **other)
    table = specgen.results("runs")
    assert [row.n for row in table.rows] == [1, 1]
    assert table.text().split()[0] == column


def test_tests_with_different_flags_are_pointed_out(project):
    for seed, split in enumerate(["easy", "hard"]):
        make_run(f"runs/{seed}", {"top1": 0}, seed=seed, split="easy")
        make_run(f"runs/{seed}/test", {"top1": 1}, split=split)
        Path(f"runs/{seed}/test/train.log.json").unlink()
    assert specgen.results("runs").warnings == []
    table = specgen.results("runs", evaluation="test")
    assert table.warnings == ["the runs of `exp` were tested with different flags"]


def test_rows_that_were_tested_in_other_ways_are_pointed_out(project):
    early, late = (
        {"time": f"2026-01-01T{t}"} for t in ("11:00:00+0200", "10:00:00+0000")
    )
    for lr, trained, tested in ((1, early, late), (2, late, early)):
        make_run(f"runs/{lr}", {"top1": 0.5}, starts=[trained], lr=lr, flip=False)
        make_run(f"runs/{lr}/test", {"top1": 0.5}, starts=[tested], lr=lr, flip=lr > 1)
        Path(f"runs/{lr}/test/train.log.json").unlink()
    assert specgen.results("runs").warnings == []
    assert specgen.results("runs", evaluation="test").warnings == [
        "`runs/2` has trained on since it was tested",
        "the rows were tested with different values of `flip`",
    ]


def test_the_metric_of_best_pth_comes_first(lab):
    scored = {"type": ["accuracy", "loss"], "save_best": "loss"}
    folder = lab.script(SWEPT, eval=scored, epochs=1).run().folder
    table = specgen.results(folder, sort="experiment")
    assert (table.metrics[0], table.rule) == ("loss", "less")
    assert specgen.results(folder, metrics=["top1", "loss"]).metrics[0] == "top1"


def test_two_sets_of_the_same_seeds_are_named_after_their_folders(project):
    for name in ("old", "new"):
        for seed in (0, 1):
            make_run(f"runs/{name}/{seed}", {"top1": 0}, seed=seed)
    rows = specgen.results("runs").rows
    assert [(r.experiment, r.n) for r in rows] == [("runs/new", 2), ("runs/old", 2)]


def test_a_run_counts_once(project):
    make_run("runs/a", {"top1": 0}, starts=[{"time": "2"}])
    make_run("runs/b", {"top1": 1}, starts=[{"time": "1"}])
    Path("runs/loop").symlink_to(".")
    table = specgen.results(["runs", "runs/a"])
    assert [row.runs for row in table.rows] == [[Path("runs/a")]]
    assert [other.reason for other in table.left_out] == ["the same run as `runs/a`"]


def test_damaged_files_give_no_traceback(project):
    for seed, name in enumerate(["runs.jsonl", "status.json", "metrics.json"]):
        make_run(f"runs/{seed}", {"top1": 1}, seed=seed)
        project.write(f"runs/{seed}/{name}", b'{"fla\xff')
    table = specgen.results("runs")
    assert [row.experiment for row in table.rows] == ["runs/0"]
    assert len(table.left_out) == 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("absent", "`absent` is not a folder"),
        ("empty", "there is no run below `empty`"),
        ("runs --metrics top", "did you mean `top1`?"),
        ("runs --sort width", "the table has no `width` to sort by"),
    ],
)
def test_wrong_arguments(project, grid, arguments, message):
    Path("empty").mkdir()
    assert message in project.run("results", *arguments.split(), code=1).err


def test_text_stays_text(project):
    texts = ['=1+1, "a"', "[*]|<b>_x_ $&%#{}~^\\--", "two\nlines"]
    for number, text in enumerate(texts):
        make_run(f"runs/{number}", {"top_1|a": 1}, n=text)
    table = specgen.results("runs")
    assert [row["vars.n"] for row in json.loads(table.text("json"))] == texts
    rows = csv.DictReader(io.StringIO(table.text("csv")))
    assert [row["vars.n"] for row in rows] == [f"'{texts[0]}", *texts[1:]]
    markdown, latex = table.text("markdown"), table.text("latex")
    assert markdown.startswith(r"| vars.n | top_1\|a | n |")
    assert r"| \[\*\]\|\<b\>\_x\_ \$\&%#{}\~^\\-- |" in markdown
    assert r'| "two\\nlines" |' in markdown
    assert r"top\_1\textbar{}a" in latex
    assert (
        r"{[}{*}]\textbar{}\textless{}b\textgreater{}\_x\_ \$\&\%\#\{\}"
        r"\textasciitilde{}\textasciicircum{}\textbackslash{}-{}- &"
    ) in latex


def test_folders_of_a_release_are_rows_of_their_own(project):
    for name in ("a", "b", "stopped"):
        shutil.copytree(RELEASED / "mid_window/work", f"runs/{name}", symlinks=True)
    for name in ("a", "b"):
        project.write(f"runs/{name}/status.json", '{"state": "finished"}\n')
    metrics = json.loads(Path("runs/a/metrics.json").read_text())
    for evaluation in ("last", "best"):
        table = specgen.results("runs", evaluation=evaluation)
        assert [(r.experiment, r.n) for r in table.rows] == [
            ("runs/a", 1),
            ("runs/b", 1),
        ]
        assert {k: v.mean for k, v in table.rows[0].scores.items()} == metrics
        assert [other.reason for other in table.left_out] == ["stopped"]


@pytest.mark.slow
def test_runs_launched_by_hand_and_their_tests(lab):
    script = lab.script(SWEPT, data__test=SWEPT["data"]["train"])
    runs = [script.run("--seed", seed, work=f"runs/{seed}") for seed in (0, 1)]
    script.run("--lr", 0.5, work="runs/fast")
    script.fail("--seed", 2, work="runs/broken", env={"TRIP": "step 9 raise"})
    script.run("--seed", 1, work="runs/1")  # It has nothing left to do.
    for run in runs:
        script.run("--test", run.folder / "latest.pth", work=run.folder)

    table = specgen.results(lab.folder / "runs")
    assert [(r.values, r.n) for r in table.rows] == [({"lr": 0.1}, 2), ({"lr": 0.5}, 1)]
    assert (table.warnings, [o.reason for o in table.left_out]) == ([], ["failed"])
    for evaluation, scores in {
        "last": [run.metrics["loss"] for run in runs],
        "best": [min(run.column("loss", "val")) for run in runs],
        "test": [run.test_metrics["loss"] for run in runs],
    }.items():
        row = specgen.results(lab.folder / "runs", evaluation=evaluation).rows[0]
        assert row.scores["loss"].mean == pytest.approx(statistics.mean(scores))


def test_results_imports_nothing_heavy(grid):
    program = """
import sys, specgen.cli
assert specgen.cli.main(["results", "runs"]) == 0
assert not {"torch", "numpy", "black", "jinja2", "jsonschema"} & set(sys.modules)
"""
    shell(sys.executable, "-c", program)


def test_a_band_is_the_spread_over_the_finished_seeds(grid):
    make_run("runs/broken", {"top1": 100}, "failed", lr=0.1, width=4, seed=3)
    curves = curves_of(runs_below(Path("runs")))
    assert list(curves.means) == [f"lr={lr} (n=3)" for lr in TOP1]
    label, key = "lr=0.1 (n=3)", ("val", "top1")
    assert curves.means[label][key] == pytest.approx({5: 0.85, 10: 0.8})
    assert curves.spreads[label][key] == pytest.approx({5: 0.1, 10: 0.1})
    assert curves.warnings == ["left out `runs/broken`: failed"]


@pytest.mark.slow
def test_plot_draws_a_curve_and_a_band_for_each_setting(project, grid):
    project.run("plot", "runs", "runs/0.1_0", "-o", "runs.svg", "--keys", "top1")
    picture = ElementTree.parse("runs.svg")
    texts = {node.text for node in picture.iterfind(".//{*}text")}
    assert {"0.1_0", *(f"lr={lr} (n=3)" for lr in TOP1)} <= texts
    groups = [node.get("id", "") for node in picture.iterfind(".//{*}g")]
    assert sum("PolyCollection" in name for name in groups) == len(TOP1)
