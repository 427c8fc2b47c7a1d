"""`sweep` in a spec: its checks, `sweep.txt`, and the commands that read specs."""

import json
import subprocess
from pathlib import Path

import pytest
from sweep_support import SWEPT, lines_of

import specgen
from lab import ROOT, call
from specgen.checks.experiment import load_experiment
from specgen.plan.sweeps import plan_sweep, sweep_text

SPEC = """\
vars: {lr: 0.1, epochs: 2, tag: a, sizes: [1], words: [a]}
model: {_target_: a.Net, tag: "${tag}", sizes: "${sizes}", words: "${words}"}
data: {train: {_target_: a.Data}, batch_size: 4}
epochs: ${epochs}
optimizer: {type: SGD, lr: "${lr}"}
"""
ODD_TEXTS = [
    *("a/b", "a b", "a_b", "A_B", "../../up", "..", "", "-x", "--seed=5", "é 字", "~"),
    *('$(touch ran) `touch ran`; * \\ "it\'s" # %j', "x" * 400, "x" * 400 + "y"),
]


def runs_of(project, sweep):
    path = project.write("exp.yaml", f"{SPEC}sweep: {sweep}\n")
    return plan_sweep(load_experiment(path))


@pytest.mark.parametrize(
    ("sweep", "marked", "message"),
    [
        ("{lrr: [1]}", "lrr", "unknown var `lrr` in `sweep`"),
        ("{optimizer.lr: [1]}", "optimizer.lr", "unknown var `optimizer.lr`"),
        ("{lr: [0.5, -1]}", "-1", "`optimizer.lr` must be a number of at least 0"),
        ("{epochs: [1, 0]}", "0", "`epochs` must be a whole number of at least 1"),
        ("{epochs: [1.5]}", "1.5", "`epochs` must be a whole number"),
        ("{seed: [0, -1]}", "-1", "`seed` must be a whole number from 0 to"),
        ("{lr: [fast]}", "fast", "`lr` must be a number"),
        ("{lr: [.nan]}", ".nan", "`lr` must be a number"),
        ("{lr: []}", "[]", "`sweep` has no value for `lr`"),
        ("{sizes: [[1], 2]}", "2", "`sizes` must be a list in each run"),
        ("{words: [[a, -b]]}", "-b", "a flag cannot carry `-b` within a list"),
        ('{tag: ["a\\nb"]}', '"a', "`tag` must be one line of text"),
        ('{tag: ["${lr}"]}', '"$', "a value in `sweep` cannot use a var"),
        ("{lr: [0.5, 5e-1]}", "5e-1", "`sweep` has the run `lr=0.5` twice"),
        ("[{lr: 0.1}, {seed: 0}]", "{seed", "`sweep` has the run `seed=0` twice"),
        ("[{lr: 1}, 3]", "3", "a grid in `sweep` is a mapping"),
        ("{}", "{}", "`sweep` must not be empty"),
    ],
)
def test_a_mistake_is_reported_at_its_place(project, sweep, marked, message):
    with pytest.raises(specgen.SpecError) as raised:
        runs_of(project, sweep)
    (problem,) = raised.value.problems
    assert message in problem.message
    assert problem.place.line == 6
    assert f"sweep: {sweep}"[problem.place.column - 1 :].startswith(marked)


def test_ten_thousand_runs_are_the_most(project):
    grid = {"seed": list(range(100)), "epochs": list(range(1, 101))}
    assert len({run.work_dir for run in runs_of(project, grid)}) == 10_000
    with pytest.raises(specgen.SpecError, match=r"has 10,001 runs.*\n.*exp.yaml:6:1"):
        runs_of(project, [grid, {"lr": 1}])


def test_each_run_is_held_to_the_rules_between_keys(lab):
    error = lab.error(
        SWEPT,
        vars__drop=1,
        epochs=9,
        lr_schedule={"policy": "step", "step": ["${drop}", 5]},
        sweep={"drop": [2, 7]},
    )
    assert "in the run `drop=7`, the milestones in `step` must be in rising" in error


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"slurm__options": {"array": "1-5"}}, "`sweep` sets the indices"),
        (
            {"dist": "ddp", "vars__n": 1, "gpus": "${n}", "sweep": {"n": [1, 2]}},
            "gpus",
        ),
    ],
)
def test_what_a_job_array_cannot_do(lab, changes, message):
    usual = {"slurm__partition": "gpu", "sweep": {"seed": [0, 1]}}
    assert message in lab.error(SWEPT, **usual | changes)


def test_grids_multiply_and_a_list_joins_them(project):
    runs = runs_of(project, "[{seed: [0, 1], lr: [1e-3, 1]}, {sizes: [[2, 3], []]}]")
    assert sweep_text(runs).splitlines() == [
        "--lr=0.001 --seed=0 --work-dir=work_dirs/exp/lr=0.001,seed=0",
        "--lr=0.001 --seed=1 --work-dir=work_dirs/exp/lr=0.001,seed=1",
        "--lr=1.0 --seed=0 --work-dir=work_dirs/exp/lr=1.0,seed=0",
        "--lr=1.0 --seed=1 --work-dir=work_dirs/exp/lr=1.0,seed=1",
        "--sizes 2 3 --work-dir=work_dirs/exp/sizes=2_3",
        f"--sizes --work-dir={runs[-1].work_dir}",
    ]


def test_any_value_gets_a_safe_folder_of_its_own(project):
    lists = [["a", "b"], ["a_b"], ["a b"], [], [""]]
    grids = [{"tag": ODD_TEXTS}, {"words": lists}]
    folders = [Path(run.work_dir) for run in runs_of(project, json.dumps(grids))]
    assert len({f.name.lower() for f in folders}) == len(ODD_TEXTS) + len(lists)
    for folder in folders:
        folder.mkdir(parents=True)
        assert folder.resolve().parent == Path("work_dirs/exp").resolve()


def test_a_swept_value_cannot_lead_out_of_the_work_dir(project):
    (run,) = runs_of(project, "{tag: ../../up}\nwork_dir: runs/${tag}")
    assert Path(run.work_dir).resolve().parents[1] == Path("runs").resolve()


def test_a_shell_reads_each_line_as_its_flags(project):
    runs = runs_of(project, json.dumps({"tag": ODD_TEXTS}))
    project.write("sweep.txt", sweep_text(runs))
    loop = """while read -r line; do eval "set -- $line"; printf '%s\\n' "$1"; done"""
    printed = subprocess.check_output(["sh", "-c", f"{loop} <sweep.txt"], text=True)
    assert printed.splitlines() == [f"--tag={text}" for text in ODD_TEXTS]
    assert not Path("ran").exists()


@pytest.mark.slow
def test_the_script_reads_the_values_that_the_spec_has(lab):
    defaults = {"text": "a", "numbers": [0.5], "words": ["a"], "on": True, "file": None}
    chosen = [
        {"text": "-x $(a) 'b", "numbers": [-1e-07, 1e30], "words": ["a b", ""]},
        {"text": "", "numbers": [], "words": ["-a"], "on": False, "file": "null"},
        {"numbers": [-1e-07], "on": True, "file": None, "seed": 3},
    ]
    script = lab.script(
        SWEPT,
        vars=SWEPT["vars"] | defaults,
        hooks=[call("argparse.Namespace", **{k: f"${{{k}}}" for k in defaults})],
        sweep=[{name: [value] for name, value in run.items()} for run in chosen],
    )
    lines = lines_of(script.path.with_name("sweep.txt"))
    for values, flags in zip(chosen, lines, strict=True):
        script.run(*flags)
        record = lab.folder / flags[-1].removeprefix("--work-dir=") / "runs.jsonl"
        read = json.loads(record.read_text())["flags"]
        assert read | defaults | values == read


def test_check_and_diff_know_the_sweep_and_the_script_does_not(project):
    project.write("exp.yaml", SPEC + "sweep: {seed: [0, 1]}\n")
    project.run("render", "exp.yaml")
    project.write("old/exp.yaml", SPEC)
    project.edit("exp.yaml", "[0, 1]", "[0, 1, 2]")
    added = "+--seed=2 --work-dir=work_dirs/exp/seed=2"
    reply = project.run_untouched("render", "exp.yaml", "--check")
    assert added in reply.out and "train.py" not in reply.out + reply.err
    shown = project.run("diff", "old/exp.yaml", "exp.yaml").out
    assert "sweep.seed  (not set) -> [0, 1, 2]" in shown
    assert added in shown and "train.py" not in shown

    project.write("exp.yaml", SPEC)
    project.run("render", "exp.yaml")
    assert not Path("generated/exp/sweep.txt").exists()


def test_the_manual_quotes_the_example():
    page = (ROOT / "docs/sweeps.md").read_text("utf-8")
    assert (ROOT / "spec/examples/ablation.yaml").read_text().split("\n", 1)[1] in page
    assert (ROOT / "generated/ablation/sweep.txt").read_text().split("\n")[0] in page


def test_explain_lists_the_runs(project):
    project.write("exp.yaml", f"{SPEC}sweep: {{seed: {list(range(22))}}}\n")
    shown = project.run("explain", "exp.yaml").out
    assert "Sweep: 22 runs\n  work_dirs/exp/seed=0\n" in shown
    assert "and 2 more" in shown


def test_a_spec_inherits_the_sweep_and_may_narrow_it(project):
    project.write("base.yaml", SPEC + "sweep: {lr: [1, 2], seed: [0, 1]}\n")
    project.write("one.yaml", "extends: base.yaml\nsweep: {lr: null, seed: [5]}\n")
    project.write("none.yaml", "extends: base.yaml\nsweep: null\n")
    one, none = (plan_sweep(load_experiment(f"{n}.yaml")) for n in ("one", "none"))
    assert ([run.work_dir for run in one], none) == (["work_dirs/one/seed=5"], [])
