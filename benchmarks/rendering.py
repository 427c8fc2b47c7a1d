"""`specgen render` against `black`, and how it grows with the number of specs.

python -m benchmarks.rendering
"""

import argparse
import json
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.tables import CONTROL, in_rounds, print_table

TOOLS = Path(sys.executable).parent
DIGITS = Path(__file__).resolve().parents[1] / "spec/examples/digits.yaml"
# Each spec takes one choice from each row, and numbers of its own.
CHOICES: list[list[dict[str, Any]]] = [
    [{}, {"dist": "none"}, {"dist": "dp", "gpus": 2}, {"gpus": 8}],
    [{}, {"fp16": True}, {"bf16": True}],
    [{}, {"accumulate": 4}],
    [{}, {"grad_clip": 35}],
    [{}, {"hooks": ["ema"]}, {"hooks": ["empty_cache"]}],
    [{}, {"lr_schedule": {"policy": "step", "step": [8, 11]}}, {"lr_schedule": "poly"}],
    [{}, {"eval": {"type": ["accuracy", "loss"], "save_best": "top1"}}],
]


def seconds(command: list[str], scratch: Path) -> float:
    # Both tools get cached bytecode, as after an install.
    variables = os.environ | {"PYTHONPYCACHEPREFIX": str(scratch / "bytecode")}
    variables.pop("PYTHONDONTWRITEBYTECODE", None)
    started = time.perf_counter()
    subprocess.run(command, env=variables, check=True, capture_output=True)
    return time.perf_counter() - started


def render(specs: Path, scratch: Path, check: bool = False) -> float:
    """A render into an empty folder, or a check of what one has written, on one core."""
    output = scratch / f"from_{specs.stem}"
    if output.exists() and not check:
        shutil.rmtree(output)
    command = [str(TOOLS / "specgen"), "render", str(specs), "-o", str(output), "-j1"]
    return seconds(command + ["--check"] * check, scratch)


def write_specs(folder: Path, count: int) -> Path:
    folder.mkdir()
    shutil.copy(DIGITS, folder / "_base.yaml")
    draw = random.Random(0)
    for number in range(count):
        spec = {
            "extends": "_base.yaml",
            "seed": number,
            "model": {"width": draw.choice([8, 16, 32, 64])},
            "optimizer": {"lr": round(draw.uniform(1e-4, 1e-2), 6)},
            "epochs": draw.randrange(12, 100),
        }
        for row in CHOICES:
            spec |= draw.choice(row)
        lines = [f"{key}: {json.dumps(value)}\n" for key, value in spec.items()]
        (folder / f"exp_{number}.yaml").write_text("".join(lines))
    return folder


def compare_with_black(scratch: Path, rounds: int) -> None:
    render(DIGITS, scratch)
    script = scratch / "from_digits/digits/train.py"
    black = partial(seconds, [str(TOOLS / "black"), "--no-cache", str(script)], scratch)
    black()
    own = partial(render, DIGITS, scratch)
    contestants = {"black": black, CONTROL: black, "specgen render": own}
    print_table("One spec", "Seconds", in_rounds(contestants, rounds))


def compare_counts(scratch: Path, few: int, rounds: int) -> None:
    counts = (1, few, 10 * few)
    folders = {f"{n:,}": write_specs(scratch / f"specs_{n}", n) for n in counts}
    render(folders["1"], scratch)
    for check in (False, True):
        contestants = {
            k: partial(render, v, scratch, check) for k, v in folders.items()
        }
        readings = in_rounds(contestants | {CONTROL: contestants["1"]}, rounds)
        title = "Specs, `render --check`" if check else "Specs, `render`"
        print_table(title, "Seconds", readings)
        print_table(title, "Seconds", {k: readings[k] for k in list(folders)[1:]})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    contests = ["one", "many"]
    parser.add_argument("--only", nargs="+", choices=contests, default=contests)
    parser.add_argument("--rounds", type=int, default=15, help="a fifth for many specs")
    parser.add_argument("--specs", type=int, default=100, help="and ten times as many")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        if "one" in args.only:
            compare_with_black(Path(scratch), args.rounds)
        if "many" in args.only:
            compare_counts(Path(scratch), args.specs, -(-args.rounds // 5))


if __name__ == "__main__":
    main()
