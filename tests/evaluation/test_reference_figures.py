"""Rendered scripts give the figures recorded from pycocotools, mmdet and MgeEditing."""

import json

import pytest
import torch
from scoring_cases import (
    IDENTITY,
    REPLAY,
    STATS,
    assert_includes,
    score,
    shared,
    store,
    write_coco,
)

from lab import ROOT, call

MMCV = json.loads((ROOT / "tests/data/mmcv/metrics.json").read_text())
FLAGS = {"iou": 0.5, "mode": "area", "plus_one": False}
BY_FLAGS = {f"eval__{name}": f"${{{name}}}" for name in FLAGS} | {"vars": FLAGS}


def bccd(name):
    return json.loads(shared(f"reference/bccd/{name}.json").read_text())


def write_bccd(lab, crowd=False, keep=lambda annotation: True):
    truth = bccd("bccd_val_gt.coco")
    truth["annotations"] = [
        entry | {"iscrowd": int(crowd and entry["id"] % 7 == 0)}
        for entry in filter(keep, truth["annotations"])
    ]
    write_coco(lab, truth, bccd("bccd_val_detections"), size=(1, 1))


def coco_figures(case):
    recorded = bccd("expected")["coco"][case]
    figures = dict(zip(STATS, recorded["stats"].values(), strict=True))
    figures |= {f"AP/{k}": v for k, v in recorded["per_class_AP"].items()}
    figures |= {f"AP_50/{k}": v for k, v in recorded["per_class_AP50"].items()}
    return {f"bbox_{name}": value for name, value in figures.items()}


def voc_figures(case):
    columns = {"AP": "ap", "gts": "num_gts", "dets": "num_dets"}
    return {"mAP": case["mAP"]} | {
        f"{column}/{name}": row[key]
        for name, row in case["per_class"].items()
        for column, key in (columns | {"recall": "final_recall"}).items()
    }


def recall_figures(limits, averages, rows):
    figures = {f"AR@{n}": value for n, value in zip(limits, averages, strict=True)}
    for limit, row in zip(limits, rows, strict=True):
        figures |= {f"recall@{limit}/0.{50 + 5 * i}": v for i, v in enumerate(row)}
    return figures


@pytest.mark.both_forms
@pytest.mark.parametrize(
    "library", ["hotcoco", pytest.param("pycocotools", marks=pytest.mark.slow)]
)
def test_coco_on_bccd(lab, library):
    script = lab.script(REPLAY, eval__type="coco", eval__library=library)
    for case, options in {
        "plain": {},
        "zero_area_gt_dropped": {"keep": lambda annotation: annotation["area"]},
        "crowd_every_7th": {"crowd": True},
    }.items():
        write_bccd(lab, **options)
        assert_includes(score(script).test_metrics, coco_figures(case))


@pytest.mark.both_forms
@pytest.mark.parametrize(
    "numbers", [[3, 4, 9, 14], pytest.param(range(16), marks=pytest.mark.slow)]
)
def test_voc_on_bccd(lab, numbers):
    script = lab.script(REPLAY, eval__type="voc", **BY_FLAGS)
    cases = bccd("expected")["eval_map"]["results"]
    for case in (cases[number] for number in numbers):
        write_bccd(lab, crowd=case["ignore_every_7th"])
        flags = ["--iou", case["iou_thr"], "--mode", case["mode"]]
        result = score(script, *flags, "--plus-one", case["use_legacy_coordinate"])
        assert_includes(result.test_metrics, voc_figures(case))


@pytest.mark.both_forms
def test_bccd_from_its_own_xml_files_on_three_ranks(lab):
    files = {"type": "voc", "root": str(shared("data/BCCD")), "split": "val"}
    script = lab.script(
        REPLAY,
        model__path=str(shared("reference/bccd/bccd_val_detections.json")),
        data__test=files | {"classes": ["RBC", "WBC", "Platelets"]},
        eval__type=["coco", "voc"],
    )
    voc = voc_figures(bccd("expected")["eval_map"]["results"][0])
    assert_includes(score(script, ranks=3).test_metrics, coco_figures("plain") | voc)


@pytest.mark.both_forms
@pytest.mark.parametrize("plus_one", [False, True])
def test_recall_on_bccd(lab, plus_one):
    truth, recorded = bccd("bccd_val_gt.coco"), bccd("expected")["eval_recalls"]
    ids = recorded["image_ids"]
    truth["images"] = [image for image in truth["images"] if image["id"] in ids]
    truth["annotations"] = [a for a in truth["annotations"] if a["image_id"] in ids]
    write_coco(lab, truth, bccd("bccd_val_proposals"), size=(1, 1))
    result = score(lab.script(REPLAY, eval__type="recall", eval__plus_one=plus_one))
    case = recorded["results"][plus_one]
    expected = recall_figures(case["AR"], case["AR"].values(), case["recall"].values())
    assert_includes(result.test_metrics, expected)


def write_mmdet_fixture(lab):
    samples, found = [], []
    for number, image in enumerate(MMCV["detection"]["images"]):
        target = {
            "boxes": torch.tensor([g["box"] for g in image["gts"]]),
            "labels": torch.tensor([g["label"] + 1 for g in image["gts"]]),
            "difficult": torch.tensor([g["ignore"] for g in image["gts"]]),
        }
        samples.append((torch.zeros(1), target | {"image_id": number}))
        for guess in image["dets"]:
            x1, y1, x2, y2 = guess["box"]
            entry = {"image_id": number, "category_id": guess["label"] + 1}
            found.append(entry | guess | {"bbox": [x1, y1, x2 - x1, y2 - y1]})
    store(lab, samples)
    lab.write("found.json", json.dumps(found))
    return call("toys.scored.Stored", classes=["a", "b", "c"])


def test_voc_and_recall_on_mmdets_fixture(lab):
    script = lab.script(
        REPLAY,
        data__test=write_mmdet_fixture(lab),
        eval__type=["voc", "recall"],
        eval__proposals=[1, 3, 100],
        **BY_FLAGS,
    )
    for case in MMCV["voc_map"]:
        plus_one = case["plus_one_pixel"]
        result = score(script, "--mode", case["mode"], "--plus-one", plus_one)
        recall = MMCV["proposal_recall"][plus_one]
        expected = recall_figures([1, 3, 100], recall["AR"], recall["recall"])
        expected |= {"mAP": case["mAP"], "AP/a": case["ap"][0], "AP/b": case["ap"][1]}
        expected |= dict(zip(["gts/a", "gts/b", "gts/c"], case["num_gts"], strict=True))
        assert_includes(result.test_metrics, expected, 1e-6)
        assert "AP/c" not in result.test_metrics
        assert f"mode {case['mode']}, plus_one {plus_one}" in result.output


@pytest.mark.both_forms
@pytest.mark.parametrize(
    ("white", "border", "keys"),
    [(255, 0, ["psnr", "ssim"]), (1, 2, ["psnr_crop2", "ssim_crop2_correct"])],
)
def test_psnr_and_ssim_on_mgeeditings_fixture(lab, white, border, keys):
    recorded = MMCV["images"]
    pair = [torch.tensor(recorded[key]).permute(2, 0, 1) for key in "ab"]
    store(lab, [tuple(image * (white / 255) for image in pair)])
    options = {"type": ["psnr", "ssim"], "data_range": white, "crop_border": border}
    result = score(lab.script(IDENTITY, eval=options))
    expected = {"psnr": recorded[keys[0]], "ssim": recorded[keys[1]]}
    assert result.test_metrics == pytest.approx(expected, abs=2e-5)
