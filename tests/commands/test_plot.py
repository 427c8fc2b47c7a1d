"""`plot`: our logs, mmcv's, and those still being written."""

import json
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest
from PIL import Image

import specgen
from lab import ROOT, VAL
from specgen.plots.logs import read_run

MMCV_LOG = ROOT / "tests/data/mmcv/mmcv_sample.log.json"


def lines(*records):
    return "".join(json.dumps(record) + "\n" for record in records)


def train(epoch, iteration, **values):
    return {"mode": "train", "epoch": epoch, "iter": iteration, **values}


def texts_in(svg):
    return {node.text for node in ElementTree.parse(svg).iterfind(".//{*}text")}


def test_a_real_run_beside_one_of_mmcv(project, lab):
    sgd = {"type": "SGD", "lr": 0.1}
    script = lab.script(
        optimizer=None,
        optimizers={"head": sgd, "body": sgd},
        data__val=VAL,
        eval="accuracy",
        log="2 iters",
    )
    result = script.run(work="_a$b$")
    series = read_run(result.folder)
    assert series["train", "loss"] == dict(
        zip(result.column("step"), result.column("loss"), strict=True)
    )
    assert list(series["val", "top1"]) == result.column("step", "val")

    project.run("plot", result.folder, MMCV_LOG, "-o", "new/runs.svg")
    titles = {"loss", "loss_mse", "lr", "lr.head", "lr.body", "val top1", "val mAP"}
    assert titles | {"_a$b$", MMCV_LOG.name} <= texts_in("new/runs.svg")
    project.run("plot", result.folder, MMCV_LOG, "-o", "runs.PNG")
    colours = {
        colour for _, colour in Image.open("runs.PNG").convert("RGB").getcolors(2**24)
    }
    assert {(31, 119, 180), (255, 127, 14)} <= colours  # one for each run


def test_mmcvs_epochs_are_laid_end_to_end():
    series = read_run(MMCV_LOG)
    assert list(series["train", "loss"]) == [2, 4, 6, 8, 10, 12, 14, 16]
    assert series["val", "mAP"] == {4: 0.39787, 8: 0.55716, 12: 0.57124, 16: 0.57947}


def test_a_resumed_mmcv_run_by_iterations_is_one_run(project):
    project.write(
        "run/20230101.log.json", lines({}, train(1, 10, loss=3), train(2, 20, loss=9))
    )
    project.write(
        "run/20230102.log.json", lines({}, train(2, 20, loss=2), train(3, 30, loss=1))
    )
    assert read_run(Path("run")) == {("train", "loss"): {10: 3, 20: 2, 30: 1}}


def test_runs_that_are_still_going(project):
    whole = lines({}, train(1, 1, loss=2.0), train(1, 2, loss=float("inf")))
    project.write("a/exp/train.log.json", whole + '{"mode": "train", "epo')
    project.write("b/exp/train.log.json", lines({"torch": "2"}))
    reply = project.run("plot", "a/exp", "b/exp", "-o", "runs.svg")
    assert "`b/exp` has logged nothing yet" in reply.err
    assert "a/exp" in texts_in("runs.svg")
    assert "yet" in project.run_untouched("plot", "b/exp", "-o", "runs.svg").err


def test_figures_per_class_are_drawn_on_request_only(project):
    scores = train(1, 1, **{"mode": "val", "mAP": 0.5, "AP/cat": 0.4})
    log = project.write("a.log.json", lines(train(1, 1, loss=1), scores))
    plot = specgen.plot(log, "a.svg")
    assert (plot.shown, plot.others) == (["loss", "val mAP"], ["val AP/cat"])


def test_keys_choose_the_panels(project):
    plot = specgen.plot(MMCV_LOG, "a.svg")
    assert plot.shown == ["loss", "loss_mse", "lr", "val mAP"]
    assert "grad_norm" in plot.others
    out = project.run("plot", MMCV_LOG, "-o", "a.svg", "--keys", "grad*", "mAP").out
    assert out == "wrote a.svg: grad_norm, val mAP\n"


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["absent", "-o", "a.png"], "cannot read `absent`"),
        ([".", "-o", "a.png"], "no log in `.`"),
        (["train.log", "-o", "a.png"], "train.log:1:1"),
        ([MMCV_LOG, "-o", "a.gif"], "`.png` or `.svg`"),
        ([MMCV_LOG, "-o", "a.png", "--keys", "map"], "did you mean `mAP`?"),
    ],
)
def test_bad_input_is_named(project, arguments, words):
    project.write("train.log", "2026-01-01 train loss 1\n")
    assert words in project.run_untouched("plot", *arguments).err


def test_without_matplotlib(project, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert (
        "pip install matplotlib"
        in project.run_untouched("plot", MMCV_LOG, "-o", "a.png").err
    )


def test_each_runs_main_metrics_come_before_loss_terms(project):
    terms = {f"loss_{letter}": 1 for letter in "abcdef"}
    boxes = {f"bbox_mAP{end}": 1 for end in ("", "_50", "_75", "_s", "_m", "_l")}
    runs = [terms | {"loss": 6, "top1": 1}, boxes, {"line/error": 1}]
    logs = [
        project.write(f"{number}.log.json", lines(train(1, 1, mode="val", **scores)))
        for number, scores in enumerate(runs)
    ]
    names = ["top1", "bbox_mAP", "line/error", "bbox_mAP_50", "bbox_mAP_75", "loss"]
    assert specgen.plot(logs, "a.svg").shown == [f"val {name}" for name in names]
    alone = specgen.plot(logs[0], "a.svg").shown
    assert alone[:3] == ["val top1", "val loss", "val loss_a"]


def test_a_log_of_evaluations_alone_has_a_point_for_each_epoch(project):
    lines = [{"mode": "val", "epoch": n, "iter": 9, "mAP": n / 10} for n in (1, 2, 3)]
    log = project.write("old.log.json", "\n".join(map(json.dumps, lines)))
    assert read_run(log) == {("val", "mAP"): {1: 0.1, 2: 0.2, 3: 0.3}}


def test_the_scalars_that_mmengine_writes(project):
    lines = []
    for epoch in (1, 2):
        place = {"epoch": epoch, "iter": 20 * epoch, "step": 20 * epoch}
        lines.append({"lr": 0.1, "loss": 1 / epoch} | place)
        lines.append({"accuracy/top1": 50.0 + epoch, "step": epoch})
    log = project.folder / "run/20240101_120000/vis_data/scalars.json"
    log.parent.mkdir(parents=True)
    log.write_text("".join(json.dumps(line) + "\n" for line in lines))
    series = read_run(project.folder / "run")
    assert series["train", "loss"] == {20: 1, 40: 0.5}
    assert series["val", "accuracy/top1"] == {20: 51, 40: 52}
