"""`explain`: origins, the global batch, and curves that equal a real run's."""

import re
from pathlib import Path

import pytest

import specgen
from lab import call
from projects import SPEC

SGD = {"type": "SGD", "lr": 0.05, "momentum": 0.9}
WARM = {"warmup": "linear", "warmup_iters": 3}
RUNS = {
    "step": {"lr_schedule": {"policy": "step", "step": [1, 2]} | WARM},
    "scaled one cycle": {
        "optimizer": {"type": "AdamW"},
        "lr_schedule": {"policy": "OneCycle", "max_lr": 0.02},
        "momentum_schedule": "OneCycle",
        "auto_scale_lr": 16,
    },
    "vars": {
        "vars": {"lr": 0.03, "floor": 0.001},
        "epochs": None,
        "iters": 15,
        "optimizer": {"type": "Adam", "lr": "${lr}"},
        "lr_schedule": {
            "policy": "poly",
            "min_lr": "${floor}",
            "warmup_by_epoch": True,
        }
        | WARM,
        "momentum_schedule": "cyclic",
    },
    "phases": {
        "lr_schedule": [
            {"policy": "linear", "start_factor": 0.1, "end": 4, "unit": "iters"},
            {"policy": "step", "step": [2]},
        ],
        "momentum_schedule": "cyclic",
    },
    "several": {
        "optimizer": None,
        "optimizers": {
            "head": SGD | {"lr_schedule": {"policy": "exp", "gamma": 0.5}},
            "body": SGD,
        },
        "lr_schedule": {"policy": "CosineAnnealing", "by_epoch": False},
    },
}


@pytest.mark.parametrize("name", RUNS)
def test_the_curves_are_what_the_script_logs(lab, name):
    common = {"data__train": call("toys.data.Points", size=18), "log": "1 iters"}
    path = lab.spec(**common | {"epochs": 3} | RUNS[name])
    result = lab.render(path).run()
    curves = [c for c in specgen.explain(path, iters_per_epoch=5).curves if c.values]
    assert len(curves) == (1 if name == "step" else 2)
    for curve in curves:
        kind, _, owner = curve.name.partition(" of ")
        logged = [value[owner] if owner else value for value in result.column(kind)]
        assert list(curve.values) == pytest.approx(logged, rel=1e-12)
        assert len(set(logged)) > 1


def test_each_value_names_its_file_and_line(project):
    project.write("_base.yaml")
    project.write("a.yaml", "extends: _base.yaml\noptimizer:\n  lr: 1e-4\n")
    out = project.run("explain", "a.yaml").out
    assert re.search(
        r"^  type: SGD +# _base.yaml:6\n  lr: 0.0001 +# a.yaml:3$", out, re.MULTILINE
    )
    assert re.search(r"^seed: 0 +# default$", out, re.MULTILINE)
    assert "lr: constant at 0.0001" in out


def test_the_printed_spec_is_yaml_with_the_same_meaning(project):
    odd = """{_target_: m.Net, a: [[{b: 1}, 2], {c: {d: []}}], e: {}, f: null, g: "1e3", h: "x: #\\n",
      i: "$${x} ${root}/é", j: .inf, k: {"[0]": "None", 3: "true"}}"""
    text = SPEC.replace("{_target_: toys.models.Net}", odd)
    project.write(
        "a.yaml", text + "vars: {root: a b}\nhooks: [ema, {_target_: m.Hook}]\n"
    )
    printed = project.run("explain", "a.yaml").out.partition("\n\n")[0]
    own = [line for line in printed.splitlines() if not line.endswith("# default")]
    project.write("again/a.yaml", "\n".join(own))
    assert specgen.render("again/a.yaml") == specgen.render("a.yaml")


@pytest.mark.parametrize(
    ("lines", "flags", "expected"),
    [
        ("dist: none", [], "4 (4 per device x 1)"),
        ("dist: dp\ngpus: [0, 2, 3]", [], "12 (4 per device x 3)"),
        ("dist: {nodes: 2}\ngpus: 8", [], "64 (4 per device x 16)"),
        (
            "gpus: 8\naccumulate: 3",
            ["--processes", 2],
            "8 (4 per device x 2); 24 per update",
        ),
    ],
)
def test_the_global_batch(project, lines, flags, expected):
    project.write("a.yaml", SPEC + lines)
    reply = project.run("explain", "a.yaml", *flags)
    assert f"Global batch: {expected}" in reply.out
    assert reply.err == ""


def test_what_only_a_run_knows_is_said_to_be_assumed(project):
    project.write("a.yaml", SPEC + "lr_schedule: {policy: step, step: [1]}")
    err = project.run("explain", "a.yaml").err
    assert "--processes" in err
    assert "--iters-per-epoch" in err
    out = project.run("explain", "a.yaml", "--iters-per-epoch", 32, "-o", "lr.svg").out
    assert f"      0.1 |{'*' * 32}\n" in out
    assert f"     0.01 |{' ' * 32}{'*' * 32}\n" in out
    assert ">lr</text>" in Path("lr.svg").read_text()


def test_a_long_run_is_sampled_to_its_end(project):
    text = SPEC.replace("epochs: 2", "iters: 1_000_000_000")
    project.write(
        "a.yaml",
        text + "lr_schedule: {policy: fixed, warmup: linear, warmup_iters: 50}",
    )
    (curve,) = specgen.explain("a.yaml").curves
    assert curve.iterations[-1] == 10**9 - 1
    assert curve.iterations[curve.values.index(0.1)] == 50


def test_a_schedule_that_would_stop_the_run_is_an_error(project):
    project.write(
        "a.yaml", SPEC + "lr_schedule: {policy: OneCycle, max_lr: 0.1, total_steps: 5}"
    )
    err = project.run("explain", "a.yaml", "--iters-per-epoch", 9, code=1).err
    assert "shorter than the run" in err
    assert "a.yaml:7:1" in err


def test_a_spec_that_only_tests_has_no_batch_or_curve(project):
    project.write(
        "a.yaml", "model: {_target_: m.Net}\ndata: {test: {_target_: m.Data}}"
    )
    assert "Global batch" not in project.run("explain", "a.yaml").out
    assert (
        "no schedule" in project.run_untouched("explain", "a.yaml", "-o", "a.png").err
    )
