"""Each variant's spec runs, and does what sets that variant apart."""

import json
import re
from itertools import groupby

import pytest
import torch
from PIL import Image

from lab import ROOT, assert_same, assert_same_result
from toys.faults import read_trace

FOLDER = ROOT / "spec/variants"
GUARD = 'if __name__ == "__main__":\n'
TRACED = {"env": {"TRACE": "trace"}}


def render(lab, name, changes="checkpoint: {keep: 9}"):
    """The variant's script, with a spy that traces its batches and samples."""
    path = FOLDER / f"{name}.yaml"
    if changes and name != "editing_test":
        path = lab.write("child.yaml", f"extends: {json.dumps(str(path))}\n{changes}")
    script = lab.render(path)
    spy = "    from toys.spying import install\n    install()\n"
    script.path.write_text(script.text.replace(GUARD, GUARD + spy))
    return script


def run(lab, name, *flags, **options):
    result = render(lab, name).run(*flags, **TRACED, **options)
    assert result.status == "finished"
    return result


def traced(lab, kind):
    return read_trace(lab.folder / "trace", kind)


def batch_sizes(lab, phase="train"):
    return [len(shapes) for _, shapes, _ in traced(lab, phase)]


def group_settings(result):
    groups = result.checkpoint("epoch_2.pth")["optimizer"]["param_groups"]
    return {(round(group["lr"], 6), group["weight_decay"]) for group in groups}


def phases(lab):
    kinds = [json.loads(line)[0] for line in (lab.folder / "trace").open()]
    kinds = [kind for kind in kinds if not kind.startswith("draw")]
    return [(kind, len(list(same))) for kind, same in groupby(kinds)]


def test_every_variant_is_short_tested_and_documented():
    page, tests = (ROOT / "docs/variants.md").read_text(), "\n".join(globals())
    paths = sorted(FOLDER.glob("[a-z]*.yaml"))
    assert len(paths) == 19
    for path in paths:
        assert len(path.read_text().splitlines()) <= 13
        assert f"spec/variants/{path.name}" in page
        assert re.search(rf"^test_{path.stem}$", tests, re.MULTILINE)


def test_non_dist(lab):
    result = run(lab, "non_dist")
    assert batch_sizes(lab) == ([8] * 6 + [2]) * 3
    assert len({pid for *_, pid in traced(lab, "draw 0")}) == 2
    assert group_settings(result) == {(0.05, 1e-4), (0.1, 1e-4), (0.05, 0)}
    assert result.column("acc")[-1] == 1
    assert result.column("lr")[-1] == pytest.approx(0.005)
    assert result.checkpoints == [f"epoch_{n}.pth" for n in (1, 2, 3)] + ["latest.pth"]


def test_non_dist_plain_optimizer(lab):
    assert group_settings(run(lab, "non_dist_plain_optimizer")) == {(0.05, 1e-4)}


def test_non_dist_video(lab):
    result = run(lab, "non_dist_video")
    assert [shapes for _, shapes, _ in traced(lab, "train")] == [
        [[3, 4, 16, 16]] * 4
    ] * 18
    assert group_settings(result) == {(0.05, 1e-4)}


def test_single_gpu(lab):
    run(lab, "single_gpu")
    drawn = sorted(index for _, index, *_ in traced(lab, "draw 0"))
    assert drawn == sorted([*range(0, 50, 2)] * 3)
    assert batch_sizes(lab) == ([8] * 6 + [2]) * 3
    assert "dist" in render(lab, "single_gpu").fail(ranks=2, work="two").output


def test_non_dist_empty_cache(lab):
    result = run(lab, "non_dist_empty_cache")
    assert phases(lab) == [
        ("empty_cache", 1),
        *[("train", 7), ("empty_cache", 2)] * 2,
        ("train", 7),
        ("empty_cache", 1),
    ]
    assert "start epoch 0  step 0/21" in result.output


def test_non_dist_fp16(lab):
    result = run(lab, "non_dist_fp16")
    assert {autocast for *_, autocast in traced(lab, "train")} == {True}
    assert result.checkpoint()["scaler"]["scale"] == 512
    assert result.column("acc")[-1] == 1


def test_non_dist_gpu_list(lab):
    run(lab, "non_dist_gpu_list")
    assert batch_sizes(lab) == ([12] * 4 + [2]) * 3


def test_non_dist_drop_last(lab):
    run(lab, "non_dist_drop_last")
    assert batch_sizes(lab) == [12] * 12


def test_non_dist_workflow(lab):
    result = run(lab, "non_dist_workflow")
    assert phases(lab) == [("train", 7), ("val", 4)] * 3
    assert len(traced(lab, "draw 1")) == 13 * 3
    first, _, last = result.column("loss", "val")
    assert last < first
    assert result.checkpoint()["scaler"]["scale"] == 512


def test_non_dist_extra_checkpoint(lab):
    assert "default=500" in render(lab, "non_dist_extra_checkpoint").text
    result = run(lab, "non_dist_extra_checkpoint", "--extra-every", 10)
    numbered = {f"iter_{n}.pth" for n in (7, 10, 14, 20, 21)}
    assert set(result.checkpoints) == numbered | {"latest.pth"}


def test_non_dist_validate(lab):
    records = run(lab, "non_dist_validate").records("val")
    assert [{"loss", "top1"} <= record.keys() for record in records] == [True] * 3
    assert records[-1]["top1"] > 0.9


def under_torchrun(lab, name):
    result = render(lab, name).torchrun(ranks=2, **TRACED)
    drawn = traced(lab, "draw 0")
    orders = [[i for rank, i, *_ in drawn if rank == own] for own in (0, 1)]
    assert sorted(orders[0][:24] + orders[1][:24]) == list(range(48))
    assert orders[0][:24] != orders[0][24:48]
    assert len(traced(lab, "draw 1")) == 13 * 3
    return result


@pytest.mark.slow
def test_dist_coco(lab):
    result = under_torchrun(lab, "dist_coco")
    assert result.metrics["bbox_mAP_50"] > 0.3
    assert len(group_settings(result)) == 3


@pytest.mark.slow
def test_dist_voc(lab):
    result = under_torchrun(lab, "dist_voc")
    assert result.metrics["mAP"] > 0.3
    assert group_settings(result) == {(0.05, 1e-4)}


@pytest.mark.slow
def test_dist_recall(lab):
    metrics = under_torchrun(lab, "dist_recall").metrics
    assert metrics["recall@100/0.50"] > 0.8
    assert 0 < metrics["AR@100"] <= metrics["AR@1000"] < 1


def adam_steps(result):
    optimizers = result.checkpoint()["optimizer"]
    return {
        name: {int(state["step"]) for state in saved["state"].values()}
        for name, saved in optimizers.items()
    }


def test_editing_iters(lab):
    result = run(lab, "editing_iters")
    assert adam_steps(result) == {"generator": {30}, "discriminator": {30}}
    assert result.column("step", "val") == [10, 20, 30]
    assert Image.open(result.folder / "visuals/iter_20.png").size == (3 * 26, 4 * 18)
    assert len(list(result.folder.glob("eval_visuals/*.png"))) == 3
    flags = ["--resume-from", result.folder / "iter_20.pth"]
    resumed = run(lab, "editing_iters", *flags, work="resumed")
    assert adam_steps(resumed) == {"generator": {10}, "discriminator": {10}}
    by_epoch = render(lab, "editing_iters", "iters: null\nepochs: 1")
    assert by_epoch.run(work="by_epoch").checkpoint()["meta"]["iter"] == 12


def test_editing_epochs(lab):
    result = run(lab, "editing_epochs", ranks=2)
    assert result.column("step", "val") == [10, 18]
    assert all("psnr" in r and "loss_g" not in r for r in result.records("val"))
    flags = ["--resume-from", result.folder / "epoch_2.pth"]
    resumed = run(lab, "editing_epochs", *flags, ranks=2, work="resumed")
    assert adam_steps(resumed) == {"generator": {18}, "discriminator": {18}}
    assert_same(resumed.weights, result.weights)


def test_editing_test(lab):
    from examples.shape_models import Restorer

    script = render(lab, "editing_test")
    assert "There are no weights to test" in script.fail().output
    torch.save(Restorer().state_dict(), lab.folder / "weights.pth")
    result = script.run("--test", "weights.pth", **TRACED)
    views = [shapes[0][1:] for _, shapes, _ in traced(lab, "val")]
    assert sorted(views) == [[16, 24]] * 12 + [[24, 16]] * 12
    sizes = [Image.open(path).size for path in result.folder.glob("test/images/*")]
    assert (sizes, result.checkpoints) == ([(24, 16)] * 3, [])


@pytest.mark.parametrize("ranks", [pytest.param(1, marks=pytest.mark.slow), 2])
def test_bevfusion(lab, ranks):
    result = run(lab, "bevfusion", ranks=ranks)
    noise = [noise for rank, _, noise, _ in traced(lab, "draw 0") if rank == 0]
    assert noise == [0.3] * (100 // ranks) + [0] * (50 // ranks)
    assert set(batch_sizes(lab, "val")) == {1}
    assert {autocast for *_, autocast in traced(lab, "train")} == {True}
    saved = result.checkpoint()
    assert saved["scaler"]["_growth_tracker"] == -(-saved["meta"]["iter"] // 2)
    assert min(result.column("momentum")) < 0.85 < result.column("momentum")[-1]
    assert result.output.count("Weight norm") == 3
    assert len(result.column("top1", "val")) == 3


def test_train_detector(lab):
    result = run(lab, "train_detector", ranks=2)
    for _, shapes, _ in traced(lab, "train"):
        assert len({tuple(shape) for shape in shapes}) == 1
    assert len({pid for *_, pid in traced(lab, "draw 0")}) == 2
    meta = result.checkpoint()["meta"]
    assert (meta["exp_name"], meta["CLASSES"][0]) == ("train_detector", "red")
    assert min(result.column("momentum")) < 0.85 < result.column("momentum")[-1]
    assert result.output.count("Weight norm") == 3
    assert result.metrics["bbox_mAP_50"] > 0.3
    by_iters = render(lab, "train_detector", "epochs: null\niters: 2").run(work="iters")
    assert by_iters.checkpoint()["meta"]["iter"] == 2


@pytest.mark.slow
@pytest.mark.parametrize(
    "path", sorted(FOLDER.glob("[a-z]*.yaml")), ids=lambda path: path.stem
)
def test_the_full_form_of_each_variant_gives_the_same(lab, path):
    plain, full = (
        lab.script({"extends": str(path), "script": form}) for form in ("plain", "full")
    )
    ranks = 2 if "RANKS" in plain.text else 1
    if path.stem != "editing_test":
        results = plain.run(ranks=ranks), full.run(ranks=ranks, work="full")
        assert_same_result(*results)
        return
    weights = lab.render(path.with_stem("editing_iters")).run().folder / "latest.pth"
    outputs = []
    for work, script in (("plain", plain), ("full", full)):
        folder = script.run("--test", weights, ranks=ranks, work=work).folder / "test"
        images = {file.name: file.read_bytes() for file in folder.glob("images/*")}
        outputs.append((images, json.loads((folder / "predictions.json").read_text())))
    assert outputs[0] == outputs[1] and len(outputs[0][0]) == 3
