"""The examples of today's recipes, with models that need no download."""

import json
import runpy
import sys

import pytest
import torch
from PIL import Image
from torch.utils.data import default_collate

from examples.shapes import Shapes
from lab import ROOT

pytestmark = pytest.mark.slow


def example(lab, name):
    return lab.render(ROOT / f"spec/examples/{name}.yaml")


def write_folders(lab):
    for split, shapes in (("train", Shapes(96)), ("val", Shapes(12, seed=1))):
        for index in range(len(shapes)):
            image, label = shapes[index]
            path = lab.write(
                f"data/cells/{split}/{shapes.classes[label]}/{index}.png", ""
            )
            Image.fromarray((255 * image).byte().permute(1, 2, 0).numpy()).save(path)


def names_in(script, monkeypatch, *flags):
    monkeypatch.chdir(script.lab.folder)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    names = runpy.run_path(str(script.path))
    names["make_parser"]().parse_args(list(map(str, flags)), names["args"])
    return names


def test_timms_recipe_follows_a_loop_written_by_hand(lab, monkeypatch):
    import timm
    from timm.data import Mixup
    from timm.loss import SoftTargetCrossEntropy
    from timm.optim import create_optimizer_v2
    from timm.scheduler import CosineLRScheduler
    from timm.utils import ModelEmaV3

    write_folders(lab)
    model = timm.create_model("resnet18", num_classes=3)
    torch.save(model.state_dict(), lab.folder / "start.pth")
    flags = ["--no-pretrained", "--size", 32, "--epochs", 3]
    script = example(lab, "timm_recipe")
    result = script.run(*flags, "--load-from", "start.pth")

    own = names_in(script, monkeypatch, *flags)  # It gives the batches, and no more.
    dataset = own["build_train_set"]()
    mixup = Mixup(mixup_alpha=0.2, cutmix_alpha=1, label_smoothing=0.1, num_classes=3)
    optimizer = create_optimizer_v2(model, "adamw", 2e-3, 0.05, layer_decay=0.8)
    scheduler, average = CosineLRScheduler(optimizer, 3), ModelEmaV3(model, decay=0.98)
    threads, iteration = torch.get_num_threads(), 0
    torch.set_num_threads(1)
    for epoch in range(3):
        for indices in own["sample_order"](96, epoch).reshape(3, 32):
            own["reseed"](f"0 load {iteration} 0")
            batch = default_collate([dataset[index] for index in indices])
            own["reseed"](0, iteration, 0)
            images, shares = mixup(*batch)
            optimizer.zero_grad()
            SoftTargetCrossEntropy()(model(images), shares).backward()
            optimizer.step()
            average.update(model)
            iteration += 1
        scheduler.step(epoch + 1)
    torch.set_num_threads(threads)
    trained = result.checkpoint()["ema"]["raw"]
    for found, expected in ((trained, model), (result.weights, average.module)):
        for name, value in expected.state_dict().items():
            if value.is_floating_point():
                torch.testing.assert_close(found[name], value, rtol=1e-6, atol=1e-6)
    script.run(*flags, "--export", "work/latest.pth")
    assert (result.folder / "export/model.onnx").exists()


def test_lora_has_small_checkpoints_and_an_adapter_that_peft_loads(lab, monkeypatch):
    from peft import PeftModel
    from transformers import AutoModelForImageClassification

    from toys.hub import save_dinov2

    write_folders(lab)
    save_dinov2(lab.folder / "tiny")
    script, flags = example(lab, "lora"), [
        "--base",
        "tiny",
        "--size",
        16,
        "--epochs",
        6,
    ]
    result = script.run(*flags, ranks=2)
    assert result.metrics["top1"] > 0.9
    again = script.run(
        *flags, "--resume-from", "work/epoch_3.pth", ranks=2, work="again"
    )
    assert all(
        again.weights[name].equal(result.weights[name]) for name in result.weights
    )
    script.run(*flags, "--test", "work/latest.pth")
    script.run(*flags, "--export", "work/latest.pth")
    adapter = result.folder / "export/adapter_model.safetensors"
    assert (result.folder / "latest.pth").stat().st_size < 4 * adapter.stat().st_size

    dataset = names_in(script, monkeypatch, *flags)["build_val_set"]()
    base = AutoModelForImageClassification.from_pretrained("tiny", num_labels=3)
    with torch.no_grad():
        loaded = PeftModel.from_pretrained(base, adapter.parent)
        logits = loaded(default_collate(list(dataset))[0]).logits
    tested = json.loads((result.folder / "test/predictions.json").read_text())
    assert logits.tolist() == [pytest.approx(p["scores"], abs=1e-6) for p in tested]


def test_a_student_learns_from_its_teacher_alone(lab):
    teacher = example(lab, "digits").run(work="work_dirs/digits")
    result = example(lab, "distill").run("--epochs", 4, ranks=2)
    assert result.metrics["top1"] > 0.9
    for name, value in teacher.weights.items():
        assert result.weights[f"teacher.{name}"].equal(value)


def test_an_adapter_without_its_new_head_is_not_exported(lab):
    from toys.hub import save_dinov2

    write_folders(lab)
    save_dinov2(lab.folder / "tiny")
    text = (ROOT / "spec/examples/lora.yaml").read_text()
    script = lab.render(lab.write("lora.yaml", text.replace("[classifier]", "[]")))
    flags = ["--base", "tiny", "--size", 16, "--epochs", 1]
    script.run(*flags)
    assert (
        "modules_to_save" in script.fail(*flags, "--export", "work/latest.pth").output
    )
