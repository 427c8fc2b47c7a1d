"""The hand-written contestants of `benchmarks.gpu`."""

import argparse
from typing import Any

import torch
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader

from benchmarks.resnet import ResNet50, SameImage

SIZES = {"batch": 256, "side": 224, "workers": 8}


def workload_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    for name, default in SIZES.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    return parser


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


def main() -> None:
    loops = {"bare": train_bare, "lightning": train_lightning}
    parser = workload_parser(__doc__)
    parser.add_argument("loop", choices=loops)
    args = parser.parse_args()
    loops[args.loop](args)


if __name__ == "__main__":
    main()
