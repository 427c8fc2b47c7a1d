"""ResNet-50 images per second: a committed script, a tuned bare loop and Lightning.

    python -m benchmarks.gpu

All use bf16, channels_last, fused SGD and the same loader settings. They follow each
other, round after round. Each warms up for one turn, and is timed over the next.
"""

import argparse
import sys
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader

from benchmarks.players import ROOT, playing
from benchmarks.resnet import ResNet50, SameImage
from benchmarks.tables import CONTROL, in_rounds, print_table

SIZES = {"batch": 256, "side": 224, "workers": 8}


def build(args: argparse.Namespace) -> tuple[Any, torch.optim.SGD, DataLoader[Any]]:
    torch.backends.cudnn.benchmark = True
    model: Any = ResNet50()
    model.to(args.device, memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(model.parameters(), 1e-3, momentum=0.9, fused=True)
    loader = DataLoader(
        SameImage(args.side),
        args.batch,
        shuffle=True,
        num_workers=args.workers,
        pin_memory=args.device == "cuda",
    )
    return model, optimizer, loader


def train_bare(args: argparse.Namespace) -> None:
    model, optimizer, loader = build(args)
    for batch in loader:
        images, labels = (part.to(args.device, non_blocking=True) for part in batch)
        with torch.autocast(args.device, torch.bfloat16):
            loss = cross_entropy(model(images), labels)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()


def train_lightning(args: argparse.Namespace) -> None:
    from benchmarks.lightning_loop import fit

    fit(*build(args), accelerator=args.device, devices=1, precision="bf16-mixed")


def throughput(arguments: list[str], args: argparse.Namespace) -> float:
    flags = [f"--{name}={getattr(args, name)}" for name in ("device", *SIZES)]
    with playing([*arguments, *flags], turn=args.turn) as player:
        player.take_turn()
        return float(args.turn * args.batch / player.take_turn())


def compare(args: argparse.Namespace) -> None:
    own = ["-m", "benchmarks.gpu", "--train"]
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
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    for name, default in (SIZES | {"turn": 50, "rounds": 3}).items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--train", choices=["bare", "lightning"], help="one contestant")
    args = parser.parse_args()
    if args.device == "cuda" and not torch.cuda.is_available():
        print("Not measured: there is no CUDA device.", file=sys.stderr)
    elif args.train:
        (train_bare if args.train == "bare" else train_lightning)(args)
    else:
        compare(args)


if __name__ == "__main__":
    main()
