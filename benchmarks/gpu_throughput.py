"""ResNet-50 images per second: a rendered script, a tuned bare loop and Lightning.

    python -m benchmarks.gpu_throughput

All use bf16, channels_last, fused SGD and the same loader settings. The bare loop runs
twice in each round, and the ratio of the two shows the noise.
"""

import argparse
import json
import re
import statistics
import subprocess
import sys
import tempfile
import time
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, Dataset
from torchvision.models import resnet50

MODULE = "benchmarks.gpu_throughput"
TARGET = 0.99


class SameImage(Dataset[tuple[Tensor, int]]):
    """Costs nothing to read, so that the loader does not set the pace."""

    def __init__(self, size: int, side: int) -> None:
        self.size, self.image = size, torch.randn(3, side, side)

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        return self.image, index % 1000


class TimedResNet(nn.Module):
    """Prints its own throughput, so that every contestant is timed in the same way."""

    def __init__(self, warm_up: int, steps: int) -> None:
        super().__init__()
        self.net, self.warm_up, self.steps = resnet50(), warm_up, steps
        self.passes, self.started = 0, 0.0

    def forward(self, images: Tensor) -> Any:
        if self.passes in (self.warm_up, self.warm_up + self.steps):
            if images.is_cuda:
                torch.cuda.synchronize()
            now = time.perf_counter()
            if self.passes > self.warm_up:
                print(f"images/s {self.steps * len(images) / (now - self.started)}")
            self.started = now
        self.passes += 1
        return self.net(images)


def sample_count(args: argparse.Namespace) -> int:
    return int((args.warm_up + args.steps + 1) * args.batch)


def build(args: argparse.Namespace) -> tuple[nn.Module, Any, DataLoader[Any]]:
    torch.backends.cudnn.benchmark = True
    model: Any = TimedResNet(args.warm_up, args.steps)
    model.to(args.device, memory_format=torch.channels_last)
    loader = DataLoader(
        SameImage(sample_count(args), args.side),
        args.batch,
        shuffle=True,
        num_workers=args.workers,
        pin_memory=args.device == "cuda",
    )
    optimizer = torch.optim.SGD(model.parameters(), 0.001, momentum=0.9, fused=True)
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
    import lightning

    model, optimizer, loader = build(args)

    class Module(lightning.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.model = model

        def training_step(self, batch: list[Tensor]) -> Tensor:
            loss = cross_entropy(self.model(batch[0]), batch[1])
            self.log("loss", loss)
            return loss

        def configure_optimizers(self) -> Any:
            return optimizer

    with tempfile.TemporaryDirectory() as folder:
        lightning.Trainer(
            accelerator=args.device,
            devices=1,
            precision="bf16-mixed",
            max_epochs=1,
            default_root_dir=folder,
        ).fit(Module(), loader)


def render(args: argparse.Namespace, folder: Path) -> Path:
    model = {"warm_up": args.warm_up, "steps": args.steps}
    images = {"size": sample_count(args), "side": args.side}
    spec = {
        "model": {"_target_": f"{MODULE}.TimedResNet"} | model,
        "data": {
            "train": {"_target_": f"{MODULE}.SameImage"} | images,
            "batch_size": args.batch,
            "workers": args.workers,
        },
        "epochs": 1,
        "optimizer": {"type": "SGD", "lr": 0.001, "momentum": 0.9},
        "device": args.device,
        "bf16": True,
        "channels_last": True,
        "cudnn_benchmark": True,
    }
    (folder / "resnet.yaml").write_text(json.dumps(spec))
    command = [
        "-m",
        "specgen",
        "render",
        str(folder / "resnet.yaml"),
        "-o",
        str(folder),
    ]
    subprocess.run([sys.executable, *command], check=True)
    return folder / "resnet" / "train.py"


def throughput(arguments: list[str]) -> float:
    output = subprocess.check_output([sys.executable, *arguments], text=True)
    return float(re.findall(r"images/s ([\d.]+)", output)[0])


def compare(args: argparse.Namespace, folder: Path) -> None:
    script, own = render(args, folder), ["-m", MODULE, *sys.argv[1:], "--train"]
    rates: dict[str, list[float]] = {}
    for number in range(args.rounds):
        contestants = {
            "bare loop": [*own, "bare"],
            "specgen": [str(script), "--work-dir", str(folder / f"run_{number}")],
            "bare loop again": [*own, "bare"],
        }
        if find_spec("lightning"):
            contestants["Lightning"] = [*own, "lightning"]
        for name, arguments in contestants.items():
            rates.setdefault(name, []).append(throughput(arguments))
    medians = {name: statistics.median(values) for name, values in rates.items()}
    print(torch.cuda.get_device_name() if args.device == "cuda" else "CPU")
    for name, rate in medians.items():
        print(f"{name:16}{rate:9.1f} images/s{rate / medians['bare loop']:8.3f}")
    if "Lightning" not in medians:
        print("Lightning is not installed, and was left out.")
    met = medians["specgen"] >= TARGET * medians["bare loop"]
    print(f"At least {TARGET} of the bare loop: {'met' if met else 'missed'}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    numbers = {"batch": 256, "side": 224, "workers": 8}
    for name, default in (numbers | {"warm-up": 20, "steps": 100, "rounds": 3}).items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--train", choices=["bare", "lightning"], help="one contestant")
    args = parser.parse_args()
    if args.device == "cuda" and not torch.cuda.is_available():
        sys.exit("This benchmark needs a CUDA device. --device cpu rehearses it.")
    if args.train:
        (train_bare if args.train == "bare" else train_lightning)(args)
    else:
        with tempfile.TemporaryDirectory() as folder:
            compare(args, Path(folder))


if __name__ == "__main__":
    main()
