"""Real torch 1.13 and 2.4. `make test-old-torch` builds their environments."""

import json
import signal

import pytest
import torch

from lab import ROOT, VAL, assert_same, assert_same_result, assert_same_run, call
from options import ONE_OF_EACH, PLAIN_ONE_OF_EACH, combine, ranks_for

TODAY = {"ON_TODAYS_TORCH": 1}


@pytest.mark.parametrize("number", range(len(ONE_OF_EACH)))
def test_every_option_survives_a_kill_on_two_ranks(lab, version, number):
    row = ONE_OF_EACH[number]
    if version == "1.13" and row["precision"] in ("fp16", "fixed"):
        row = row | {"precision": "fp32"}
    ranks = ranks_for(row, 2)
    script = lab.script(combine(row), torch=version, checkpoint="2 iters")
    unbroken = script.run(ranks=ranks, work="unbroken")
    killed = script.start(ranks=ranks, env={"TRIP": "step 5 SIGKILL"}).wait()
    assert -signal.SIGKILL in killed.codes
    assert_same_run(unbroken, script.run(ranks=ranks))


@pytest.mark.parametrize("number", range(len(PLAIN_ONE_OF_EACH)))
def test_every_option_of_a_plain_script_survives_a_kill(lab, version, number):
    row = PLAIN_ONE_OF_EACH[number]
    if version == "1.13" and row["precision"] in ("fp16", "fixed"):
        row = row | {"precision": "fp32"}
    ranks = ranks_for(row, 1 + number % 2)
    options = {"torch": version, "checkpoint": "2 iters"}
    full = lab.script(combine(row), **options).run(ranks=ranks, work="full")
    script = lab.script(combine(row), **options, script="plain")
    killed = script.start(ranks=ranks, env={"TRIP": "step 5 SIGKILL"}).wait()
    assert -signal.SIGKILL in killed.codes
    assert_same_result(full, script.run(ranks=ranks))


@pytest.mark.parametrize(
    "name",
    ["examples/digits", "examples/gan", "examples/super_resolution"]
    + ["variants/train_detector", "variants/dist_coco", "variants/editing_iters"],
)
def test_the_examples_get_through_their_trials(lab, version, name):
    parent = json.dumps(str(ROOT / f"spec/{name}.yaml"))
    path = lab.write("exp.yaml", f'extends: {parent}\ntorch: "{version}"\n')
    assert "finished" in lab.render(path).run("--smoke").output


@pytest.mark.parametrize("form", ["full", "plain"])
def test_a_built_in_dataset_trains_and_is_scored(lab, version):
    from PIL import Image

    Image.new("RGB", (32, 32), "red").save(lab.write("images/1.png", ""))
    box = {"id": 1, "image_id": 1, "category_id": 1, "bbox": [4, 4, 16, 16]}
    box["segmentation"] = [[4, 4, 20, 4, 20, 20]]
    file = {"images": [{"id": 1, "file_name": "1.png", "width": 32, "height": 32}]}
    file |= {"annotations": [box], "categories": [{"id": 1, "name": "square"}]}
    lab.write("boxes.json", json.dumps(file))
    data = {
        "type": "coco",
        "images": "images",
        "annotations": "boxes.json",
        "masks": True,
    }
    model = call("torchvision.models.detection.fasterrcnn_mobilenet_v3_large_320_fpn")
    script = lab.script(
        torch=version,
        model=model | {"num_classes": 2, "weights_backbone": None},
        forward="loss_dict",
        epochs=1,
        data={"train": [data] * 2, "val": data, "batch_size": 2},
        eval={"type": ["coco", "voc"], "save_images": 1},
    )
    assert {"mAP", "bbox_mAP"} <= script.run().metrics.keys()


def test_checkpoints_pass_between_versions(lab, version):
    options = {"optimizer": {"type": "AdamW", "lr": 0.01}, "data__val": VAL}
    options |= {"eval": "accuracy", "hooks": ["ema"], "export": "safetensors"}
    old, new = lab.script(**options, torch=version), lab.script(**options)
    new.run(env=TODAY | {"TRIP": "step 3 SIGTERM"})
    assert "Resumed" in old.run(env={"TRIP": "step 4 SIGTERM"}).output
    result = new.run(env=TODAY)
    assert_same(result.weights, new.run(work="unbroken", env=TODAY).weights, 1e-3)
    assert old.run("--test", "work/latest.pth").test_metrics == result.metrics
    old.run("--export", "work/latest.pth")


@pytest.mark.parametrize("tool", ["lightning", "mmengine", "timm"])
def test_other_tools_files_load(lab, version, tool):
    path = str(ROOT / f"tests/data/foreign/{tool}.pth")
    script = lab.script(torch=version, load_from=path)
    assert "Missing keys: []" in script.run("--smoke").output


class Payload:
    def __reduce__(self):
        return open, ("ran", "w")


@pytest.mark.parametrize("is_zip", [True, False])
@pytest.mark.parametrize("env", [{}, TODAY], ids=["old", "today"])
def test_code_in_a_checkpoint_is_not_run(lab, version, is_zip, env):
    weights = torch.load(ROOT / "tests/data/foreign/bare.pth")
    path = lab.write("payload.pth", "")
    content = {"state_dict": weights, "extra": Payload()}
    torch.save(content, path, _use_new_zipfile_serialization=is_zip)
    script = lab.script(torch=version, load_from=str(path), script="full")
    assert "Missing keys: []" in script.run("--smoke", env=env).output
    assert "io.open" in script.fail("--resume-from", str(path), env=env).output
    plain = lab.script(torch=version, script="plain")
    assert "io.open" in plain.fail("--resume-from", str(path), env=env).output
    assert not list(path.parent.rglob("ran"))


def test_a_script_for_a_newer_torch_names_the_key(lab, version):
    assert "The spec's `torch`" in lab.script(dist="fsdp").fail().output
