# /// script
# requires-python = ">=3.10"
# dependencies = ["numpy", "pillow>=10.1", "torch>=2.4"]
# ///
"""Test editing_test.

    python train.py --test CHECKPOINT
    torchrun --nproc-per-node N train.py --test CHECKPOINT

Rendered from editing_test.yaml. To keep edits of this file, use `specgen render --merge`.
"""

import argparse
import json
import math
import os
import random
import shutil
import sys
import time
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence, Sized
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from torch import distributed as dist
from torch.utils.data import DataLoader, Dataset, default_collate, get_worker_info

if tuple(map(int, torch.__version__.split(".")[:2])) < (2, 4):
    sys.exit("This script needs torch 2.4. The spec's `torch` sets an older one.")
sys.path.insert(0, os.getcwd())  # Import from the launch folder, as `python -m` does.

from examples.shape_models import Restorer
from examples.shapes import Blurred

VAL_BATCH_SIZE = 1
WORKERS = 0

RANK = int(os.getenv("RANK", "0"))
RANKS = int(os.getenv("WORLD_SIZE", "1"))
SOURCE = Path(__file__).read_bytes()  # as it was when this run started
args = argparse.Namespace()  # filled by parse_flags
cleanup = ExitStack()  # what to undo when main ends


def build_model() -> nn.Module:
    return Restorer()


def build_test_set() -> Any:
    return Blurred(count=3, seed=2)


def predict(model: Any, batch: Any) -> tuple[Any, Any]:
    inputs, targets = split_batch(batch)
    return self_ensemble(model, inputs), targets


@torch.no_grad()
def evaluate(model: nn.Module, dataset: Any) -> dict[str, float]:
    model.eval()
    by_index = {}
    pictures = args.work_dir / "images"
    for indices, batch in val_batches(dataset):
        predictions, _ = predict(model, batch)
        require_one_each(predictions, indices)
        for index, prediction in zip(indices, predictions, strict=True):
            by_index[index] = {
                "index": index,
                "file": save_image(pictures, index, prediction),
            }
    records = in_dataset_order(by_index)
    if RANK == 0:
        text = json.dumps(records, default=float)
        (args.work_dir / "predictions.json").write_text(text)
    return {}


def in_dataset_order(by_index: dict[int, Any]) -> list[Any]:
    for other in gather(by_index):
        by_index = by_index | other
    return [by_index[index] for index in sorted(by_index)]


def main(argv: Sequence[Any] | None = None) -> nn.Module:
    """Takes the flags as a list, and gives the model."""
    if argv is not None and Path(__file__).read_bytes() != SOURCE:
        sys.exit(f"{__file__} has changed since it was imported. Reload it.")
    parse_flags(None if argv is None else list(map(str, argv)))
    with cleanup:
        return run().eval()


def run() -> nn.Module:
    if args.smoke:
        args.work_dir = Path(cleanup.enter_context(TemporaryDirectory()))
    args.work_dir /= "test"
    args.work_dir.mkdir(parents=True, exist_ok=True)
    set_up_process()
    model = seeded(build_model).to(args.device)
    checkpoint = read_checkpoint(args.test)
    model.load_state_dict(bare_weights(model, checkpoint))
    dataset = seeded(build_test_set)
    # An earlier test's images must not mix with these.
    if RANK == 0:
        shutil.rmtree(args.work_dir / "images", ignore_errors=True)
    gather(None)  # The other ranks wait for that.
    metrics = evaluate(model, dataset)
    if RANK == 0:
        metrics = with_values(metrics)
        print("test", json.dumps(metrics))
        (args.work_dir / "metrics.json").write_text(json.dumps(metrics))
        flags = json.dumps(vars(args), default=str)
        (args.work_dir / "flags.json").write_text(flags)
    if RANKS > 1:
        time.sleep(0.05)  # torch 2.4 deadlocks if gloo is still tidying up.
        dist.destroy_process_group()
    return model


# --- Devices and processes ---


def set_up_process() -> None:
    if args.device == "auto":
        args.device = "cuda" if torch.cuda.is_available() else "cpu"
        if torch.backends.mps.is_available() and RANKS == 1:
            args.device = "mps"
    if args.device == "cuda":
        torch.cuda.set_device(int(os.getenv("LOCAL_RANK", "0")))
    if RANKS > 1:
        store, _, _ = next(dist.rendezvous("env://"))
        # A group must not find the addresses of a dead one, or of an earlier call's.
        attempt = os.getenv("TORCHELASTIC_RESTART_COUNT", "")
        call = store.add(f"{attempt} calls of {RANK}", 1)
        store = dist.PrefixStore(f"{attempt} {call}", store)
        backend = "nccl" if args.device == "cuda" else "gloo"
        dist.init_process_group(backend, store=store, rank=RANK, world_size=RANKS)


def gather(value: Any) -> list[Any]:
    """Every rank's `value`, on every rank."""
    values = [value] * RANKS
    if RANKS > 1:
        dist.all_gather_object(values, value)
    return values


# --- Data. All that is random follows from the position, so a resume draws alike. ---


def seeded(build: Callable[[], Any]) -> Any:
    random.seed(args.seed)
    np.random.seed(args.seed)
    torch.manual_seed(args.seed)
    return build()


def reseed(*position: int | str) -> None:
    seed = zlib.crc32(repr(position).encode())
    random.seed(seed)
    np.random.seed(seed ^ 1)  # NumPy and torch would draw the same bits from one seed.
    torch.default_generator.manual_seed(seed)  # far quicker than torch.manual_seed
    if get_worker_info() is None and args.device != "cpu":
        getattr(torch, args.device).manual_seed(seed)


@dataclass
class Reader(Dataset):
    """Turns a job, a seed and some indices, into the same samples in any worker."""

    dataset: Any

    def __getitem__(self, job: tuple[str, Any]) -> list[Any]:
        seed, indices = job
        reseed(seed)
        return [self.dataset[index] for index in indices]


def moved(value: Any, device: str) -> Any:
    if hasattr(value, "to"):
        return value.to(device, non_blocking=device == "cuda")
    if isinstance(value, Mapping):
        return {key: moved(item, device) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        rebuild = getattr(value, "_make", type(value))  # A named tuple has `_make`.
        return rebuild([moved(item, device) for item in value])
    return value


def load(dataset: Any, jobs: list[tuple[str, Any]]) -> Iterator[Any]:
    if WORKERS:  # Before Python 3.12, a fork can hang while gloo is busy.
        time.sleep(0.005)
    loader = DataLoader(
        Reader(dataset),
        batch_size=None,
        sampler=jobs[:3] if args.smoke else jobs,
        num_workers=WORKERS,
        collate_fn=default_collate,
        pin_memory=args.device == "cuda",
    )
    return (moved(batch, args.device) for batch in loader)


def val_batches(dataset: Any) -> Iterator[Any]:
    """This rank's batches. Each sample is scored once, by any number of ranks."""
    indices = range(len(dataset))
    if not indices:
        sys.exit("There is nothing to evaluate: the dataset is empty.")
    batches = [
        indices[start : start + VAL_BATCH_SIZE] for start in indices[::VAL_BATCH_SIZE]
    ]
    jobs = [(f"{args.seed} evaluate {batch}", batch) for batch in batches[RANK::RANKS]]
    for (_, indices), batch in zip(jobs, load(dataset, jobs), strict=False):
        reseed(args.seed, "predict", indices.start)
        yield indices, batch


# --- Losses, parameters and wrappers ---


def split_batch(batch: Any) -> tuple[Any, Any]:
    """Inputs and targets. Unlabelled data has None for its targets."""
    if isinstance(batch, Mapping):
        raise TypeError(
            f"A batch has the keys {list(batch)}: set `select` or `eval.predict`."
        )
    if not isinstance(batch, (list, tuple)):
        return batch, None
    return batch[0], batch[1] if len(batch) > 1 else None


def require_one_each(predictions: Any, indices: Sized) -> None:
    is_mapping = isinstance(predictions, Mapping)
    if is_mapping or len(predictions) != len(indices):
        found = f"the keys {list(predictions)}" if is_mapping else len(predictions)
        raise ValueError(
            f"Expected {len(indices)} predictions, one per sample, but got {found}: "
            "set `select.output` or `eval.predict`."
        )


# --- Weight files ---


def bare_weights(model: nn.Module, checkpoint: dict[str, Any]) -> dict[str, Any]:
    """The weights in `checkpoint`, without what DDP, compiling and Lightning add to names."""
    own = {name.replace("_orig_mod.", ""): name for name in model.state_dict()}
    found = checkpoint.get("state_dict", checkpoint.get("model"))
    weights = {}
    for name, value in (found if isinstance(found, dict) else checkpoint).items():
        name = name.replace("_orig_mod.", "")
        while name not in own and name.startswith(("module.", "model.")):
            name = name.partition(".")[2]
        weights[own.get(name, name)] = value
    return weights


# --- Scorers ---


def self_ensemble(restore: Callable[[Tensor], Tensor], images: Tensor) -> Tensor:
    """The mean output over the 8 flips and rotations, each undone again."""
    outputs = []
    for turns in range(4):
        turned = images.rot90(turns, (-2, -1))
        straight = restore(turned).clone()  # A CUDA graph would overwrite it.
        for output in (straight, restore(turned.flip(-1)).flip(-1)):
            outputs.append(output.rot90(-turns, (-2, -1)))
    return torch.stack(outputs).mean(0)


def with_values(metrics: Mapping[str, float]) -> dict[str, float]:
    """A metric without ground truth has none."""
    return {name: value for name, value in metrics.items() if math.isfinite(value)}


def as_picture(image: Tensor, low: float = 0.0, high: float = 1.0) -> Image.Image:
    pixels = (image.detach().cpu().float() - low) * (255 / (high - low))
    pixels = pixels.reshape(-1, *pixels.shape[-2:]).permute(1, 2, 0).squeeze(2)
    return Image.fromarray(pixels.clamp(0, 255).round().byte().numpy())


def save_picture(picture: Image.Image, folder: Path, name: str) -> str:
    folder.mkdir(parents=True, exist_ok=True)
    picture.save(folder / f"{name}.png")
    return f"{folder.name}/{name}.png"


def save_image(folder: Path, index: int, image: Tensor, data_range: float = 1.0) -> str:
    if image.dim() == 4:  # The frames of a clip go side by side.
        image = torch.cat(image.unbind(), -1)
    return save_picture(as_picture(image, high=data_range), folder, f"{index:06}")


# --- Flags and weights ---


def parse_flags(argv: list[str] | None) -> None:
    parser = argparse.ArgumentParser(allow_abbrev=False)
    add = parser.add_argument
    add(
        "--work-dir",
        type=Path,
        default="work_dirs/editing_test",
        help="folder of the run",
    )
    add("--seed", type=int, default=0, help="everything random follows from it")
    add("--device", default="auto", choices=["auto", "cpu", "cuda", "mps"])
    add("--smoke", action="store_true", help="a short trial in a temporary folder")
    add("--test", type=Path, help="score this checkpoint, and train nothing")
    if tested := parser.parse_args(argv).test:
        flags = flags_in(read_checkpoint(tested))
        parser.set_defaults(**flags)
        print(f"Unless they are given, these flags are the tested run's: {flags}")
    vars(args).update(vars(parser.parse_args(argv)))
    if not args.test:
        parser.error("There are no weights to test. Give --test CHECKPOINT.")


def read_checkpoint(path: Path) -> Any:
    try:
        return torch.load(path, "cpu", weights_only=True)
    except Exception as error:  # noqa: BLE001 - A damaged file can raise anything.
        remedy = "Weights beside other objects need `script: full`."
        sys.exit(f"Cannot read {path}: {error!r}\n{remedy}")


# --- Checks and records, which change no result ---


def flags_in(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """The seed and the vars of the run that saved it, by their names in `args`."""
    if "flags" in checkpoint:
        return dict(checkpoint["flags"])
    run = checkpoint.get("run", {})
    flags = {k[2:].replace("-", "_"): v for k, v in run.get("flags", {}).items()}
    for key, value in run.get("settings", {}).items():
        if key == "seed" or key.startswith("vars."):
            flags[key.removeprefix("vars.")] = value
    return flags


if __name__ == "__main__":
    main()
