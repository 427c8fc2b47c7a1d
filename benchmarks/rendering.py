"""`specgen render` against `black`, and how it grows with the number of specs.

python -m benchmarks.rendering [--rounds N] [--specs N]
"""

import argparse
import json
import os
import random
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median
from typing import Any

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


@dataclass
class Contestant:
    """A command, and its seconds in each round. It starts without the folder `fresh`."""

    command: list[str]
    fresh: Path | None = None
    wall: list[float] = field(default_factory=list)
    cpu: list[float] = field(default_factory=list)

    def run(self, environment: dict[str, str]) -> None:
        if self.fresh and self.fresh.exists():
            shutil.rmtree(self.fresh)
        wall, cpu = time.perf_counter(), cpu_of_children()
        subprocess.run(self.command, env=environment, check=True, capture_output=True)
        self.wall.append(time.perf_counter() - wall)
        self.cpu.append(cpu_of_children() - cpu)


def cpu_of_children() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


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


def contestants_in(scratch: Path, few: int) -> dict[str, Contestant]:
    tools = Path(sys.executable).parent
    sources = {"one": DIGITS}
    sources |= {str(n): write_specs(scratch / f"specs_{n}", n) for n in (few, 10 * few)}
    contestants = {}
    for label, specs in sources.items():
        output = scratch / f"out_{label}"
        command = [str(tools / "specgen"), "render", str(specs), "-o", str(output)]
        contestants[f"render, {label}"] = Contestant(command, output)
        contestants[f"render --check, {label}"] = Contestant([*command, "--check"])
        if label == "one":
            black = [
                str(tools / "black"),
                "--no-cache",
                str(output / "digits/train.py"),
            ]
            contestants["black"] = Contestant(black)
            contestants["black again (control)"] = Contestant(black)
    return contestants


def print_table(contestants: dict[str, Contestant], few: int) -> None:
    rows = [("black again (control)", "black", None), ("render, one", "black", 1.5)]
    for verb in ("render", "render --check"):
        rows.append((f"{verb}, {few}", f"{verb}, one", 15 if few == 100 else None))
        rows.append((f"{verb}, {10 * few}", f"{verb}, {few}", 11))
    print(
        "| Work | Seconds | Baseline | Its seconds | Ratio | Target | Ratio of CPU time |"
    )
    print("|---|---|---|---|---|---|---|")
    for name, baseline, limit in rows:
        ours, theirs = contestants[name], contestants[baseline]
        ratio = median(ours.wall) / median(theirs.wall)
        target = f"{limit}: {'met' if ratio <= limit else 'missed'}" if limit else ""
        print(
            f"| {name} | {median(ours.wall):.2f} | {baseline} | {median(theirs.wall):.2f}"
            f" | {ratio:.2f} | {target} | {median(ours.cpu) / median(theirs.cpu):.2f} |"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--specs", type=int, default=100, help="and ten times as many")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        # Both tools get cached bytecode, as after an install.
        environment = dict(os.environ, PYTHONPYCACHEPREFIX=f"{scratch}/bytecode")
        environment.pop("PYTHONDONTWRITEBYTECODE", None)
        contestants = contestants_in(Path(scratch), args.specs)
        for name in ("render, one", "black"):
            Contestant(contestants[name].command).run(environment)
        for _ in range(args.rounds):
            for contestant in contestants.values():
                contestant.run(environment)
    print_table(contestants, args.specs)
    print(f"\nMedians of {args.rounds} interleaved rounds on {os.cpu_count()} cores.")


if __name__ == "__main__":
    main()
