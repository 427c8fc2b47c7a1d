"""ResNet-50 images per second: a committed script, a tuned bare loop and Lightning.

    python -m benchmarks.gpu

All use bf16, channels_last, fused SGD and the same loader settings. They follow each
other, round after round. Each warms up for one turn, and its median turn counts.
The loaders need about 3 GB of shared memory; with less, give fewer --workers.
"""

import argparse
import sys
from functools import partial
from importlib.util import find_spec
from statistics import median

import torch

from benchmarks.gpu_loops import SIZES, workload_parser
from benchmarks.players import ROOT, playing
from benchmarks.tables import CONTROL, in_rounds, print_table

TIMED_TURNS = 3


def throughput(arguments: list[str], args: argparse.Namespace) -> float:
    flags = [f"--{name}={getattr(args, name)}" for name in ("device", *SIZES)]
    with playing([*arguments, *flags], turn=args.turn) as player:
        player.take_turn()
        seconds = median(player.take_turn() for _ in range(TIMED_TURNS))
    return float(args.turn * args.batch / seconds)


def compare(args: argparse.Namespace) -> None:
    own = ["-m", "benchmarks.gpu_loops"]
    commands = {
        "Bare loop, tuned": [*own, "bare"],
        CONTROL: [*own, "bare"],
        "specgen": [str(ROOT / "generated/gpu_resnet/train.py")],
    }
    if find_spec("pytorch_lightning"):
        commands["Lightning"] = [*own, "lightning"]
    else:
        print("Lightning is not installed, and is left out.")
    contestants = {k: partial(throughput, v, args) for k, v in commands.items()}
    device = torch.cuda.get_device_name() if args.device == "cuda" else "CPU"
    title = f"ResNet-50 on {device}"
    print_table(title, "Images per second", in_rounds(contestants, args.rounds))


def main() -> None:
    parser = workload_parser(__doc__)
    parser.add_argument("--turn", type=int, default=50, help="steps")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    if args.device == "cuda" and not torch.cuda.is_available():
        print("Not measured: there is no CUDA device.", file=sys.stderr)
    else:
        compare(args)


if __name__ == "__main__":
    main()
