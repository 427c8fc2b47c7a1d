"""Calling pycocotools and mmdet 2.28, the baselines of `benchmarks.scoring`."""

import io
import itertools
import subprocess
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from importlib import import_module
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any
from unittest.mock import MagicMock
from zipfile import ZipFile

import numpy as np
import torch
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from benchmarks.detections import CLASSES, LIMITS, Image

Scorer = Callable[[], Any]


class ArraysOfArrays:
    """NumPy, but as before 1.24, whose ragged arrays mmdet's recall relies on."""

    def __init__(self) -> None:
        vars(self).update(vars(np), array=self.array_or_ragged)

    @staticmethod
    def array_or_ragged(items: Any, **options: Any) -> Any:
        if isinstance(items, list) and isinstance(items[0], np.ndarray):
            return np.fromiter(items, object)
        return np.array(items, **options)


def load_mmdet(folder: Path) -> tuple[Any, Any]:
    """mmdet's two scoring modules alone, since the package needs a compiled mmcv."""
    command = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps"]
    command += ["--only-binary=:all:", "--dest", str(folder), "mmdet==2.28.2"]
    subprocess.run(command, check=True)
    with ZipFile(next(folder.glob("mmdet-*.whl"))) as wheel:
        wheel.extractall(folder)
    package = sys.modules["mmdet_scores"] = ModuleType("mmdet_scores")
    package.__path__ = [str(folder / "mmdet/core/evaluation")]
    for name in ("mmcv", "mmcv.utils", "terminaltables"):  # They only print tables.
        sys.modules[name] = MagicMock()
    voc, recall = map(import_module, ("mmdet_scores.mean_ap", "mmdet_scores.recall"))
    in_process = SimpleNamespace(
        starmap=lambda function, rows: list(itertools.starmap(function, rows)),
        close=lambda: None,
    )
    vars(voc)["Pool"] = lambda _: in_process
    vars(recall)["np"] = ArraysOfArrays()
    return voc, recall


def coco_entries(image_id: int, fields: dict[str, Any]) -> list[dict[str, Any]]:
    boxes = fields["boxes"].double()
    boxes[:, 2:] -= boxes[:, :2]
    scores = fields.get("scores", torch.ones(len(boxes)))
    rows = zip(boxes.tolist(), fields["labels"].tolist(), scores.tolist(), strict=True)
    return [
        {"image_id": image_id, "bbox": box, "category_id": label, "score": score}
        for box, label, score in rows
    ]


def pycocotools_truth(images: list[Image]) -> Any:
    entries = [e for _, t in images for e in coco_entries(t["image_id"], t)]
    for number, entry in enumerate(entries, 1):
        area = entry["bbox"][2] * entry["bbox"][3]
        entry |= {"id": number, "iscrowd": 0, "area": area}
    truth = COCO()
    truth.dataset = {
        "info": {},
        "images": [{"id": target["image_id"]} for _, target in images],
        "annotations": entries,
        "categories": [{"id": label} for label in range(1, CLASSES + 1)],
    }
    with redirect_stdout(io.StringIO()):
        truth.createIndex()
    return truth


def pycocotools_map(images: list[Image], truth: Any) -> float:
    found = [e for p, t in images for e in coco_entries(t["image_id"], p)]
    with redirect_stdout(io.StringIO()):
        scorer = COCOeval(truth, truth.loadRes(found), "bbox")
        scorer.evaluate()
        scorer.accumulate()
        scorer.summarize()
    return float(scorer.stats[0])


def mmdet_scorers(images: list[Image], folder: Path) -> tuple[Scorer, Scorer]:
    """VOC mAP and AR@100, on inputs that are in mmdet's form already."""
    voc, recall = load_mmdet(folder)
    proposals = []
    by_class = []
    truth = []
    for prediction, target in images:
        found = torch.column_stack([prediction["boxes"], prediction["scores"]]).numpy()
        labels = prediction["labels"].numpy() - 1
        proposals.append(found)
        by_class.append([found[labels == label] for label in range(CLASSES)])
        true_labels = target["labels"].numpy() - 1
        truth.append({"bboxes": target["boxes"].numpy(), "labels": true_labels})
    boxes = [entry["bboxes"] for entry in truth]
    ious = np.linspace(0.5, 0.95, 10)
    return (
        lambda: voc.eval_map(by_class, truth, nproc=1, logger="silent")[0],
        lambda: recall.eval_recalls(boxes, proposals, LIMITS, ious)[0].mean(),
    )
