"""A spec without a TODO trains as the project's own tools/train.py does."""

import json

import pytest
import shrunken
import torch
from real_projects import change, config_text
from toy_sets import write_coco, write_others, write_videos, write_voc

from lab import Result, assert_same_run
from specgen.cli import main

BASES = ["mmcv", "mmengine"]
COUNTING_HOOK = """
from mmcv.runner import HOOKS, Hook

@HOOKS.register_module()
class Counting(Hook):
    def after_train_iter(self, runner):
        runner.outputs["log_vars"]["place"] = runner.iter
        runner.log_buffer.update({"rate": runner.current_lr()[0]})
"""


def imported(lab, config, more=""):
    path, spec = lab.write("config.py", config_text(config)), lab.folder / "exp.yaml"
    assert main(["import", str(path), "-o", str(spec), "--strict", "--force"]) == 0
    spec.write_text(spec.read_text() + more)
    return lab.render(spec).path


def assert_close_weights(ours, theirs):
    floats = {name: value for name, value in ours.items() if value.is_floating_point()}
    for name, value in floats.items():
        gap = (value - theirs[name]).abs().max()
        assert gap <= 1e-6 * max(1, value.abs().max()), name


def their_scores(folder, name):
    (log,) = [*folder.rglob("*.log.json"), *folder.rglob("scalars.json")]
    records = map(json.loads, log.read_text().splitlines())
    return [record[name] for record in records if name in record]


def compare(lab, project, config, metrics, decimals):
    """Returns our run. The project rounds its scores to `decimals`."""
    script = imported(lab, config)
    output = project.run(lab.folder, "recorded", script)
    assert "init_weights" not in output and "WARNING: " not in output
    project.run(lab.folder, "replayed", script, "config.py")
    ours, theirs = (
        json.loads((lab.folder / f"{side}.json").read_text())["losses"]
        for side in ("ours", "theirs")
    )
    assert len(ours) >= 6 and ours == pytest.approx(theirs, rel=1e-6)
    result = Result([0], output, lab.folder / "ours")
    weights = torch.load(lab.folder / "theirs.pth")
    assert_close_weights(result.weights, weights)
    with pytest.raises(AssertionError):
        assert_close_weights(
            torch.load(lab.folder / "start.pth")["state_dict"], weights
        )
    for our_name, their_name in metrics.items():
        expected = their_scores(lab.folder / "theirs", their_name)
        found = result.column(our_name, "val")
        assert found == pytest.approx(expected, abs=0.51 * 10**-decimals), our_name
    assert max(result.metrics[name] for name in metrics) > 10**-decimals
    return result


def assert_resumes_theirs(lab, project, config, checkpoint):
    """Its rest has the recorded run's batches, since those follow from the position."""
    path = f"theirs/{checkpoint}"
    start = (
        {"load_from": path, "resume": True}
        if project.is_engine
        else {"resume_from": path}
    )
    script = imported(lab, config | start)
    output = project.run(lab.folder, "run", script, "--work-dir", "resumed")
    assert f"Resumed from {path} at iteration 3." in output
    weights = Result([0], output, lab.folder / "resumed").weights
    assert_close_weights(weights, torch.load(lab.folder / "theirs.pth"))


@pytest.mark.parametrize(
    "name", ["faster_rcnn", "mask_rcnn", "retinanet", "yolox", "detr"]
)
@pytest.mark.parametrize("base", BASES)
def test_detectors(lab, projects, base, name):
    project = projects(base, "mmdet")
    write_coco(lab.folder / "data/coco", shrunken.CLASSES)
    config = shrunken.detector(project, name)
    kinds = ["bbox", "segm"][: 1 + (name == "mask_rcnn")]
    ends = (
        "",
        "_50",
        "_75",
        "_s",
        "_m",
    )  # Sizes go by the file's areas, not the boxes.
    names = [f"{kind}_mAP{end}" for kind in kinds for end in ends]
    metrics = {name: "coco/" * project.is_engine + name for name in names}
    result = compare(lab, project, config, metrics, 3 if project.is_engine else 4)
    if name == "yolox":
        assert result.column("epoch", "val") == [2, 3, 4]
        assert list(map(bool, result.column("loss_l1"))) == [False, False, True, True]
    if name == "detr":
        assert_resumes_theirs(lab, project, config, "epoch_1.pth")
    if name in ("faster_rcnn", "yolox"):
        assert_goes_back(lab, project, result)


def assert_goes_back(lab, project, result):
    picture = min((lab.folder / "data/coco/val2017").iterdir())
    project.run(
        lab.folder, "classes_in_inference", "config.py", "ours/latest.pth", picture
    )
    assert json.loads((lab.folder / "classes.json").read_text()) == [*shrunken.CLASSES]
    flags = ["--work-dir", "tested"] + ["--eval", "bbox"] * (not project.is_engine)
    project.run(lab.folder, "tool", "test.py", "config.py", "ours/latest.pth", *flags)
    (path,) = (
        p for p in (lab.folder / "tested").rglob("*.json") if "vis" not in p.parent.name
    )
    scores = json.loads(path.read_text())
    score = (
        scores["coco/bbox_mAP_50"]
        if project.is_engine
        else scores["metric"]["bbox_mAP_50"]
    )
    assert score == pytest.approx(result.metrics["bbox_mAP_50"], abs=5.1e-4)


@pytest.mark.parametrize("base", BASES)
def test_proposals(lab, projects, base):
    project = projects(base, "mmdet")
    # With today's NumPy, mmdet's recall needs as many boxes and proposals in each picture.
    write_coco(lab.folder / "data/coco", shrunken.CLASSES, first=3)
    config = shrunken.detector(project, "rpn")
    theirs = "coco/" * project.is_engine + "AR@100"
    compare(lab, project, config, {"AR@100": theirs}, 4)


@pytest.mark.parametrize("base", BASES)
def test_a_detector_on_pascal_voc(lab, projects, base):
    project = projects(base, "mmdet")
    write_voc(lab.folder / "data/VOCdevkit")
    config = shrunken.detector(project, "voc")
    compare(lab, project, config, {"mAP": "pascal_voc/" * project.is_engine + "mAP"}, 5)


def test_a_projects_constructor_makes_the_groups_of_layer_decay(lab, projects):
    project = projects("mmengine", "mmpretrain")
    write_others(lab.folder / "data")
    config = shrunken.transformer(project)
    result = compare(lab, project, config, {"accuracy/top1": "accuracy/top1"}, 4)
    groups = result.checkpoint()["optimizer"]["param_groups"]
    assert len({group["lr"] for group in groups}) == 4
    assert_resumes_theirs(lab, project, config, "epoch_1.pth")


def test_mmcls_with_its_sampler_its_policy_and_a_hook_of_the_users(lab, projects):
    project = projects("mmcv", "mmcls")
    write_others(lab.folder / "data")
    lab.write("mine.py", COUNTING_HOOK)
    script = imported(lab, shrunken.old_classifier(project))
    output = project.run(lab.folder, "run", script, "--work-dir", "ours")
    result = Result([0], output, lab.folder / "ours")
    assert result.column("rate") == pytest.approx(result.column("lr"))
    assert result.column("lr") == pytest.approx([0.1] * 3 + [0.01] * 3 + [0.001] * 3)
    assert result.column("place") == [*range(9)]
    assert result.checkpoint()["meta"]["CLASSES"] == ["a", "b", "c"]
    assert "accuracy_top-1" in result.metrics and "WARNING: " not in output


def test_videos_are_grouped_by_their_first_frame(lab, projects):
    project = projects("mmengine", "mmdet")
    write_videos(lab.folder / "data/youtube_vis_2019")
    config = project.stock("mask2former_vis/mask2former_r50_8xb2-8e_youtubevis2019.py")
    channels = {"model.track_head.in_channels": [8, 16, 32, 64]}
    small = {"**.num_layers": 1, "**.num_points": 4, "**.scale": (96, 64)}
    script = imported(lab, change(config, shrunken.RESNET | channels | small))
    assert "mmengine_groups(train_set)" in script.read_text()
    assert "finished at iteration 3" in project.run(
        lab.folder, "run", script, "--smoke"
    )


def test_a_segmentor(lab, projects):
    project = projects("mmengine", "mmseg")
    write_others(lab.folder / "data")
    config = shrunken.segmentor(project)
    result = compare(lab, project, config, {k: k for k in ("mIoU", "aAcc")}, 6)
    facts = result.checkpoint()["meta"]["dataset_meta"]
    assert (facts["classes"][1], facts["palette"][1]) == ("red cell", [0, 0, 9])
    assert_resumes_theirs(lab, project, config, "iter_3.pth")


def test_a_classifier(lab, projects):
    project = projects("mmengine", "mmpretrain")
    write_others(lab.folder / "data")
    config = shrunken.classifier(project)
    compare(lab, project, config, {"accuracy/top1": "accuracy/top1"}, 4)
    assert_resumes_theirs(lab, project, config, "epoch_1.pth")


def test_a_restorer(lab, projects):
    project = projects("mmcv", "mmedit")
    write_others(lab.folder / "data")
    compare(lab, project, shrunken.restorer(project), {"PSNR": "PSNR"}, 5)


@pytest.mark.parametrize(
    ("base", "name"), [("mmcv", "faster_rcnn"), ("mmengine", "mask_rcnn")]
)
def test_a_killed_detector_resumes_exactly_on_two_ranks(lab, projects, base, name):
    project = projects(base, "mmdet")
    write_coco(lab.folder / "data/coco", shrunken.CLASSES, count=12)
    config = shrunken.detector(project, name)
    hooks = config["default_hooks"] if project.is_engine else config
    saving = hooks["checkpoint" if project.is_engine else "checkpoint_config"]
    saving |= {"interval": 2, "by_epoch": False}
    if project.is_engine:
        config["train_dataloader"]["sampler"] = {"type": "ClassAwareSampler"}
    script = imported(lab, config)
    project.run(lab.folder, "on_two_ranks", script, "whole")
    project.run(lab.folder, "on_two_ranks", script, "killed", 6)
    output = project.run(lab.folder, "on_two_ranks", script, "killed")
    assert "at iteration 4." in output
    assert_same_run(*(Result([0], "", lab.folder / w) for w in ("whole", "killed")))
