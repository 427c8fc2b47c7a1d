"""A label means the same everywhere, and annotations are what the tool showed."""

import json

import pytest
from PIL import Image
from torch.utils.data import ConcatDataset, Subset

from lab import call
from parts.datasets.coco_dataset import CocoDataset, CocoMaskDataset
from parts.datasets.voc_dataset import VocDataset
from parts.records.held_out_checks import require_classes
from toys import pitfalls

COLOURS = ["blue", "green", "red"]


def named(classes, seed=1):
    return call("toys.pitfalls.named", classes=classes, seed=seed)


@pytest.mark.both_forms
@pytest.mark.parametrize(
    ("changes", "place"),
    [
        ({"data__val": named(["blue", "red"])}, "data.val"),
        ({"data__val": [named(COLOURS), named(["blue", "red"])]}, "data.val"),
        ({"data__train": [named(COLOURS), named(["blue", "red"])]}, "data.train"),
    ],
)
def test_datasets_that_number_their_classes_differently_stop_the_run(
    lab, changes, place
):
    usual = {"data__train": named(COLOURS, 0), "data__val": named(COLOURS)}
    failed = lab.script(**usual | changes, eval="accuracy").fail()
    assert f"{place}, 'red' has the label that training gives 'green'" in failed.output


@pytest.mark.both_forms
def test_a_test_holds_its_classes_against_the_checkpoints(lab):
    spec = {"data__train": named(COLOURS, 0), "eval": "accuracy"}
    script = lab.script(
        **spec, data__val=named(COLOURS[:2]), data__test=named(COLOURS[1:])
    )
    script.run()
    assert "'green' has the label" in script.fail("--test", "work/latest.pth").output


@pytest.mark.both_forms
def test_generated_data_that_repeats_the_training_set_is_not_scored(lab):
    train = {"data__train": call("toys.pitfalls.noise", count=24), "eval": "accuracy"}
    again = call("toys.pitfalls.noise", count=12)
    assert (
        "data.val draws the samples"
        in lab.script(**train, data__val=again).fail().output
    )
    script = lab.script(**train, data__val=named([]), data__test=again)
    script.run()
    assert (
        "data.test draws the samples" in script.fail("--test", "work/latest.pth").output
    )


@pytest.mark.both_forms
def test_a_pair_of_random_splits_passes(lab):
    parts = [call("toys.pitfalls.part_of_noise", part=part) for part in (0, 1)]
    script = lab.script(data__train=parts[0], data__val=parts[1], eval="accuracy")
    assert script.run().status == "finished"


MASK = {"size": [8, 8], "counts": [9, 2, 53]}


def coco(folder, *changes):
    Image.new("RGB", (8, 8)).save(folder / "a.png")
    box = {"image_id": 1, "category_id": 1, "bbox": [1, 1, 4, 4], "segmentation": MASK}
    content = {
        "images": [{"id": 1, "file_name": "a.png", "width": 8, "height": 8}],
        "categories": [{"id": 1, "name": "cell"}],
        "annotations": [box | own for own in changes],
    }
    (folder / "boxes.json").write_text(json.dumps(content))
    return str(folder), str(folder / "boxes.json")


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ([{"iscrowd": 1}], "1 of 1 objects are left out"),
        (
            [{}, {}, {"iscrowd": 1, "attributes": {"occluded": False}}],
            "annotation 2: CVAT",
        ),
        (
            [{"attributes": {"rotation": 30.0}}],
            "annotation 0: a box has a rotation of 30",
        ),
        ([{"bbox": [1, 1, 4, 4, 0.5]}], "annotation 0: a `bbox` has four numbers"),
        ([{"bbox": []}], "annotation 0: a `bbox` has four numbers"),
        ([{"bbox": [1, 1, float("nan"), 4]}], "not finite"),
        ([{"segmentation": []}], "has no `segmentation`"),
        ([{"segmentation": [[]]}], "has no `segmentation`"),
        ([{"segmentation": None}], "has no `segmentation`"),
    ],
)
def test_an_annotation_that_cannot_be_trained_on_names_its_file(
    tmp_path, changes, cause
):
    with pytest.raises(SystemExit, match=cause) as stop:
        CocoMaskDataset(*coco(tmp_path, *changes), training=True)
    assert "boxes.json" in str(stop.value)


def test_harmless_fields_are_read(tmp_path):
    upright = {"attributes": {"occluded": False, "rotation": 0.0}, "area": None}
    _, target = CocoDataset(*coco(tmp_path, upright, {"iscrowd": True}))[0]
    assert target["area"].tolist() == [16, 16] and target["iscrowd"].tolist() == [0, 1]


def test_a_turned_box_of_voc_names_its_file(lab):
    corners = "<xmin>1</xmin><ymin>1</ymin><xmax>4</xmax><ymax>4</ymax>"
    turn = "<attribute><name>rotation</name><value>45.0</value></attribute>"
    entry = (
        f"<name>cell</name><bndbox>{corners}</bndbox><attributes>{turn}</attributes>"
    )
    lab.write("Annotations/a.xml", f"<annotation><object>{entry}</object></annotation>")
    lab.write("ImageSets/Main/val.txt", "a\n")
    lab.write("JPEGImages/a.jpg", "")
    with pytest.raises(SystemExit, match="a.xml: a box has a rotation of 45"):
        VocDataset(str(lab.folder), "val", ["cell"])


def test_timms_folders_and_wrapped_parts_have_class_names_too(tmp_path):
    from timm.data import ImageDataset
    from torchvision.datasets import ImageFolder

    for name in ("blue", "red"):
        (tmp_path / name).mkdir()
        Image.new("RGB", (2, 2)).save(tmp_path / name / "a.png")
    joined = ConcatDataset([pitfalls.named(COLOURS), ImageFolder(tmp_path)])
    for dataset in (ImageDataset(str(tmp_path)), Subset(joined, [0])):
        with pytest.raises(SystemExit, match="'red' has the label"):
            require_classes(COLOURS, dataset, "data.val")
    require_classes(
        COLOURS, ImageFolder(tmp_path, target_transform=[0, 2].__getitem__), ""
    )


@pytest.mark.both_forms
def test_a_metric_of_the_users_may_score_other_classes(lab):
    data = {"data__train": named(COLOURS, 0), "data__val": named(["ada", "bob"])}
    metric = {"type": {"_ref_": "toys.streams.mean_score"}}
    assert lab.script(**data, eval=metric).run().metrics
