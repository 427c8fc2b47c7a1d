"""Time a script's COCO, VOC and recall scoring against pycocotools and mmdet 2.28.

    python -m benchmarks.scoring

Each measurement runs in a process of its own, on one thread. pycocotools starts from a
detector's tensors and a ready-made ground truth, and mmdet from ready-made arrays. The
script is timed both from the tensors, ground truth included, and from its own arrays.
"""

import argparse
import multiprocessing
import os
import resource
import runpy
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

import specgen
from benchmarks.detections import LIMITS, Image, make_image
from benchmarks.reference_scorers import (
    Scorer,
    mmdet_scorers,
    pycocotools_map,
    pycocotools_truth,
)
from benchmarks.tables import CONTROL, in_rounds, print_table

SPEC = """
model: {_target_: torch.nn.Identity}
data: {test: {_target_: torch.utils.data.Dataset}}
eval: [coco, voc, recall]
"""


def load_script(folder: Path) -> SimpleNamespace:
    (folder / "scoring.yaml").write_text(SPEC)
    source = specgen.render(folder / "scoring.yaml")["train.py"]
    (folder / "train.py").write_text(source)
    return SimpleNamespace(**runpy.run_path(str(folder / "train.py")))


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
    mebibytes: float  # by which the process's peak grew


def measure(score: Scorer) -> Measurement:
    def peak() -> float:
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024

    def child() -> None:
        memory = peak()
        start = time.perf_counter()
        figure = float(score())
        sender.send(Measurement(figure, time.perf_counter() - start, peak() - memory))

    receiver, sender = multiprocessing.Pipe(duplex=False)
    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    sender.close()
    result: Measurement = receiver.recv()
    process.join()
    return result


def compare(work: str, contestants: dict[str, Scorer], rounds: int) -> None:
    runs = in_rounds({k: partial(measure, v) for k, v in contestants.items()}, rounds)
    figures = {name: own[0].figure for name, own in runs.items()}
    if max(figures.values()) - min(figures.values()) > 2e-5:
        sys.exit(f"{work}: the scorers disagree: {figures}")
    print_table(work, "Seconds", {k: [m.seconds for m in v] for k, v in runs.items()})
    if work == "coco":
        memory = {name: [m.mebibytes for m in own] for name, own in runs.items()}
        print_table(work, "Added MiB", memory)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    works = ["coco", "voc", "recall"]
    parser.add_argument("--only", nargs="+", choices=works, default=works)
    parser.add_argument("--rounds", type=int, default=5, help="a fifth for coco")
    parser.add_argument("--images", type=int, default=5000)
    args = parser.parse_args()
    os.environ["RAYON_NUM_THREADS"] = "1"  # Or hotcoco would use all cores.
    rng = np.random.default_rng(0)
    images = [make_image(number, rng) for number in range(1, args.images + 1)]
    with tempfile.TemporaryDirectory() as folder:
        script = load_script(Path(folder))
        voc, recall = mmdet_scorers(images, Path(folder))
    coco = partial(pycocotools_map, images, pycocotools_truth(images))
    references = {"coco": coco, "voc": voc, "recall": recall}
    convert = partial(script_records, script, images)
    inputs = {"specgen, from tensors": convert, "specgen, from arrays": convert().copy}
    for work in args.only:
        name = "pycocotools" if work == "coco" else "mmdet"
        contestants = dict.fromkeys((name, CONTROL), references[work])
        for label, records in inputs.items():
            contestants[label] = partial(script_figure, script, work, records)
        compare(work, contestants, -(-args.rounds // (5 if work == "coco" else 1)))


if __name__ == "__main__":
    main()
