"""`init --data` on each layout, as the tools that export it leave it."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from ruamel.yaml import YAML

from lab import Lab
from task_specs import NAMES, save, write_masks, write_table, write_yolo


def class_folders(root):
    for row in write_table(root.parent / "source"):
        source = root.parent / "source" / row["image"]
        (root / row["colour"]).mkdir(parents=True, exist_ok=True)
        shutil.copy(source, root / row["colour"])
    (root / ".ipynb_checkpoints").mkdir(exist_ok=True)
    (root / "red/._0_1.png").write_text("left by a Mac")


def split_class_folders(root):
    class_folders(root / "archive/train")
    shutil.rmtree(root / "archive/source")
    shutil.copytree(root / "archive/train/red", root / "archive/valid/red")


def with_columns(*columns, delimiter=",", title=""):
    def write(root):
        rows = write_table(root, "train.csv")
        (root / "images").rename(root / "train_images")
        lines = [["id", *(name.split(":")[0] for name in columns)]]
        for row in rows:
            lines.append(
                [Path(row["image"]).stem, *(row[n.split(":")[-1]] for n in columns)]
            )
        text = "\n".join(delimiter.join(map(str, line)) for line in lines)
        (root / "train.csv").write_text(title + text)
        (root / "test.csv").write_text("id\n0_1\n")

    return write


def roboflow_masks(root):
    for split in ("train", "valid"):
        for number in range(4):
            save(root / f"{split}/{number}_jpg.rf.a.jpg", np.zeros((8, 8, 3)))
            save(root / f"{split}/{number}_jpg.rf.a_mask.png", np.eye(8))
        (root / split / "_classes.csv").write_text(
            "Pixel Value, Class\n0, background\n1, road"
        )


def cvat_masks(root):
    for number in range(6):
        save(root / f"JPEGImages/{number}.jpg", np.zeros((8, 8, 3)))
        for folder in ("SegmentationClass", "SegmentationObject"):
            save(root / f"{folder}/{number}.png", np.eye(8)[..., None] * [250, 50, 83])
    legend = "# label:color_rgb:parts:actions\nbackground:0,0,0::\nleaf:250,50,83::\n"
    (root / "labelmap.txt").write_text(legend)


def label_studio_yolo(root):
    write_yolo(root, 8, "images", "labels")
    (root / "data.yaml").unlink()
    (root / "classes.txt").write_text("no\n${red}\n")


def coco(root):
    images = [{"id": n, "file_name": f"{n // 2}_jpg.rf.{n}.jpg"} for n in range(12)]
    for image in images:
        save(root / "train" / image["file_name"], np.zeros((32, 32, 3)))
    boxes = [
        {"image_id": n, "category_id": 1 + n % 2, "bbox": [2, 2, 9, 9]}
        for n in range(12)
    ]
    categories = [
        {"id": n, "name": name} for n, name in enumerate(["pets", "cat", "dog"])
    ]
    content = {"images": images, "annotations": boxes, "categories": categories}
    (root / "train/_annotations.coco.json").write_text(json.dumps(content))


def voc(root):
    corners = "<xmin>2</xmin><ymin>2</ymin><xmax>20</xmax><ymax>20</ymax>"
    text = f"<annotation><object><name>cat</name><bndbox>{corners}</bndbox></object></annotation>"
    lab = Lab(root)
    for number in range(6):
        save(root / f"JPEGImages/{number}.jpg", np.zeros((32, 32, 3)))
        lab.write(f"Annotations/{number}.xml", text)
    lab.write("ImageSets/Main/default.txt", "\n".join("012345"))


def voc_files(*folders):
    def write(root):
        voc(root.parent / "source")
        for images, annotations in folders:
            shutil.copytree(root.parent / "source/JPEGImages", root / images)
            source = root.parent / "source/Annotations"
            shutil.copytree(source, root / annotations, dirs_exist_ok=True)

    return write


def masks_by_class(root):
    for kind in ("benign", "malignant", "normal"):
        for number in range(3):
            save(root / f"{kind}/{number}.png", np.zeros((8, 8, 3)))
            save(
                root / f"{kind}/{number}_mask.png",
                np.eye(8)[..., None] * [0, 0, 0, 255],
            )


def numbered_images(header, row):
    def write(root):
        for number in range(20):
            save(root / f"images/{number}.jpg", np.zeros((8, 8, 3)))
        (root / "t.csv").write_text("\n".join([header, *map(row, range(20))]))
        (root / "meta.json").write_text("{}\n{}\n")

    return write


def with_split(number):
    return f"{number},{number % 2},{['train', 'train', 'Valid', 'test'][number // 5]}"


def doubled_folders(root):
    for split in ("seg_train", "seg_test"):
        for name in ("mask", "no_mask"):
            for number in range(5):
                save(root / split / split / f"{name}/{number}.jpg", np.zeros((8, 8, 3)))


# What writes it; what `init` must say; the model's classes; and a metric of the run.
LAYOUTS = {
    "class folders": (class_folders, "3 classes: blue, green, red", 3, "top1"),
    "split class folders": (split_class_folders, "has a validation set", 3, "top1"),
    "names": (with_columns("patient", "colour"), "split by `patient`", 3, "top1"),
    "tags": (
        with_columns("tags", delimiter=";", title="May;\n"),
        "any number",
        3,
        "mAP",
    ),
    "flags": (with_columns(*NAMES), "any number", 3, "mAP"),
    "numbers": (with_columns("red", "target:level"), "predict target", 1, "r2"),
    "masks": (write_masks, "2 classes: 0, 255", 2, "mDice"),
    "Roboflow masks": (roboflow_masks, "background, road", 2, "IoU/road"),
    "CVAT masks": (cvat_masks, "background, leaf", 2, "IoU/leaf"),
    "YOLO": (write_yolo, "2 classes: red, green", 2, "bbox_mAP"),
    "Label Studio YOLO": (label_studio_yolo, "no, ${red}", 2, "bbox_mAP"),
    "Roboflow COCO": (coco, "split by source image", 2, "bbox_mAP"),
    "Roboflow VOC": (
        voc_files(["train"] * 2, ["valid"] * 2),
        "a validation set",
        1,
        "bbox_mAP",
    ),
    "Kaggle VOC": (voc_files(["images", "annotations"]), "6 images", 1, "bbox_mAP"),
    "masks by class": (masks_by_class, "9 images", 2, "mDice"),
    "split column": (numbered_images("id,y,split", with_split), "10 images", 2, "top1"),
    "index column": (
        numbered_images(",label,id,site", lambda n: f"{n},{n % 2},{n},{n % 2}"),
        "images in `id` and the labels in ['label']",
        2,
        "top1",
    ),
    "doubled folders": (doubled_folders, "2 classes: mask, no_mask", 2, "top1"),
    "CVAT VOC": (voc, "Pascal VOC", 1, "bbox_mAP"),
}
DATA = "my ${data}"


@pytest.mark.parametrize("layout", LAYOUTS)
def test_it_says_what_it_found(project, layout):
    write, finding, classes, _ = LAYOUTS[layout]
    write(project.folder / DATA)
    assert finding in project.run("init", "--data", DATA, "project").out
    (spec,) = Path("project").glob("[!_]*.yaml")
    assert YAML(typ="safe").load(spec)["model"]["num_classes"] == classes


@pytest.mark.slow
@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_project_trains_as_it_is(project, layout):
    write, _, _, metric = LAYOUTS[layout]
    write(project.folder / DATA)
    project.run("init", "--data", DATA, "project")
    (spec,) = Path("project").absolute().glob("[!_]*.yaml")
    flags = ("--no-pretrained", "--size", 64, "--epochs", 1)
    assert metric in Lab(spec.parent).render(spec).run(*flags).metrics


def test_data_that_it_cannot_read_is_refused_and_nothing_is_written(project):
    assert "there is no" in project.run_untouched("init", "--data", "gone").err
    save(project.folder / "data/a.png", np.eye(2))
    assert "no labelled images" in project.run_untouched("init", "--data", "data").err
    project.write("data/t.csv", "file,a,b\na.png,x,y\n")
    assert "may be the labels" in project.run_untouched("init", "--data", "data").err
    project.write("data/t.csv", "file,age,male\na.png,34,1\n")
    assert "may be the labels" in project.run_untouched("init", "--data", "data").err
    project.write("data/t.csv", "file,class,xmin\na.png,x,3\n")
    assert "lists boxes" in project.run_untouched("init", "--data", "data").err
    project.write("data/t.csv", b"file,a\n\xff")
    assert "cannot read" in project.run_untouched("init", "--data", "data").err
    project.run_untouched("init", "gan", "--data", "data", code=2)
    project.run_untouched("init", code=2)
