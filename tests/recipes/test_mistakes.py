"""Predictions on a folder, class names, the worst samples, and the confusion matrix."""

import csv
import json

import pytest
import torch
from PIL import Image
from sklearn import metrics as sklearn_metrics

from lab import assert_same_run, call, ref

COLOURS = {"blue": (0, 0, 255), "grün": (0, 255, 0), "red": (255, 0, 0)}
TO_TENSOR = call("torchvision.transforms.ToTensor")
RESIZED = call(
    "torchvision.transforms.Compose",
    transforms=[call("torchvision.transforms.Resize", size=[8, 8]), TO_TENSOR],
)
NEW_PICTURES = {"type": "images", "root": "new", "transform": RESIZED}


def paint(lab, name, colour, size=(8, 8)):
    (lab.folder / name).parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", size, colour).save(lab.folder / name)


def folder_of(split):
    return call("torchvision.datasets.ImageFolder", root=split, transform=TO_TENSOR)


def classifier(lab, **changes):
    """It tells colours apart. Two held-out pictures lie in the wrong class's folder."""
    for name, colour in COLOURS.items():
        for number in range(4):
            for split in ("train", "val"):
                paint(lab, f"{split}/{name}/{name} {number}.png", colour)
    paint(lab, "val/blue/stray.png", COLOURS["red"])
    paint(lab, "val/grün/stray.png", (90, 60, 0))
    spec = {
        "model": call("toys.pictured.MeanColour"),
        "data__train": folder_of("train"),
        "data__val": folder_of("val"),
        "eval": "accuracy",
        "epochs": 4,
    }
    return lab.script(**spec | changes)


def read(result, name):
    return json.loads((result.folder / name).read_text())


@pytest.mark.both_forms
@pytest.mark.parametrize("ranks", [1, 2])
def test_predictions_name_their_file_and_class(lab, ranks):
    paint(lab, "new/b c.JPG", COLOURS["red"], (20, 9))
    paint(lab, "new/deep/er/ä.png", COLOURS["grün"])
    paint(lab, "new/.thumbnails/x.png", COLOURS["red"])
    Image.new("RGBA", (5, 5), (0, 0, 255, 255)).save(lab.folder / "new/a.webp")
    lab.write("new/notes.txt", "no picture")
    script = classifier(lab, data__test=NEW_PICTURES, data__val_batch_size=2)
    assert script.run().checkpoint()["meta"]["CLASSES"] == list(COLOURS)
    tested = script.run("--test", "work/latest.pth", ranks=ranks)
    assert [(p["file"], p["class"]) for p in read(tested, "test/predictions.json")] == [
        ("a.webp", "blue"),
        ("b c.JPG", "red"),
        ("deep/er/ä.png", "grün"),
    ]
    assert tested.test_metrics == {}
    assert "Skipping 1 other files, such as new/notes.txt" in tested.output


def test_a_spec_that_only_predicts_takes_the_names_from_the_checkpoint(lab):
    classifier(lab).run()
    paint(lab, "new/a.png", COLOURS["red"])
    spec = {"model": call("toys.pictured.MeanColour"), "data": {"test": NEW_PICTURES}}
    tested = lab.script(spec).run("--test", "work/latest.pth")
    (found,) = read(tested, "test/predictions.json")
    assert (found["file"], found["class"], found["label"]) == ("a.png", "red", 2)
    torch.save(tested.weights, lab.folder / "bare.pth")
    tested = lab.script(spec).run("--test", "bare.pth")
    assert "class" not in read(tested, "test/predictions.json")[0]


def test_bad_folders_are_named(lab):
    script = classifier(lab, data__test=NEW_PICTURES)
    script.run()
    assert "new is no folder" in script.fail("--test", "work/latest.pth").output
    lab.write("new/readme.md", "text")
    assert "new holds no images" in script.fail("--test", "work/latest.pth").output
    lab.write("new/page.jpg", "<html>Not found</html>")
    assert "new/page.jpg is no image" in script.fail("--test", "work/latest.pth").output
    assert "can only be `data.test`" in lab.error(data__train=NEW_PICTURES)


def test_class_names_are_found_inside_wrappers(lab):
    subset = call("torch.utils.data.Subset", dataset=folder_of("train"), indices=[0, 5])
    result = classifier(lab, data__train=[subset, subset]).run()
    assert result.checkpoint()["meta"]["CLASSES"] == list(COLOURS)


@pytest.mark.parametrize("ranks", [1, 2])
def test_the_worst_samples_are_drawn_under_their_own_names(lab, ranks):
    options = {"type": "accuracy", "save_images": {"count": 2, "pick": "worst"}}
    result = classifier(lab, eval=options).run(ranks=ranks)
    listed = read(result, "eval_visuals/worst.json")
    assert [(entry["file"], entry["picture"]) for entry in listed] == [
        ("val/blue/stray.png", "stray.png"),
        ("val/grün/stray.png", "stray_9.png"),
    ]
    assert len(list(result.folder.glob("eval_visuals/*.png"))) == 2
    picture = Image.open(result.folder / "eval_visuals/stray.png")
    assert picture.getpixel((50, 100)) == COLOURS["red"]


@pytest.mark.parametrize("ranks", [1, 2])
def test_confusion_is_scikit_learns(lab, ranks):
    options = {"type": ["accuracy", "confusion"], "save_best": "macro_f1"}
    script = classifier(lab, eval=options)
    result = script.run(ranks=ranks)
    tested = script.run("--test", "work/latest.pth", ranks=ranks)
    found = [p["label"] for p in read(tested, "test/predictions.json")]
    true = [0] * 5 + [1] * 5 + [2] * 4
    for name in ("precision", "recall", "f1"):
        score = getattr(sklearn_metrics, f"{name}_score")
        own = [result.metrics[f"{name}/{colour}"] for colour in COLOURS]
        assert own == pytest.approx(list(score(true, found, average=None)))
        macro = score(true, found, average="macro")
        assert result.metrics[f"macro_{name}"] == pytest.approx(macro) != 1
    matrix = sklearn_metrics.confusion_matrix(true, found)
    for folder in (result.folder, result.folder / "test"):
        header, *rows = csv.reader((folder / "confusion.csv").open(encoding="utf-8"))
        assert header[1:] == [row[0] for row in rows] == list(COLOURS)
        assert [list(map(int, row[1:])) for row in rows] == matrix.tolist()
        Image.open(folder / "confusion.png").verify()


def test_an_evaluation_that_draws_resumes_exactly(lab):
    options = {"type": "confusion", "save_images": {"count": 2, "pick": "worst"}}
    script = classifier(lab, eval=options)
    whole = script.run(ranks=2, work="whole")
    script.run(ranks=2, env={"TRIP": "evaluate 3 SIGTERM"})
    assert_same_run(whole, resumed := script.run(ranks=2))
    for name in ("eval_visuals/worst.json", "eval_visuals/stray.png", "confusion.csv"):
        assert (whole.folder / name).read_bytes() == (
            resumed.folder / name
        ).read_bytes()


def scored(lab, samples, ranks=2, **options):
    """A test of predictions that the samples hold themselves."""
    torch.save(samples, lab.folder / "samples.pt")
    torch.save({}, lab.folder / "empty.pth")
    spec = {
        "model": call("torch.nn.Identity"),
        "data": {"test": call("toys.scored.Stored")},
        "eval": {"save_images": {"count": 2, "pick": "worst"}} | options,
    }
    result = lab.script(spec).run("--test", "empty.pth", ranks=ranks)
    listed = read(result, "test/images/worst.json")
    return result, [(entry["index"], entry["errors"]) for entry in listed]


def test_the_worst_label_maps_and_their_confusion(lab):
    truth = torch.tensor([[0, 1], [1, 255]])
    found = [[[0, 1], [1, 0]], [[1, 0], [0, 0]], [[0, 0], [1, 1]]]
    samples = [(torch.tensor(labels), truth) for labels in found]
    result, worst = scored(lab, samples, type=["miou", "confusion"], num_classes=2)
    assert worst == [(1, 3), (2, 1)]
    assert result.test_metrics["recall/1"] == pytest.approx(3 / 6)
    assert result.test_metrics["precision/0"] == pytest.approx(2 / 5)


def test_the_worst_restored_images(lab):
    samples = [(torch.full((3, 4, 4), e), torch.zeros(3, 4, 4)) for e in (0.25, 0, 0.5)]
    assert scored(lab, samples, type="psnr")[1] == [(2, 0.25), (0, 0.0625)]


def test_the_worst_detections_show_what_was_missed(lab):
    here, there = [10.0, 10, 40, 40], [50.0, 50, 90, 90]
    cases = {  # true boxes and labels, and found ones with their scores
        "right": ([(here, "cat")], [(here, 1, 0.9), (there, 1, 0.1)]),
        "missed": ([(here, "cat"), (there, "dog")], []),
        "mixed": ([(here, "cat")], [(here, 2, 0.9), (here, 2, 0.8), (there, 1, 0.5)]),
    }
    truth = {"images": [], "annotations": []}
    truth["categories"] = [{"id": 1, "name": "cat"}, {"id": 2, "name": "dog"}]
    for number, (name, (true, _)) in enumerate(cases.items()):
        paint(lab, f"images/{name}.png", "black", (120, 120))
        truth["images"].append({"id": number, "file_name": f"{name}.png"})
        truth["annotations"] += [
            {"image_id": number, "category_id": 1 + (label == "dog")}
            | {"bbox": [x, y, right - x, bottom - y]}
            for (x, y, right, bottom), label in true
        ]
    lab.write("truth.json", json.dumps(truth))
    lab.write("found.json", json.dumps([found for _, found in cases.values()]))
    torch.save({}, lab.folder / "empty.pth")
    spec = {
        "model": call("torch.nn.Identity"),
        "data": {"test": {"type": "coco", "images": "images"}},
        "eval": {"type": ["voc", "confusion"], "predict": ref("toys.pictured.listed")},
    }
    result = lab.script(
        spec,
        data__test__annotations="truth.json",
        eval__save_images={"count": 2, "pick": "worst"},
    ).run("--test", "empty.pth", ranks=2)
    listed = read(result, "test/images/worst.json")
    assert [(e["picture"], e["errors"]) for e in listed] == [
        ("mixed.png", 3),
        ("missed.png", 2),
    ]
    picture = Image.open(result.folder / "test/images/missed.png")
    assert picture.getpixel((4 + 4 * 50, 24 + 4 * 70)) == COLOURS["red"]
    assert (result.folder / "test/confusion.csv").read_text().split() == [
        "true/predicted,background,cat,dog",
        "background,0,1,1",
        "cat,1,1,1",
        "dog,1,0,0",
    ]


def test_what_has_no_errors_to_count_is_refused(lab):
    worst = {"count": 2, "pick": "worst"}
    changes = {"data__val": folder_of("val")}
    own = {"type": ref("toys.hooks.hit_rate"), "save_images": worst}
    assert "tells what an error is" in lab.error(**changes, eval=own)
    mixed = {"type": ["psnr", "confusion"]}
    assert "`confusion` counts class scores" in lab.error(**changes, eval=mixed)


@pytest.mark.slow
def test_class_names_come_from_the_column_of_the_targets(lab):
    select = {"inputs": "points", "targets": "fine"}
    script = lab.script(data__train=call("toys.recipes.twice_labelled"), select=select)
    assert script.run().checkpoint()["meta"]["CLASSES"] == [*"xyz"]
