"""The `csv`, `masks` and `yolo` datasets, on files as tools and spreadsheets save them."""

import re

import numpy as np
import pytest
import torch
from PIL import Image

from parts.datasets.csv_dataset import CsvFlags, CsvLabels, CsvNumbers, CsvTags
from parts.datasets.labels import share_classes
from parts.datasets.mask_dataset import MaskDataset
from parts.datasets.voc_folder import VocFolder
from parts.datasets.yolo_dataset import YoloDataset, YoloMaskDataset
from task_specs import save, write_yolo

CLEAN = "image,label,size\na.png,dog,1.5\nb.png,cat,20\nsub/c.jpg,dog,-3\n"
SAVED = {
    "semicolons": CLEAN.replace(",", ";").replace("1.5", "1,5"),
    "tabs": CLEAN.replace(",", "\t"),
    "byte order mark": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "old line ends": CLEAN.replace("\n", "\r"),
    "empty rows": ",,\n" + CLEAN.replace("\n", "\n\n,,\n"),
    "title": "sep=,\nLabels of each image, May,,\n\n" + CLEAN,
    "capitals": CLEAN.replace("image,label", "Image,LABEL").replace("a.png", "A.PNG"),
    "spaces": CLEAN.replace(",", " , "),
    "quotes": re.sub(r"[^,\n]+", r'"\g<0>"', CLEAN),
    "index column": re.sub(r"(?m)^(?=.)", "7,", CLEAN).removeprefix("7"),
    "no endings": re.sub(r"\.(png|jpg)", "", CLEAN),
    "backslashes": CLEAN.replace("/", "\\"),
    "label studio": CLEAN.replace("a.png", "/data/upload/3/a.png"),
}


@pytest.fixture
def table(tmp_path):
    for name in ("a.png", "b.png", "sub/c.jpg"):
        save(tmp_path / name, np.full((2, 3, 3), 51))

    def read(text, kind=CsvLabels, label="label", **options):
        content = text if isinstance(text, bytes) else text.encode()
        (tmp_path / "t.csv").write_bytes(content)
        return kind(file=str(tmp_path / "t.csv"), image="image", label=label, **options)

    return read


def labels(*cells):
    return "image,label\n" + "".join(f"a.png,{cell}\n" for cell in cells)


@pytest.mark.parametrize("form", SAVED)
def test_a_spreadsheets_table_reads_as_a_clean_one(table, tmp_path, form):
    dataset = table(SAVED[form])
    assert dataset.paths == [str(tmp_path / n) for n in ("a.png", "b.png", "sub/c.jpg")]
    assert (dataset.classes, dataset.targets.tolist()) == (["cat", "dog"], [1, 0, 1])
    assert table(SAVED[form], CsvNumbers, "size").targets.tolist() == [1.5, 20, -3]
    image, label = dataset[0]
    assert (image == 0.2).all() and image.shape == (3, 2, 3) and label == 1


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN.replace("b.png", "x.png"), "t.csv, line 3: there is no image 'x.png'"),
        (CLEAN.replace("cat", ""), "line 3: its 'label' is empty"),
        (CLEAN.replace("cat", "Dog"), "line 3: 'Dog' may be the class 'dog'"),
        (CLEAN.replace("cat", "N/A"), "line 3: 'N/A' may stand for a missing label"),
        (CLEAN.replace("cat", "cat, big"), "line 3: it has 4 cells"),
        (CLEAN.replace("label", "kind"), "The nearest is ['image', 'kind', 'size']"),
        (CLEAN.replace("size", "label"), "2 columns called 'label'"),
        (CLEAN.encode("utf-16"), "Save it as CSV in UTF-8"),
        (labels(), "no rows"),
        (labels(0, 1, -1), "line 4: '-1' is no label"),
        (labels(0, 1, "l"), "line 4: 'l' is no label"),
        (labels(0, 0.5, 1), "line 3: '0.5' is no label"),
        (CLEAN.replace("20", '"20'), "t.csv, line 3: unexpected end of data"),
    ],
)
def test_a_fault_in_a_table_is_named_with_its_line(table, text, message):
    with pytest.raises(SystemExit, match=re.escape(message)):
        table(text)


def test_a_fault_among_numbers_is_named_with_its_line(table):
    with pytest.raises(SystemExit, match="line 4: its 'label' is '[?]'"):
        table(labels(0.5, 1.5, "?"), fractions=True)
    with pytest.raises(SystemExit, match="line 3: '1.500' has a point"):
        table("image;label\na.png;0,5\nb.png;1.500\n", fractions=True)


def test_each_kind_of_label(table):
    assert table(labels(10, "2.0", 0)).targets.tolist() == [10, 2, 0]
    assert table(labels(-1, 1), classes=[1, -1]).targets.tolist() == [1, 0]
    assert table(labels("a", "A"), classes=["A", "a"]).targets.tolist() == [1, 0]
    assert table(labels(0.5, 2), fractions=True)[0][1] == torch.tensor(0.5)
    tagged = table(labels("b | a", "", "b"), CsvTags, separator="|")
    assert [target.tolist() for _, target in tagged] == [[1, 1], [0, 0], [0, 1]]
    flagged = table("image,x,y\na.png,TRUE,0\nb.png,0.0,1\n", CsvFlags, ["y", "x"])
    assert flagged.targets.tolist() == [[0, 1], [1, 0]]
    with pytest.raises(SystemExit, match="line 2: its 'x' is '2'"):
        table("image,x\na.png,2\n", CsvFlags, ["x"])


def test_a_tables_classes_take_trainings_labels(table):
    classes = ["ant", "cat", "dog"]
    named, tagged = table(labels("Dog")), table(labels("dog"), CsvTags, separator=" ")
    flagged = table("image,dog,ant,cat\na.png,1,0,0\n", CsvFlags, ["dog", "ant", "cat"])
    for dataset in (named, tagged, flagged):
        share_classes(dataset, classes)
    assert named[0][1] == 2
    assert tagged[0][1].tolist() == flagged[0][1].tolist() == [0, 0, 1]
    with pytest.raises(SystemExit, match="line 3: 'eel' is not among the classes"):
        share_classes(table(labels("cat", "eel")), classes)


LABELS = np.array([[0, 1, 2], [2, 0, 0]])
COLOURS = np.array([[0, 0, 0], [128, 0, 0], [0, 128, 7]], np.uint8)


def with_palette(indices, colours):
    mask = Image.fromarray(indices.astype(np.uint8))
    mask.putpalette(np.asarray(colours, np.uint8).tobytes())
    return mask


def grey(values, kind=np.uint8):
    return Image.fromarray(np.asarray(values).astype(kind))


@pytest.fixture
def masks(tmp_path):
    def read(mask, **options):
        save(tmp_path / "images/a.jpg", np.zeros((2, 3, 3)))
        (tmp_path / "masks").mkdir(exist_ok=True)
        mask.save(tmp_path / "masks/a.png")
        return MaskDataset(str(tmp_path / "images"), str(tmp_path / "masks"), **options)

    return read


@pytest.mark.parametrize(
    ("mask", "values"),
    [
        (grey(LABELS), ()),
        (grey(100 * LABELS), [0, 100, 200]),
        (grey(LABELS).convert("RGB"), ()),
        (grey(LABELS).convert("LA"), ()),
        (grey(LABELS, np.uint16), ()),
        (grey(30000 * LABELS, np.uint16), [0, 30000, 60000]),
        (with_palette(LABELS, COLOURS), ()),
        (with_palette(LABELS, COLOURS), [0, 1, 2]),
        (with_palette(LABELS, COLOURS), COLOURS.tolist()),
        (with_palette(2 - LABELS, [[255] * 3, [9] * 3, [0] * 3]), [0, 9, 255]),
        (grey(COLOURS[LABELS]), [0, *COLOURS[1:].tolist()]),
        (grey(COLOURS[LABELS]).convert("RGBA"), COLOURS.tolist()),
    ],
)
def test_each_kind_of_mask_gives_the_same_labels(masks, mask, values):
    image, found = masks(mask, values=values)[0]
    assert image.shape == (3, 2, 3) and found.dtype == torch.long
    assert found.tolist() == LABELS.tolist()


@pytest.mark.parametrize("colour", [0, 255])
@pytest.mark.parametrize("inside", [LABELS > 0, LABELS > 9])
def test_a_mask_may_be_kept_in_the_alpha_channel(masks, colour, inside):
    mask = grey(np.dstack([np.full((2, 3, 3), colour), 255 * inside]))
    assert (masks(mask, values=[0, 255])[0][1].numpy() == inside).all()


def test_two_values_and_pixels_that_do_not_count(masks):
    one_bit = Image.fromarray(LABELS > 0)
    for values in ((), [0, 255], [0, 1]):
        assert (masks(one_bit, values=values)[0][1].numpy() == (LABELS > 0)).all()
    assert masks(grey([[0, 9, 255]] * 2), values=[0, 9])[0][1][0].tolist() == [
        0,
        1,
        255,
    ]
    options = {
        "values": COLOURS[:2].tolist(),
        "ignore": [0, 128, 7],
        "ignore_index": -1,
    }
    assert masks(grey(COLOURS[LABELS]), **options)[0][1][0].tolist() == [0, 1, -1]
    renamed = masks(grey(LABELS), classes=["c", "a", "b"])
    share_classes(renamed, ["a", "b", "c"])
    assert renamed[0][1][0].tolist() == [2, 0, 1]


@pytest.mark.parametrize(
    ("mask", "options", "message"),
    [
        (grey(LABELS.T), {}, "has 2 x 3 pixels, but .*a.jpg has 3 x 2"),
        (grey(LABELS), {"values": [0, 1]}, "the value 2, of no class"),
        (grey(LABELS), {"num_classes": 1}, "the value 2, of no class"),
        (grey(COLOURS[LABELS]), {}, "it has colours"),
        (grey(COLOURS[LABELS]), {"values": [0, [128, 0, 0]]}, r"value \[0, 128, 7\]"),
    ],
)
def test_a_fault_in_a_mask_is_named_with_its_file(masks, mask, options, message):
    with pytest.raises(ValueError, match=f"masks/a.png.*{message}"):
        masks(mask, **options)[0]


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ("images/b.png", "no mask"),
        ("masks/b.png", "no image"),
        ("images/a.png", "one stem"),
    ],
)
def test_a_file_without_its_partner_is_named(masks, tmp_path, extra, message):
    save(tmp_path / extra, LABELS)
    with pytest.raises(SystemExit, match=f"{extra}.*{message}"):
        masks(grey(LABELS))


def yolo(folder, split="train", kind=YoloDataset):
    return kind(str(folder / "data.yaml"), split)


def boxes_of(dataset):
    return [(t["boxes"].round().tolist(), t["labels"].tolist()) for _, t in dataset]


LISTED = "".join(f"data/images/train/{number}.png\r\n" for number in range(8))


@pytest.mark.parametrize(
    ("folders", "description"),
    [
        (
            ("train/images", "train/labels"),
            "train: ../train/images\nnc: 2\nnames: [a, b]",
        ),
        ((), "path: .\ntrain: train.txt\nnames:\n  1: yes\n  0: no"),
        ((), "path: /content/gone\ntrain: [images/train]\nnames: [a, b]"),
        (("all", "all"), "\ufeffTrain: all\nnames: [a, b]"),
    ],
    ids=["Roboflow", "CVAT", "Colab", "Darknet"],
)
def test_each_tools_yolo_export_gives_the_same_boxes(tmp_path, folders, description):
    write_yolo(tmp_path / "clean")
    write_yolo(tmp_path / "other", 8, *folders)
    (tmp_path / "other/data.yaml").write_text(description)
    (tmp_path / "other/train.txt").write_text(LISTED)
    found = boxes_of(yolo(tmp_path / "other"))
    assert found == boxes_of(yolo(tmp_path / "clean"))
    assert [labels for _, labels in found] == [[1], [2]] * 3 + [[1], []]
    image, target = yolo(tmp_path / "other")[0]
    left, top, right, bottom = target["boxes"][0].round().long()
    assert (image[0] == 1).sum() == (image[0, top:bottom, left:right] == 1).sum() == 192


def test_a_polygon_gives_its_box_its_area_and_its_mask(tmp_path):
    write_yolo(tmp_path, 2)
    (tmp_path / "labels/train/0.txt").write_text("1 0.25 0 1 0 0.25 0.5\n\n")
    _, target = yolo(tmp_path, kind=YoloMaskDataset)[0]
    assert (target["boxes"].tolist(), target["area"]) == ([[12, 0, 48, 24]], 432)
    assert target["masks"].sum() == pytest.approx(432, abs=12)


def test_yolo_boxes_lie_on_the_upright_photo(tmp_path):
    write_yolo(tmp_path, 2)
    (tmp_path / "images/train/0.png").unlink()
    tags = Image.Exif()
    tags[274] = 6
    Image.new("RGB", (40, 20)).save(tmp_path / "images/train/0.jpg", exif=tags)
    (tmp_path / "labels/train/0.txt").write_text("0 0.5 0.5 1 1")
    image, target = yolo(tmp_path)[0]
    assert (image.shape, target["boxes"].tolist()) == ((3, 40, 20), [[0, 0, 20, 40]])


@pytest.mark.parametrize(
    ("file", "text", "message"),
    [
        ("labels/train/0.txt", "\n2 .5 .5 .1 .1", "0.txt, line 2: 2 is no class"),
        ("labels/train/0.txt", "0 24 24 8 8", "line 1: the coordinate 24.0 is not"),
        ("labels/train/0.txt", "0 .5 .5 .1 nan", "the coordinate nan"),
        ("labels/train/0.txt", "0 .5 .5 .1 .1 .9", "5 coordinates"),
        ("labels/train/0.txt", "0 0,5 0,5 0,1 0,1", "line 1: could not convert"),
        (
            "labels/train/9.txt",
            "0 .5 .5 .1 .1",
            "9.txt has labels for an image that is",
        ),
        ("data.yaml", "train: images/train\nnames: {1: a}", "needs `names`"),
        ("data.yaml", "val: images/train\nnames: [a, b]", "no split `train`"),
        ("data.yaml", "train: gone\nnames: [a, b]", "names gone, which is not"),
        (
            "data.yaml",
            "train: list.txt\nnames: [a, b]",
            "list.txt, line 1: there is no",
        ),
    ],
)
def test_a_fault_in_a_yolo_export_is_named(tmp_path, file, text, message):
    write_yolo(tmp_path, 3)
    (tmp_path / "list.txt").write_text("images/train/gone.png")
    (tmp_path / file).write_text(text)
    with pytest.raises(SystemExit, match=message):
        yolo(tmp_path)


def test_voc_files_are_paired_by_stem_wherever_they_lie(tmp_path):
    corners = "<xmin>1</xmin><ymin>2</ymin><xmax>5</xmax><ymax>6</ymax>"
    text = f"<annotation><object><name>cat</name><bndbox>{corners}</bndbox></object></annotation>"
    for name in ("a.png", "images/b.jpg", "unlabelled.png"):
        save(tmp_path / name, np.zeros((8, 8, 3)))
    for name in ("a.xml", "b.XML"):
        (tmp_path / name).write_text(text)
    dataset = VocFolder(str(tmp_path), ["dog", "cat"])
    assert [image.path.name for image in dataset.images] == ["a.png", "b.jpg"]
    assert dataset[1][1]["boxes"].tolist() == [[1, 2, 5, 6]]
    assert dataset[1][1]["labels"].tolist() == [2]
    (tmp_path / "c.xml").write_text(text)
    with pytest.raises(SystemExit, match="c.xml has no image"):
        VocFolder(str(tmp_path), ["cat"])
    (tmp_path / "ImageSets").mkdir()
    with pytest.raises(SystemExit, match="Name one as `split`"):
        VocFolder(str(tmp_path), ["cat"])
