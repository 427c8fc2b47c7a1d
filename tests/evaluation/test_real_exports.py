"""Pictures and annotations as cameras and labelling tools write them."""

import json

import pytest
import torch
from PIL import Image, ImageOps
from torchvision.transforms import v2

from parts.base.warning import warn_once
from parts.datasets.class_names import class_names, with_background
from parts.datasets.coco_dataset import CocoDataset
from parts.datasets.labels import share_classes

UPRIGHT = Image.linear_gradient("L").resize((6, 10)).convert("RGB")


def dataset(
    lab, file_names=("a.png",), names=("thing",), size=(6, 10), box=None, **options
):
    images = [
        {"id": n, "file_name": name, "width": size[0], "height": size[1]}
        for n, name in enumerate(file_names)
    ]
    content = {
        "images": images,
        "categories": [{"id": n, "name": name} for n, name in enumerate(names)],
        "annotations": [{"image_id": 0, "category_id": 0, "bbox": box or [1, 1, 2, 2]}],
    }
    return CocoDataset(lab.folder, lab.write("a.json", json.dumps(content)), **options)


def save_turned(lab, tag):
    exif = Image.Exif()
    exif[274] = tag
    UPRIGHT.save(lab.folder / "a.png", exif=exif)
    with Image.open(lab.folder / "a.png") as file:
        return ImageOps.exif_transpose(file)


@pytest.mark.parametrize("tag", range(1, 9))
def test_photos_are_read_upright_unless_told_otherwise(lab, tag):
    shown = save_turned(lab, tag)
    image, _ = dataset(lab, size=shown.size)[0]
    assert (image * 255).round().byte().permute(
        1, 2, 0
    ).numpy().tobytes() == shown.tobytes()
    stored, _ = dataset(lab, size=shown.size, exif=False)[0]
    assert (stored * 255).round().byte().permute(
        1, 2, 0
    ).numpy().tobytes() == UPRIGHT.tobytes()


def test_a_photo_that_was_labelled_on_its_side_stays_there(lab):
    save_turned(lab, 6)
    assert dataset(lab, size=UPRIGHT.size)[0][0].shape == (3, 10, 6)


def test_an_upload_path_is_found_by_a_unique_base_name(lab):
    UPRIGHT.save(lab.folder / "a.png")
    assert len(dataset(lab, [r"..\..\media\upload\1\a.png"])[0]) == 2
    with pytest.raises(SystemExit, match="missing image"):
        dataset(lab, ["upload/1/a.png", "upload/2/a.png"])


def test_a_first_category_with_boxes_is_a_class_whatever_its_name(lab):
    UPRIGHT.save(lab.folder / "a.png")
    train = dataset(lab, names=("background", "thing"))
    val = dataset(lab, names=("thing",))
    share_classes(val, with_background(class_names(train)))
    assert class_names(train) == class_names(val) == ["background", "thing"]
    assert [own[0][1]["labels"].item() for own in (train, val)] == [1, 2]


def test_what_cannot_be_scored_names_its_file(lab):
    UPRIGHT.save(lab.folder / "a.png")
    with pytest.raises(SystemExit, match="a.json are fractions"):
        dataset(lab, box=[0.1, 0.2, 0.3, 0.4])
    Image.fromarray(torch.rand(10, 6).numpy()).save(lab.folder / "b.tif")
    with pytest.raises(OSError, match="b.tif: its pixels have 32 bits"):
        dataset(lab, ["b.tif"])[0]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"box": [100, 100, 9, 9]}, "a.png lie outside"),
        ({"size": (12, 20)}, "a.json gives another size"),
        ({"transforms": v2.RandomVerticalFlip(1)}, "only a resize is undone"),
        ({"transforms": v2.Pad(9)}, "only a resize is undone"),
        ({"transforms": v2.Resize((33, 17))}, None),
    ],
)
def test_boxes_that_may_miss_their_objects_are_named_once(lab, caplog, options, words):
    warn_once.cache_clear()
    UPRIGHT.save(lab.folder / "a.png")
    data = dataset(lab, **options)
    assert data[0][1]["boxes"].equal(data[0][1]["boxes"])
    assert [words in text for text in caplog.messages] == [True] * bool(words)
