"""Hugging Face's detectors on the built-in datasets, against their own processors."""

import json

import pytest
import torch
from PIL import Image, ImageDraw

from lab import ROOT, call

pytestmark = pytest.mark.slow

SIZES = [(96, 64), (64, 96), (128, 96), (96, 96)]
NAMES = ["RBC", "WBC", "Platelets"]
VOC = {"type": "voc", "root": "voc", "split": "train", "classes": NAMES}
LOADED = call(
    "transformers.AutoModelForObjectDetection.from_pretrained", _args_=["tiny"]
)
SPEC = {
    "model": LOADED,
    "data": {"train": VOC, "val": VOC, "batch_size": 4, "shuffle": False},
    "epochs": 1,
    "optimizer": {"type": "AdamW", "lr": 0.001},
    "eval": {"type": ["coco", "loss"]},
}


def prepare(lab, kind, sizes=SIZES):
    """A tiny detector, and pictures of several sizes with two boxes each."""
    from toys.hub import save_detector

    save_detector(kind, lab.folder / "tiny", len(NAMES))
    pictures, annotations = [], []
    for number, size in enumerate(sizes):
        boxes = [(4 + number, 8, 30, 40), (32, 20 + number, 60, 56)]
        labels = [number % 3, 2]
        pictures.append(
            picture := Image.linear_gradient("L").resize(size).convert("RGB")
        )
        objects = ""
        for box, label in zip(boxes, labels, strict=True):
            ImageDraw.Draw(picture).rectangle(box, ["red", "green", "blue"][label])
            corners = zip(("xmin", "ymin", "xmax", "ymax"), box, strict=True)
            text = "".join(f"<{key}>{value}</{key}>" for key, value in corners)
            objects += (
                f"<object><name>{NAMES[label]}</name><bndbox>{text}</bndbox></object>"
            )
        lab.write(
            f"voc/Annotations/{number}.xml", f"<annotation>{objects}</annotation>"
        )
        picture.save(lab.write(f"voc/JPEGImages/{number}.png", ""))
        entries = [
            {"bbox": [x, y, right - x, bottom - y], "category_id": label, "area": 1}
            for (x, y, right, bottom), label in zip(boxes, labels, strict=True)
        ]
        annotations.append({"image_id": number, "annotations": entries})
    for split in ("train", "val"):
        names = "\n".join(map(str, range(len(sizes))))
        lab.write(f"voc/ImageSets/Main/{split}.txt", names)
    return pictures, annotations


@pytest.mark.parametrize(
    "kind", ["Detr", "ConditionalDetr", "DeformableDetr", "Yolos", "RTDetr"]
)
def test_loss_and_boxes_are_those_of_the_models_own_processor(lab, kind):
    import transformers

    # These two take no mask, so their processors need pictures of one size.
    sizes = [(96, 96)] * 4 if kind in ("Yolos", "RTDetr") else SIZES
    pictures, annotations = prepare(lab, kind, sizes)
    script = lab.script(SPEC)
    result = script.run()
    tested = script.run("--test", "work/latest.pth")
    found = json.loads((result.folder / "test/predictions.json").read_text())

    model = transformers.AutoModelForObjectDetection.from_pretrained(
        lab.folder / "tiny"
    )
    model.load_state_dict(result.weights)
    processor = getattr(transformers, f"{kind}ImageProcessor")(do_resize=False)
    with torch.no_grad():
        inputs = processor(pictures, return_tensors="pt")
        # The processor's own labels are shares of the padded picture, which the model's are not.
        inputs["labels"] = [
            processor([picture], annotations=[own], return_tensors="pt")["labels"][0]
            for picture, own in zip(pictures, annotations, strict=True)
        ]
        outputs = model(**inputs)
    assert tested.test_metrics["loss"] == pytest.approx(outputs.loss.item(), rel=1e-4)
    shapes = [size[::-1] for size in sizes]
    chosen = processor.post_process_object_detection(outputs, 0, shapes)
    for number, expected in enumerate(chosen):
        own = [entry for entry in found if entry["image_id"] == number]
        assert len(own) == len(expected["scores"]) > 0
        corners = expected["boxes"]
        rows = torch.column_stack(
            [expected["labels"] + 1, expected["scores"], corners[:, :2]]
            + [corners[:, 2:] - corners[:, :2]]
        )
        listed = torch.tensor([[e["category_id"], e["score"], *e["bbox"]] for e in own])
        assert (listed[:, None] - rows).abs().amax(2).amin(0).max() < 1e-2


@pytest.mark.parametrize("kind", ["Detr", "Yolos"])
def test_mixed_sizes_train_on_two_ranks_and_resume_exactly(lab, kind):
    prepare(lab, kind)
    script = lab.script(
        SPEC, epochs=12, data__batch_size=2, eval__every="6 epochs", log="1 iter"
    )
    whole = script.run(ranks=2, work="whole")
    first, last = whole.column("loss", "val")
    assert last < first
    again = script.run("--resume-from", "whole/epoch_6.pth", ranks=2)
    assert again.weights.keys() == whole.weights.keys()
    assert all(again.weights[name].equal(whole.weights[name]) for name in whole.weights)
    assert again.metrics == whole.metrics


def test_the_example_trains_and_then_predicts_on_a_folder(lab):
    prepare(lab, "Detr")
    script = lab.render(ROOT / "spec/examples/detr.yaml")
    flags = ["--base", "tiny", "--data-root", "voc", "--epochs", 2]
    flags += ["--pictures", "voc/JPEGImages"]
    assert "mAP" in script.run(*flags).metrics
    tested = script.run(*flags, "--test", "work/latest.pth")
    found = json.loads((tested.folder / "test/predictions.json").read_text())
    assert {entry["file"] for entry in found} == {f"{n}.png" for n in range(4)}
    assert all(entry["class"] == NAMES[entry["category_id"] - 1] for entry in found)
    assert len(list(tested.folder.glob("test/images/*.png"))) == 4


def test_a_detector_is_handed_on_with_its_class_names(lab):
    import transformers

    prepare(lab, "Detr")
    script = lab.script(SPEC, export=["pretrained", "safetensors"])
    result = script.run()
    script.run("--export", "work/latest.pth")
    loaded = transformers.AutoModelForObjectDetection.from_pretrained(
        result.folder / "export"
    )
    assert list(loaded.config.id2label.values()) == NAMES
    assert all(v.equal(result.weights[k]) for k, v in loaded.state_dict().items())


def test_a_model_with_too_few_labels_is_refused(lab):
    prepare(lab, "Detr")
    model = LOADED | {"num_labels": 2, "ignore_mismatched_sizes": True}
    output = lab.script(SPEC, model=model).fail().output
    assert "3 or more classes; `num_labels` is 2" in output


def test_images_are_normalised_once(lab):
    prepare(lab, "Detr")
    imagenet = {"mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}
    own = VOC | {"transforms": call("torchvision.transforms.v2.Normalize", **imagenet)}
    data = {"data__train": own, "data__val": own}
    assert "`data.normalized: true`" in lab.script(SPEC, **data).fail().output
    told = lab.script(SPEC, **data, data__normalized=True).run(work="told")
    by_script = lab.script(SPEC).run(work="by_script")
    assert told.column("loss") == pytest.approx(by_script.column("loss"))
