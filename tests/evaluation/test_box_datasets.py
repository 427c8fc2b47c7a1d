"""The built-in `coco` and `voc` datasets, on files as people have them."""

import json

import numpy as np
import pytest
from PIL import Image
from scoring_cases import (
    COCO_FILES,
    REPLAY,
    assert_includes,
    coco_file,
    predictions,
    refusal,
    score,
    triangle,
    voc_object,
    write_coco,
    write_voc,
)

from lab import call, ref
from toys.faults import read_trace

ORACLE = {
    "model": call("toys.scored.Oracle"),
    "forward": "loss_dict",
    "data": {"train": COCO_FILES, "val": COCO_FILES, "batch_size": 2, "shuffle": False},
    "epochs": 1,
    "optimizer": {"type": "SGD", "lr": 0.1},
    "eval": {"type": ["coco", "voc"], "predict": ref("toys.scored.find_all")},
}


def box(category, corners=(1, 2, 10, 20), **more):
    return {"category_id": category, "bbox": list(corners), **more}


def watch(lab, **changes):
    """The run, and what the model saw in training and in evaluation."""
    result = lab.script(ORACLE, **changes).run(env={"TRACE": "trace"})
    return result, *(read_trace(lab.folder / "trace", r) for r in ("train", "val"))


def column(seen, key):
    return [target[key] for _, _, target in seen]


@pytest.mark.both_forms
def test_coco_leaves_odd_boxes_out_of_training_only(lab):
    odd = [box(9, (1.5, 2.25, 3, 4)), box(3, iscrowd=1), box(3, (5, 5, 0, 7))]
    write_coco(lab, coco_file({0: odd, 8: []}, {9: "dog", 3: "cat"}))
    result, train, val = watch(lab)
    assert column(train, "boxes") == [[[1.5, 2.25, 4.5, 6.25]], []]
    assert column(train, "labels") == [[2], []]
    assert column(val, "labels") == [[2, 1, 1], []]
    assert column(val, "iscrowd") == [[False, True, False], []]
    assert "boxes of no size in 1 images, such as 0.png" in result.output
    assert result.checkpoint()["meta"]["CLASSES"] == ["cat", "dog"]


def test_val_with_other_ids_is_numbered_as_train_and_exports_its_own(lab):
    write_coco(lab, coco_file({1: [box(1), box(2)]}, {1: "cat", 2: "dog"}))
    other = coco_file({4: [box(5)]}, {5: "dog", 70: "cat"})
    write_coco(lab, other, name="val.json")
    changes = {"data__val": COCO_FILES | {"annotations": "val.json"}}
    result, _, val = watch(lab, **changes)
    assert column(val, "labels") == [[2]]
    tested = lab.script(ORACLE, **changes).run("--test", result.folder / "latest.pth")
    assert tested.test_metrics == result.metrics
    assert result.metrics["AP/dog"] == 1
    assert [(p["image_id"], p["category_id"]) for p in predictions(tested)] == [(4, 5)]


@pytest.mark.both_forms
def test_a_list_of_datasets_shares_the_first_ones_classes(lab):
    write_coco(lab, coco_file({1: [box(1)]}, {1: "cat", 2: "dog"}))
    voc = write_voc(lab, {"a1": [voc_object("cat", (1, 2, 3, 4))]})
    both = [COCO_FILES | {"classes": ["dog", "cat"]}, voc]
    result, train, val = watch(lab, data__train=both, data__val=both)
    assert column(train, "labels") == column(val, "labels") == [[2], [2]]
    assert_includes(result.metrics, {"gts/cat": 2, "bbox_mAP": 1})


@pytest.mark.both_forms
def test_every_image_mode_becomes_rgb(lab):
    write_coco(lab, coco_file({n: [box(1)] for n in range(5)}, {1: "cat"}))
    pictures = [Image.new("L", (8, 6), 51), Image.new("LA", (8, 6), (51, 9))]
    pictures += [Image.new("RGBA", (8, 6), (51, 51, 51, 9)), pictures[0].convert("P")]
    pictures += [Image.fromarray(np.full((6, 8), 13107, np.uint16))]
    for number, picture in enumerate(pictures):
        picture.save(lab.folder / f"images/{number}.png")
    _, train, _ = watch(lab)
    assert [shape for shape, _, _ in train] == [[3, 6, 8]] * 5
    assert np.allclose([means for _, means, _ in train], 0.2)


def test_transforms_move_boxes_and_results_are_in_original_pixels(lab):
    write_coco(lab, coco_file({1: [box(1, (10, 20, 40, 60))]}, {1: "cat"}))
    flip = call("torchvision.transforms.v2.RandomHorizontalFlip", p=1)
    shrink = call("torchvision.transforms.v2.Resize", size=[30, 80])
    changes = {"data__train__transforms": flip, "data__val__transforms": shrink}
    result, train, val = watch(lab, **changes)
    assert column(train, "boxes") == [[[110, 20, 150, 80]]]
    assert column(val, "boxes") == [[[5, 5, 25, 20]]]
    tested = lab.script(ORACLE, **changes).run("--test", result.folder / "latest.pth")
    assert predictions(tested)[0]["bbox"] == [10, 20, 40, 60]
    assert tested.test_metrics["bbox_mAP_m"] == pytest.approx(1)


@pytest.mark.both_forms
@pytest.mark.parametrize("library", ["hotcoco", "pycocotools"])
def test_masks_come_from_polygons_and_both_run_length_forms(lab, library):
    from pycocotools import mask

    polygon = triangle((4, 6, 30, 20))
    packed = mask.frPyObjects(polygon, 120, 160)[0]
    outlines = [
        [*polygon, [1, 1, 2, 2]],
        packed | {"counts": packed["counts"].decode()},
    ]
    outlines += [{"size": [120, 160], "counts": [120, 5, 120 * 159 - 5]}]
    entries = [box(1, segmentation=outline) for outline in outlines]
    write_coco(lab, coco_file({1: entries, 2: []}, {1: "cat"}))
    _, train, _ = watch(lab, data__train__masks=True, eval__library=library)
    masks, none = column(train, "masks")
    assert masks[0] == masks[1] == mask.decode(packed).tolist()
    assert np.argwhere(masks[2]).tolist() == [[row, 1] for row in range(5)]
    assert none == []


@pytest.mark.both_forms
def test_voc_reads_decimals_difficult_boxes_parts_and_windows_lists(lab):
    head = voc_object("head", (1, 1, 2, 2)).replace("object>", "part>")
    dog = voc_object(" dog\n", (1.5, " 2 ", 11.25, 20)).replace(
        "<name>", head + "<name>"
    )
    images = {"img_007": [dog, voc_object("cat", (1, 2, 3, 4), 1)], "img_9": []}
    voc = write_voc(lab, images)
    lab.write("voc/ImageSets/Main/all.txt", "\ufeffimg_007 \r\n\r\nimg_9")
    result, train, val = watch(lab, data__train=voc, data__val=voc)
    assert column(train, "boxes") == [[[1.5, 2, 11.25, 20]], []]
    assert column(val, "difficult") == [[False, True], []]
    assert column(val, "image_id") == [7, 9]
    assert_includes(result.metrics, {"mAP": 1, "gts/cat": 0, "bbox_mAP": 1})


@pytest.mark.both_forms
def test_unlabelled_voc_keeps_names_whose_digits_clash(lab):
    voc = write_voc(lab, {"left1": None, "right1": None})
    guess = box(2, image_id="right1", score=0.5)
    lab.write("found.json", json.dumps([guess]))
    result = score(lab.script(REPLAY, data__test=voc, eval__type="voc"))
    assert (result.test_metrics, predictions(result)) == ({}, [guess])


@pytest.mark.both_forms
def test_a_leading_background_class_is_label_zero(lab):
    voc = write_voc(lab, {"1": [voc_object("cat", (1, 2, 11, 22))]})
    lab.write("found.json", json.dumps([box(1, image_id=1, score=0.5)]))
    voc["classes"] = ["__background__", "cat"]
    result = score(lab.script(REPLAY, data__test=voc, eval__type="voc"))
    assert result.test_metrics["AP/cat"] == 1


@pytest.mark.both_forms
def test_an_unused_category_may_repeat_a_name(lab):
    truth = coco_file({1: [box(1)]}, {0: "cat", 1: "cat", 2: "cat"})
    write_coco(lab, truth, [box(1, image_id=1, score=0.5)])
    lab.write("truth.json", "\ufeff" + json.dumps(truth))
    result = score(lab.script(REPLAY, eval__type="voc"))
    assert (result.test_metrics["mAP"], predictions(result)[0]["category_id"]) == (1, 1)


@pytest.mark.both_forms
def test_faults_in_a_coco_file_name_it(lab):
    truth = coco_file({1: [box(1)], 2: [box(2)]}, {1: "cat", 2: "dog"})
    write_coco(lab, truth)
    script = lab.script(REPLAY, eval__type="coco", data__test__classes=["cat", "dog"])
    text = json.dumps(truth)
    for content, cause in [
        (text.replace("2.png", "gone.png"), "names a missing image: images/gone.png"),
        (text.replace("dog", "owl"), "the class 'owl' of 2.png is not among"),
        (text.replace("dog", "cat"), "two categories in use have the name 'cat'"),
        (text.replace('"category_id": 2', '"category_id": 3'), "unknown category_id 3"),
        (text.replace('"image_id": 2', '"image_id": "2"'), "unknown image_id '2'"),
        (text.replace('"id": 2, "file', '"id": 1, "file'), "two images have the id 1"),
        (text.replace("bbox", "box"), "an entry lacks 'bbox'"),
        (text[:-9], "line 1 column"),
        ("[]", "it lists no `images`"),
    ]:
        lab.write("truth.json", content)
        output = refusal(script)
        assert "truth.json" in output
        assert cause in output
        assert "Traceback" not in output


@pytest.mark.both_forms
def test_faults_in_voc_files_name_them(lab):
    cat = voc_object("cat", (1, 2, 3, 4))
    voc = write_voc(lab, {"a": [cat], "b": [cat]})
    lab.write("found.json", "[]")
    script = lab.script(REPLAY, data__test=voc, eval__type="voc")
    for objects, cause in [
        (cat.replace("cat", "Cat"), "the class 'Cat' of b.jpg is not among"),
        (cat.replace("xmax", "right"), "lacks a corner"),
        (cat.replace(">3<", ">3,5<"), "'3,5'"),
        ("<object>", "mismatched tag"),
    ]:
        write_voc(lab, {"a": [cat], "b": [objects]})
        output = refusal(script)
        assert "Annotations/b.xml" in output
        assert cause in output
    write_voc(lab, {"a": [cat], "b": [cat]})
    lab.write("voc/JPEGImages/b.jpg", "no picture")
    assert "JPEGImages/b.jpg" in refusal(script)
    (lab.folder / "voc/JPEGImages/b.jpg").unlink()
    assert "missing image: voc/JPEGImages/b.jpg" in refusal(script)


@pytest.mark.both_forms
def test_training_on_unlabelled_images_is_refused(lab):
    write_coco(lab, coco_file({1: []}, {1: "cat"}))
    assert "truth.json has no annotations" in lab.script(ORACLE).fail().output


@pytest.mark.slow
def test_mask_rcnn_needs_no_python(lab):
    entries = [box(4, (9, 9, 90, 80), segmentation=triangle((9, 9, 90, 80)))]
    entries += [box(4, (5, 5, 0, 0), segmentation=[])]
    write_coco(lab, coco_file({1: entries, 2: []}, {4: "cat"}))
    model = call(
        "torchvision.models.detection.maskrcnn_resnet50_fpn",
        weights_backbone=None,
        num_classes=2,
        min_size=64,
        max_size=96,
        rpn_post_nms_top_n_test=5,
        box_batch_size_per_image=8,
        box_score_thresh=0,
    )
    options = {"type": ["coco", "loss"], "iou_types": ["bbox", "segm"]}
    script = lab.script(ORACLE, model=model, eval=options, optimizer__lr=1e-5)
    result = script.run()
    assert result.metrics["loss_mask"] > 0
    assert "segm_mAP" in result.metrics
    tested = script.run("--test", result.folder / "latest.pth")
    assert predictions(tested)[0]["segmentation"]["size"] == [120, 160]
