"""The time and the memory that opening a large dataset takes, at two sizes.

python -m benchmarks.opening
"""

import argparse
import io
import json
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

from PIL import Image

import specgen
from benchmarks.tables import CONTROL, in_rounds, print_table

# It prints the seconds and the further MiB that a script's `build_train_set` takes.
MEASURE = """
import resource, runpy, time
build = runpy.run_path("train.py")["build_train_set"]
peak = lambda: resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
before, started = peak(), time.perf_counter()
build()
print(time.perf_counter() - started, peak() - before)
"""


def write_table(folder: Path, rows: int) -> dict[str, Any]:
    """Opening reads no image, so these are empty."""
    (folder / "images").mkdir()
    with (folder / "labels.csv").open("w") as file:
        print("image,label,patient", file=file)
        for row in range(rows):
            (folder / f"images/{row}.jpg").touch()
            print(f"images/{row}.jpg,class_{row % 97},{row // 5}", file=file)
    return {"type": "csv", "file": "labels.csv", "image": "image", "label": "label"}


def write_yolo(folder: Path, files: int) -> dict[str, Any]:
    image = io.BytesIO()
    Image.new("RGB", (64, 48)).save(image, "JPEG")
    for name in ("images", "labels"):
        (folder / name).mkdir()
    for number in range(files):
        (folder / f"images/{number}.jpg").write_bytes(image.getvalue())
        (folder / f"labels/{number}.txt").write_text("1 0.5 0.5 0.25 0.125\n" * 5)
    (folder / "data.yaml").write_text("train: images\nnames: [a, b]\n")
    return {"type": "yolo", "file": "data.yaml"}


def opening(folder: Path, data: dict[str, Any]) -> list[float]:
    spec = {
        "model": {"_target_": "torch.nn.Identity"},
        "data": data | {"batch_size": 1},
        "epochs": 1,
        "optimizer": "SGD",
    }
    if "val" in data:
        spec["eval"] = "accuracy"
    (folder / "exp.yaml").write_text(json.dumps(spec))
    (folder / "train.py").write_text(specgen.render(folder / "exp.yaml")["train.py"])
    printed = subprocess.check_output([sys.executable, "-c", MEASURE], cwd=folder)
    return list(map(float, printed.split()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--files", type=int, default=100_000)
    parser.add_argument("--rounds", type=int, default=1)
    args = parser.parse_args()
    folds = {"type": "holdout", "folds": 5, "fold": 0, "group": "patient"}
    for unit, write, count in (
        ("CSV rows", write_table, args.rows),
        ("YOLO label files", write_yolo, args.files),
    ):
        with (
            tempfile.TemporaryDirectory() as one,
            tempfile.TemporaryDirectory() as other,
        ):
            whole = {"train": write(Path(one), count)}
            quarter = {"train": write(Path(other), count // 4)}
            contestants = {
                "specgen": partial(opening, Path(one), whole),
                CONTROL: partial(opening, Path(one), whole),
                "A quarter as many": partial(opening, Path(other), quarter),
            }
            if write is write_table:
                split = partial(opening, Path(one), whole | {"val": folds})
                contestants["With five folds, by group"] = split
            readings = in_rounds(contestants, args.rounds)
        for place, measure in enumerate(("Seconds", "MiB")):
            own = {k: [max(r[place], 1e-3) for r in v] for k, v in readings.items()}
            print_table(f"{count:,} {unit}", measure, own)


if __name__ == "__main__":
    main()
