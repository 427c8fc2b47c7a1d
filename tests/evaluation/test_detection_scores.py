"""The three detection kinds, their predictions and their pictures."""

import json

import numpy as np
import pytest
import torch
from PIL import Image
from scoring_cases import (
    IDENTITY,
    REPLAY,
    assert_includes,
    coco_file,
    predictions,
    pycocotools_figures,
    random_scene,
    refusal,
    score,
    store,
    write_coco,
)
from torch.utils.data import ConcatDataset
from torchvision.ops import box_iou

from lab import call
from parts.scoring.coco_results import coco_results
from parts.scoring.detections import detection_record

KINDS = ["coco", "voc", "recall"]
BOX = {"bbox": [10, 20, 50, 40], "category_id": 1}


@pytest.mark.both_forms
@pytest.mark.parametrize("library", ["hotcoco", "pycocotools"])
def test_boxes_and_masks_score_as_in_pycocotools(lab, library):
    ids = [90, 0, 7]
    truth, found = random_scene(0, ids)
    write_coco(lab, truth, found)
    options = {"eval__iou_types": ["bbox", "segm"], "eval__library": library}
    script = lab.script(REPLAY, eval__type="coco", **options)
    assert [name in script.text for name in ("hotcoco", "pycocotools")].count(True) == 1
    result = score(script)
    given = [e | {"category_id": sorted(ids)[e["category_id"] - 1]} for e in found]
    for kind in ("bbox", "segm"):
        for results in (given, predictions(result)):
            expected = pycocotools_figures(lab.folder / "truth.json", results, kind)
            assert len(expected) == 12
            assert 0.05 < expected[f"{kind}_mAP"] < 0.95
            assert_includes(result.test_metrics, expected, 1e-12)


def test_one_pass_gives_the_same_on_any_number_of_ranks(lab):
    write_coco(lab, *random_scene(1))
    script = lab.script(REPLAY, eval__type=KINDS, data__val_batch_size=6)
    first, *others = (score(script, ranks=n, work=f"on{n}") for n in (1, 2, 3))
    assert {"bbox_mAP", "mAP", "AR@1000"} < first.test_metrics.keys()
    for other in others:
        assert other.test_metrics == first.test_metrics
        assert predictions(other) == predictions(first)
    (row,) = [line for line in first.output.splitlines() if " owl " in line][:1]
    assert f"{first.test_metrics['bbox_AP/owl']:.4f}" in row


@pytest.mark.both_forms
@pytest.mark.parametrize("library", ["hotcoco", "pycocotools"])
def test_no_detections_score_zero(lab, library):
    write_coco(lab, random_scene(2)[0])
    options = {"eval__iou_types": ["bbox", "segm"], "eval__library": library}
    result = score(lab.script(REPLAY, eval__type=KINDS, **options))
    zeros = dict.fromkeys(["bbox_mAP", "segm_mAP", "mAP", "AR@100", "AP/cat"], 0)
    assert_includes(result.test_metrics, zeros, 0)
    assert predictions(result) == []


@pytest.mark.both_forms
def test_false_alarms_count_and_classes_without_truth_do_not(lab):
    truth = coco_file({5: [BOX], 6: []}, {1: "cat", 2: "dog"})
    truth["annotations"][0]["id"] = 0  # pycocotools takes this id for "unmatched".
    found = [BOX | {"image_id": 5, "score": 0.5}, BOX | {"image_id": 6, "score": 0.9}]
    found += [BOX | {"image_id": 5, "score": 1, "category_id": n} for n in (2, 9)]
    write_coco(lab, truth, found)
    result = score(lab.script(REPLAY, eval__type=["coco", "voc"]))
    assert_includes(result.test_metrics, {"bbox_mAP": 0.5, "mAP": 0.5})
    assert not {"bbox_AP/dog", "AP/dog", "bbox_mAP_s"} & result.test_metrics.keys()
    assert "nan" not in result.output
    assert sorted(entry["category_id"] for entry in predictions(result)) == [1, 1, 2]


@pytest.mark.both_forms
@pytest.mark.parametrize("library", ["hotcoco", "pycocotools"])
@pytest.mark.parametrize(("caps", "share"), [(None, 67 / 101), ([300, 100], 1.0)])
def test_all_precisions_use_the_largest_cap(lab, library, caps, share):
    boxes = [{"bbox": [10 * n, 0, 5, 5], "category_id": 1} for n in range(150)]
    found = [box | {"image_id": 1, "score": 0.5} for box in boxes]
    write_coco(lab, coco_file({1: boxes}, {1: "cat"}), found)
    options = {"eval__max_dets": caps, "eval__library": library}
    result = score(lab.script(REPLAY, eval__type="coco", **options))
    expected = {"bbox_mAP": share, "bbox_mAP_50": share, "bbox_AR@100": 2 / 3}
    assert_includes(result.test_metrics, expected)


def greedy_overlaps(true, proposals):
    overlaps, matched = box_iou(true, proposals), []
    for _ in range(min(overlaps.shape)):
        row, column = divmod(int(overlaps.argmax()), overlaps.shape[1])
        matched.append(float(overlaps[row, column]))
        overlaps[row], overlaps[:, column] = -1, -1
    return matched


@pytest.mark.both_forms
def test_recall_pairs_greedily_in_crowded_images(lab):
    generator, samples, matched = torch.Generator().manual_seed(0), [], []
    for number in range(230):
        true, boxes = (
            torch.rand(count, 4, generator=generator) + torch.tensor([0, 0, 3, 3])
            for count in (number % 7, number % 9)
        )
        found = {"boxes": boxes, "scores": torch.arange(len(boxes))}
        samples.append((found, {"boxes": true, "labels": [1] * len(true)}))
        matched += greedy_overlaps(true, boxes[-4:])
    store(lab, samples)
    result = score(lab.script(IDENTITY, eval={"type": "recall", "proposals": 4}))
    truths = sum(number % 7 for number in range(230))
    hits = np.array(matched) >= np.linspace(0.5, 0.95, 10)[:, None]
    assert_includes(result.test_metrics, {"AR@4": hits.sum() / 10 / truths}, 1e-12)


def own_dataset(lab, label):
    target = {"boxes": torch.tensor([[10.0, 20, 60, 60]]), "labels": [label]}
    store(lab, [(torch.zeros(3, 80, 80), target | {"image_id": "a", "scale": 2.0})])
    guess = BOX | {"image_id": "a", "score": 0.5, "category_id": label}
    lab.write("found.json", json.dumps([guess]))
    return lab.script(REPLAY, data__test=call("toys.scored.Stored"), eval__type=KINDS)


@pytest.mark.both_forms
def test_any_dataset_of_that_shape_is_scored(lab):
    result = score(own_dataset(lab, 4))
    assert_includes(result.test_metrics, {"bbox_AP/4": 1, "AP/4": 1, "AR@100": 1})
    assert predictions(result) == [
        BOX | {"image_id": "a", "score": 0.5, "category_id": 4}
    ]


@pytest.mark.both_forms
def test_labels_from_zero_are_refused(lab):
    assert "Sample 0 has label 0; labels start at 1" in refusal(own_dataset(lab, 0))


@pytest.mark.both_forms
@pytest.mark.slow
def test_torchmetrics_scores_a_built_in_dataset(lab):
    write_coco(lab, *random_scene(3))
    kinds = ["coco", call("torchmetrics.detection.MeanAveragePrecision")]
    metrics = score(lab.script(REPLAY, eval__type=kinds)).test_metrics
    # torchmetrics breaks ties in the dataset's order, not by image id.
    assert metrics["mar_100"] == pytest.approx(metrics["bbox_AR@100"], abs=1e-6)
    assert metrics["map"] == pytest.approx(metrics["bbox_mAP"], abs=0.05)


@pytest.mark.both_forms
@pytest.mark.parametrize("kinds", [None, [*KINDS, "loss"]])
def test_unlabelled_images_get_predictions_with_the_original_ids(lab, kinds):
    truth = coco_file({41: [], 7: []}, {30: "dog", 12: "cat"})
    del truth["annotations"]
    write_coco(lab, truth, [BOX | {"image_id": 7, "score": 0.5, "category_id": 2}])
    forward = "loss_dict" if kinds else None
    result = score(lab.script(REPLAY, eval__type=kinds, forward=forward))
    assert result.test_metrics == {}
    assert predictions(result) == [
        BOX | {"image_id": 7, "score": 0.5, "category_id": 30}
    ]


@pytest.mark.both_forms
def test_detections_above_min_score_are_drawn(lab):
    faint = {"bbox": [100, 70, 40, 40], "category_id": 1, "image_id": 1, "score": 0.4}
    found = [BOX | {"image_id": 1, "score": 0.9}, faint]
    write_coco(lab, coco_file({1: [BOX], 2: [], 3: []}, {1: "cat"}), found)
    options = {"eval__save_images": 2, "eval__min_score": 0.5}
    folder = score(lab.script(REPLAY, eval__type="voc", **options)).folder
    first, second = (
        np.array(Image.open(path)).any(2)
        for path in sorted(folder.glob("test/images/*"))
    )
    assert first[20:61, 10].all()
    assert first[60, 10:61].all()
    assert not first[45:55, 15:55].any()
    assert not first[65:].any()
    assert not second.any()


def test_val_loss_beside_map_leaves_a_torchvision_detector_as_it_was(lab):
    def boxes(count):
        return call("examples.shapes.Boxes", count=count, seed=count)

    script = lab.script(
        model=call("examples.shape_detectors.Detector"),
        forward="loss_dict",
        data={"train": boxes(8), "val": boxes(5), "batch_size": 2},
        optimizer__lr=0.01,
        eval={"type": ["coco", "loss"], "save_best": "loss", "save_images": 1},
    )
    result = script.run(ranks=2)
    metrics, last = result.metrics, result.records("val")[-1]
    terms = [value for name, value in metrics.items() if name.startswith("loss_")]
    assert len(terms) == 4
    assert last["loss"] == pytest.approx(sum(terms))
    assert last["bbox_mAP"] == metrics["bbox_mAP"]
    assert "bbox_AP_50" in result.evaluation_log
    assert (result.folder / "eval_visuals/000000.png").exists()
    plain = script.run("--no-validate", ranks=2, work="plain")
    torch.testing.assert_close(result.weights, plain.weights, rtol=0, atol=0)
    tested = script.run("--test", result.folder / "latest.pth")
    assert tested.test_metrics == pytest.approx(metrics, abs=1e-12)


def test_each_file_of_a_list_keeps_its_own_category_ids():
    class Part(list):
        category_by_label = None

    first, second = Part([0]), Part([0])
    first.category_by_label, second.category_by_label = {1: 3}, {1: 7}
    found = {"boxes": [[0, 0, 1, 1]], "scores": [1], "labels": [1]}
    records = [detection_record(index, found, None) for index in range(2)]
    results = coco_results(records, ConcatDataset([first, second]))
    assert [result["category_id"] for result in results] == [3, 7]
