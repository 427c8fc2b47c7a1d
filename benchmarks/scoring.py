"""Time a script's COCO, VOC and recall scoring against pycocotools and mmdet 2.28.

    python -m benchmarks.scoring

Each measurement runs in a process of its own. pycocotools starts from a detector's
tensors and a ready-made ground truth, and mmdet from ready-made arrays. The script is
timed both from the tensors, ground truth included, and from its own arrays.
"""

import argparse
import io
import itertools
import multiprocessing
import resource
import runpy
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import redirect_stdout
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from pathlib import Path
from statistics import median
from types import ModuleType, SimpleNamespace
from typing import Any
from unittest.mock import MagicMock
from zipfile import ZipFile

import numpy as np
import torch
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from specgen.experiment import load_experiment
from specgen.rendering import render_files

CLASSES, DETECTIONS, LIMITS = 80, 100, [100, 300, 1000]
SPEC = """
model: {_target_: torch.nn.Identity}
data: {test: {_target_: torch.utils.data.Dataset}}
eval: [coco, voc, recall]
"""
Image = tuple[dict[str, Any], dict[str, Any]]  # a prediction and its target
Scorer = Callable[[], Any]


def make_image(image_id: int, rng: np.random.Generator) -> Image:
    """About 7 boxes, as in COCO. Half of the detections are near one of them."""

    def random_boxes(count: int) -> Any:
        corners = rng.uniform(0, 400, (count, 2))
        return np.hstack([corners, corners + 8 * 30 ** rng.random((count, 2))])

    true = random_boxes(int(rng.integers(1, 14)))
    true_labels = rng.integers(1, CLASSES + 1, len(true))
    half = DETECTIONS // 2
    near = rng.integers(len(true), size=half)
    shifts = rng.uniform(-0.2, 0.2, (half, 4))
    moved = true[near] + shifts * np.tile(true[near, 2:] - true[near, :2], 2)
    scores = np.r_[1 - abs(shifts).sum(1), rng.uniform(0, 0.8, half)]
    prediction = {
        "boxes": torch.tensor(np.vstack([moved, random_boxes(half)])).float(),
        "scores": torch.tensor(scores).float(),
        "labels": torch.tensor(
            np.r_[true_labels[near], rng.integers(1, CLASSES + 1, half)]
        ),
    }
    target = {"boxes": torch.tensor(true).float(), "labels": torch.tensor(true_labels)}
    return prediction, target | {"image_id": image_id}


def load_script(folder: Path) -> SimpleNamespace:
    (folder / "scoring.yaml").write_text(SPEC)
    source = render_files(load_experiment(folder / "scoring.yaml"))["train.py"]
    (folder / "train.py").write_text(source)
    return SimpleNamespace(**runpy.run_path(str(folder / "train.py")))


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
    vars(voc)["Pool"], vars(recall)["np"] = lambda _: in_process, ArraysOfArrays()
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
    proposals, by_class, truth = [], [], []
    for prediction, target in images:
        found = torch.column_stack([prediction["boxes"], prediction["scores"]]).numpy()
        labels = prediction["labels"].numpy() - 1
        proposals.append(found)
        by_class.append([found[labels == label] for label in range(CLASSES)])
        true_labels = target["labels"].numpy() - 1
        truth.append({"bboxes": target["boxes"].numpy(), "labels": true_labels})
    boxes, ious = [entry["bboxes"] for entry in truth], np.linspace(0.5, 0.95, 10)
    return (
        lambda: voc.eval_map(by_class, truth, nproc=1, logger="silent")[0],
        lambda: recall.eval_recalls(boxes, proposals, LIMITS, ious)[0].mean(),
    )


def script_records(script: Any, images: list[Image]) -> list[Any]:
    return [script.detection_record(i, *image) for i, image in enumerate(images)]


def script_figure(script: Any, work: str, records: Callable[[], list[Any]]) -> Any:
    if work == "coco":
        return script.score_coco(records(), None, ["bbox"], [1, 10, 100])["bbox_mAP"]
    if work == "voc":
        return script.score_voc(records(), None, 0.5, "area", False)["mAP"]
    return script.score_recall(records(), LIMITS, False)["AR@100"]


@dataclass
class Measurement:
    figure: float
    seconds: float
    cpu_seconds: float
    megabytes: float  # by which the process's peak grew


def measure(score: Scorer) -> Measurement:
    def peak() -> float:
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024

    def child() -> None:
        memory, cpu, start = peak(), time.process_time(), time.perf_counter()
        figure = float(score())
        elapsed = time.perf_counter() - start, time.process_time() - cpu
        sender.send(Measurement(figure, *elapsed, peak() - memory))

    receiver, sender = multiprocessing.Pipe(duplex=False)
    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    sender.close()
    result: Measurement = receiver.recv()
    process.join()
    return result


def compare(work: str, contestants: dict[str, Scorer], rounds: int) -> None:
    """Print a row for each contestant. The first is the baseline."""
    baseline = next(iter(contestants))
    contestants = contestants | {"control": contestants[baseline]}
    runs = [{k: measure(v) for k, v in contestants.items()} for _ in range(rounds)]

    def middle(name: str, field: str) -> float:
        return float(median(getattr(run[name], field) for run in runs))

    for name in contestants:
        if abs(middle(name, "figure") - middle(baseline, "figure")) > 2e-5:
            sys.exit(f"{work}: {name} and {baseline} disagree: {runs[0]}")
        cells = [work, name, f"{middle(name, 'figure'):.6f}"]
        for field in ("seconds", "cpu_seconds"):
            speed = middle(baseline, field) / middle(name, field)
            cells.append(f"{middle(name, field):.2f} ({speed:.2f}x)")
        print(
            "|", " | ".join(cells), f"| {middle(name, 'megabytes'):.0f} |", flush=True
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=5000)
    parser.add_argument("--rounds", type=int, default=3)
    works = ["coco", "voc", "recall"]
    parser.add_argument("--only", nargs="+", choices=works, default=works)
    args = parser.parse_args()
    rng = np.random.default_rng(0)
    images = [make_image(number, rng) for number in range(1, args.images + 1)]
    with tempfile.TemporaryDirectory() as folder:
        script = load_script(Path(folder))
        voc, recall = mmdet_scorers(images, Path(folder))
    coco = partial(pycocotools_map, images, pycocotools_truth(images))
    references = {
        "coco": {"pycocotools": coco},
        "voc": {"mmdet": voc},
        "recall": {"mmdet": recall},
    }
    convert = partial(script_records, script, images)
    inputs = {"specgen from tensors": convert, "specgen from arrays": convert().copy}
    print(f"{len(images):,} images, {DETECTIONS * len(images):,} detections\n")
    print("| Work | Scorer | Figure | Seconds (speed) | CPU seconds (speed) | MB |")
    print("|---|---|---|---|---|---|", flush=True)
    for work in args.only:
        own = {k: partial(script_figure, script, work, v) for k, v in inputs.items()}
        compare(work, references[work] | own, args.rounds)


if __name__ == "__main__":
    main()
