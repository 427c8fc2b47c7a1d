# /// script
# requires-python = ">=3.10"
# dependencies = ["hotcoco", "numpy", "pillow", "torch>=2.4", "torchvision", "tqdm", "transformers"]
# ///
"""Train detr.

    python train.py
    torchrun --nproc-per-node N train.py

Stop it at any time: the same command goes on from the newest checkpoint.
Launch it by its path, from the folder that your imports and data paths start at.
Rendered from detr.yaml: edit that, and run `specgen render` again.
"""

import argparse
import ast
import atexit
import copy
import heapq
import io
import itertools
import json
import logging
import math
import os
import pickle
import platform
import random
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import traceback
import zlib
from collections import Counter, OrderedDict
from collections.abc import (
    Callable,
    Generator,
    Iterable,
    Iterator,
    Mapping,
    MutableMapping,
    Sequence,
    Sized,
)
from contextlib import contextmanager, redirect_stdout, suppress
from dataclasses import dataclass, field, fields, is_dataclass
from datetime import timedelta
from fnmatch import fnmatchcase
from functools import cache
from numbers import Real
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from xml.etree import ElementTree

import torch

if tuple(map(int, torch.__version__.split(".")[:2])) < (2, 4):
    sys.exit("This script needs torch 2.4. The spec's `torch` sets an older one.")

import numpy as np
from hotcoco import COCO, COCOeval
from PIL import Image, ImageDraw, ImageOps
from torch import Tensor, nn
from torch import distributed as dist
from torch.nn.functional import interpolate, pad
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import clip_grad_norm_
from torch.optim import Optimizer
from torch.serialization import add_safe_globals, clear_safe_globals, get_safe_globals
from torch.utils.data import Dataset, IterableDataset
from torchvision import tv_tensors
from torchvision.ops import box_convert
from torchvision.transforms.functional import normalize, pil_to_tensor, to_pil_image
from torchvision.transforms.v2 import (
    Compose,
    RandomHorizontalFlip,
    RandomResize,
    RandomVerticalFlip,
    Resize,
)
from tqdm import tqdm
from transformers import AutoModelForObjectDetection

sys.path.insert(0, os.getcwd())  # Import from the launch folder, as `python -m` does.


FREEZE = ["model.backbone"]
BATCH_SIZE = 2
LR = 0.0001
PARAMWISE = {
    "custom_keys": {
        "class_labels_classifier": {"lr_mult": 10},
    },
}
WEIGHT_DECAY = 0.0001
LR_WARMUP_ITERS = 100
LR_WARMUP_RATIO = 0.1
GRAD_MAX_NORM = 0.1

EVAL_EVERY_EPOCHS = 5
EVAL_IOU = 0.5
EVAL_IOU_TYPES = ["bbox"]
EVAL_MAX_DETS = [1, 10, 100]
EVAL_MIN_SCORE = 0.7
EVAL_MODE = "area"
EVAL_PLUS_ONE = False
EVAL_SAVE_IMAGES = 8
CHECKPOINT_KEEP = 1
LOG_EVERY_ITERS = 50

parser = argparse.ArgumentParser(usage="%(prog)s [options]", allow_abbrev=False)
add = parser.add_argument
add("--base", type=str, default="facebook/detr-resnet-50", help="%(default)s")
add("--data-root", type=str, default="data/BCCD", help="%(default)s")
add("--epochs", type=int, default=15, help="%(default)s")
add("--pictures", type=str, default="data/pictures", help="%(default)s")
add("--work-dir", default="work_dirs/detr", help="folder of the run")
add("--seed", type=int, default=0, help="everything random follows from it")
add("--device", default="auto", choices=["auto", "cpu", "cuda", "mps"])
add("--resume-from", metavar="CHECKPOINT", help="go on, even with new settings")
add("--load-from", metavar="WEIGHTS", help="initial weights")
add("--smoke", action="store_true", help="a short trial in a temporary folder")
add("--no-validate", action="store_true", help="train without evaluating")
add("--test", metavar="CHECKPOINT", help="score these weights, and train nothing")
args = parser.parse_args([])  # The defaults, until `main` reads the command line.


def build_model() -> nn.Module:
    return AutoModelForObjectDetection.from_pretrained(
        args.base,
        id2label={0: "RBC", 1: "WBC", 2: "Platelets"},
        ignore_mismatched_sizes=True,
    )


def build_train_set() -> Any:
    return VocDataset(
        classes=["RBC", "WBC", "Platelets"],
        root=args.data_root,
        split="train",
        transforms=Compose(
            transforms=[
                RandomHorizontalFlip(),
                RandomVerticalFlip(),
                RandomResize(max_size=320, min_size=256),
            ],
        ),
        training=True,
    )


def build_val_set() -> Any:
    return VocDataset(
        classes=["RBC", "WBC", "Platelets"],
        root=args.data_root,
        split="val",
        transforms=Resize(size=288),
    )


def build_test_set() -> Any:
    return DetectorPictures(
        root=args.pictures,
        transform=Resize(size=288),
    )


def build_optimizer(model: nn.Module) -> Optimizer:
    optimizer = torch.optim.AdamW(
        parameter_groups(model, PARAMWISE),
        lr=LR,
        weight_decay=WEIGHT_DECAY,
        fused=world.device.type != "mps",
    )
    apply_multipliers(optimizer)
    return optimizer


def lr_at(base: float, progress: "Progress") -> float:
    fraction = progress.elapsed / progress.max_iters
    lr = base * (1 + math.cos(math.pi * fraction)) / 2
    return lr * linear_warmup(progress.iteration, LR_WARMUP_ITERS, LR_WARMUP_RATIO)


def compute_losses(model: Any, batch: Any) -> dict[str, Any]:
    return sum_losses(detector_losses(model, batch))


def train() -> None:
    stop.listen()  # From here on, a signal makes the run save and stop.
    model = seeded(build_model).to(world.device)
    freeze(model, FREEZE)
    optimizer = build_optimizer(model)
    parallel = distribute(Apply(model))  # DDP, under torchrun
    train_set = seeded(build_train_set)
    val_set = None if args.no_validate else seeded(build_val_set)
    classes = with_background(class_names(train_set))
    share_classes(train_set, classes)  # It may join sets that number them differently.
    share_classes(val_set, classes)
    progress = Progress(count_samples(train_set), BATCH_SIZE * world.size, args.epochs)
    run = Run(model, optimizer, progress, train_set, val_set)
    resume(run)  # from the newest checkpoint, if there is one

    model.train()
    keep_frozen_norms_in_eval(model, FREEZE)
    for epoch in epochs_left(run):
        for batch in train_batches(train_set, epoch, progress):
            set_lr(optimizer, lr_at, progress)
            losses = parallel(compute_losses, batch)
            losses["loss"].backward()
            grad_norm = clip_grad_norm_(trained_by(optimizer), GRAD_MAX_NORM)
            losses["grad_norm"] = grad_norm
            optimizer.step()
            zero_grad(optimizer)

            record_step(run, losses)
            progress.advance()
            if progress.inner_iter % LOG_EVERY_ITERS == 0 or progress.finished:
                log_losses(run)
            stop.vote(progress.iteration)  # Has a signal asked the run to stop?
        if every_epochs(progress, EVAL_EVERY_EPOCHS):
            validate(run)
        save(run)


def validate(run: "Run") -> None:
    """If a signal cuts the evaluation short, the resumed run does it first."""
    run.evaluation_owed = not args.no_validate
    if args.no_validate:
        return
    with saving_on_failure(lambda: save(run)), suppress(InterruptedError):
        metrics = evaluate(run.model, run.val_set)
        reported = with_values(metrics)
        write_json("metrics.json", reported)
        log_record(run, "val", reported)
        run.evaluation_owed = False


def evaluate(model: nn.Module, dataset: Any) -> dict[str, float]:
    batches = split_into_batches(dataset)
    kept = {}
    pictures = args.work_dir / ("images" if args.test else "eval_visuals")
    with evaluation_mode(model):
        for indices, batch in val_batches(dataset, batches):
            predictions, targets = detect(model, batch)
            require_one_each(predictions, indices)
            found = detection_records(indices, predictions, targets)
            refuse_background(found)
            kept |= found
            if args.test:
                with spool.batch() as spooled:
                    spooled |= found
            for index, image, boxes in zip(indices, batch[0], predictions, strict=True):
                if index < EVAL_SAVE_IMAGES:
                    save_boxes(pictures, index, image, boxes, dataset, EVAL_MIN_SCORE)
    records = in_dataset_order(kept)
    metrics = on_main(
        lambda: report_coco(records, dataset, EVAL_IOU_TYPES, EVAL_MAX_DETS)
    )
    metrics |= on_main(
        lambda: report_voc(records, dataset, EVAL_IOU, EVAL_MODE, EVAL_PLUS_ONE)
    )
    return metrics


def test() -> None:
    model = seeded(build_model).to(world.device)
    checkpoint = load_weights(model, args.test, strict=True)
    on_main(record_start)
    write_status("running")
    dataset = seeded(build_test_set)
    dataset.classes = list(checkpoint.get("meta", {}).get("CLASSES", []))
    on_main(remove_earlier_outputs)
    metrics = with_values(evaluate(model, dataset))
    tested = {"checkpoint": os.path.abspath(args.test), "data": "data.test"}
    write_json("tested.json", tested | {"samples": len(dataset), "command": sys.argv})
    write_json("metrics.json", metrics)
    log.info(f"test {describe(headline(metrics))}  (written to {args.work_dir})")
    spool.write(lambda records: with_names(coco_results(records, dataset), dataset))
    write_status("finished")


def main() -> None:
    parser.parse_args(namespace=args)
    if not (args.epochs >= 1):
        parser.error("--epochs must be at least 1")
    if not 0 <= args.seed < 2**32:
        parser.error("--seed must be from 0 to 4294967295")
    world.join()
    open_work_folder()
    with recording_failures():
        if args.test:
            test()
        else:
            train()
    world.leave()


# Support code, from here to the end.


def guarded_settings(train_set: Any) -> dict[str, Any]:
    """A record for checkpoints: a run resumes by itself only while it is the same."""
    return {
        "seed": args.seed,
        "samples in data.train": count_samples(train_set),
        "data.batch_size": BATCH_SIZE,
        "data.collate": "list",
        "data.drop_last": False,
        "data.shuffle": True,
        "data.train": call_in(build_train_set),
        "data.val": call_in(build_val_set),
        "epochs": args.epochs,
        "forward": "supervised",
        "freeze": FREEZE,
        "grad_clip.max_norm": GRAD_MAX_NORM,
        "grad_clip.norm_type": 2,
        "lr_schedule.by_epoch": False,
        "lr_schedule.min_lr": 0.0,
        "lr_schedule.policy": "CosineAnnealing",
        "lr_schedule.warmup": "linear",
        "lr_schedule.warmup_iters": LR_WARMUP_ITERS,
        "lr_schedule.warmup_ratio": LR_WARMUP_RATIO,
        "model": call_in(build_model),
        "optimizer.lr": LR,
        "optimizer.paramwise": PARAMWISE,
        "optimizer.type": "AdamW",
        "optimizer.weight_decay": WEIGHT_DECAY,
        "vars.base": args.base,
        "vars.data_root": args.data_root,
    }


# --- Small helpers ---


def to_device(value: Any, device: torch.device) -> Any:
    """Move the tensors in any nesting of lists, tuples, mappings and dataclasses."""
    is_dense = type(value) is Tensor and value.layout == torch.strided
    if device.type == "cuda" and is_dense and value.is_cpu and value.is_contiguous():
        value = value.pin_memory()  # or the copy would block
    if isinstance(value, (Tensor, nn.Module)):
        return value.to(device, non_blocking=device.type == "cuda")
    if callable(getattr(type(value), "to", None)):  # such as a PackedSequence
        moved = (value := copy.copy(value)).to(device)
        return value if moved is None else moved
    if is_dataclass(type(value)):
        value = copy.copy(value)
        for name in (entry.name for entry in fields(value)):
            object.__setattr__(
                value, name, to_device(getattr(value, name, None), device)
            )
    if isinstance(value, (list, tuple)):
        items = [to_device(item, device) for item in value]
        return getattr(value, "_make", type(value))(items)  # _make: a named tuple
    if isinstance(value, Mapping):
        value = copy.copy(value) if isinstance(value, MutableMapping) else dict(value)
        for key, item in list(value.items()):
            value[key] = to_device(item, device)
    return value


def to_cpu(value: Any) -> Any:
    return to_device(value, torch.device("cpu"))


@cache
def warn_once(text: str) -> None:
    logging.getLogger("train").warning(f"WARNING: {text}")


# --- Processes, seeds and the position in the run ---

State = dict[str, Any]
SOURCE = Path(__file__).read_bytes()
log = logging.getLogger("train")


def buffers_of(model: nn.Module) -> State:
    """A copy of those that a checkpoint holds, such as BatchNorm's statistics."""
    state = model.state_dict()
    named = model.named_buffers(remove_duplicate=False)
    return {
        name: buffer.to("cpu", copy=True) for name, buffer in named if name in state
    }


def set_buffers(model: nn.Module, values: State) -> None:
    for name, value in values.items():
        buffer = model.get_buffer(name)
        if buffer.shape == value.shape:
            buffer.detach().copy_(value)
        else:  # such as a table that grows with the inputs
            buffer.data = value.to(buffer.device, copy=True)


class World:
    """The processes of this run, and the device of this one."""

    rank, size, device = 0, 1, torch.device("cpu")
    group: Any = None

    def join(self) -> None:
        found = "cuda" if torch.cuda.is_available() else "cpu"
        found = "mps" if torch.backends.mps.is_available() else found
        self.device = torch.device(found if args.device == "auto" else args.device)
        if self.device.type not in ("cpu", found):
            sys.exit(f"No {args.device} device was found. Try --device cpu.")
        if self.device.type == "mps" and "RANK" in os.environ:
            sys.exit("mps serves one process: drop torchrun, or give --device cpu.")
        if self.device.type == "cuda":
            index, count = int(os.getenv("LOCAL_RANK", "0")), torch.cuda.device_count()
            if index >= count:
                sys.exit(f"Too few GPUs for process {index}. Try --device cpu.")
            torch.cuda.set_device(index)
        if "RANK" in os.environ:
            # A rank that starts, scores or saves is awaited longer than a step.
            patience = timedelta(seconds=7200)
            store, self.rank, self.size = next(
                dist.rendezvous("env://", timeout=patience)
            )
            # A restarted group must not find the addresses of the dead one.
            store = dist.PrefixStore(os.getenv("TORCHELASTIC_RESTART_COUNT", ""), store)
            backend = "nccl" if self.device.type == "cuda" else "gloo"
            timeout = timedelta(seconds=600)
            dist.init_process_group(backend, None, timeout, self.size, self.rank, store)
            self.group = dist.new_group(backend="gloo", timeout=patience)

    def gather(self, value: Any) -> list[Any]:
        """Every rank's `value`, on every rank."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, self.group)
        return values

    def leave(self) -> None:
        if "RANK" in os.environ:
            self.gather(None)
            time.sleep(0.05)  # torch 2.4 deadlocks if gloo is still tidying up.
            dist.destroy_process_group()
            self.group = None  # Its threads must end before Python does.


world = World()


def outcome_of(action: Callable[[], Any]) -> Any:
    """A failure is returned, so that it can be sent to the other ranks."""
    try:
        return action()
    except SystemExit as error:
        return error
    except Exception as error:
        log.exception("Rank 0 failed:")
        return SystemExit(repr(error))


def on_main(action: Callable[[], Any]) -> Any:
    """Run `action` on rank 0, and give every rank the outcome."""
    outcome = world.gather(outcome_of(action) if world.rank == 0 else None)[0]
    if isinstance(outcome, SystemExit):
        raise outcome
    return outcome


def gather_on_main(value: Any) -> list[Any]:
    """Every rank's `value` on rank 0, and an empty list elsewhere."""
    values = [value] * world.size if world.rank == 0 else []
    if world.size > 1:
        dist.gather_object(value, values or None, dst=0, group=world.group)
    return values


def from_main(value: Any) -> Any:
    """Rank 0's `value`, on every rank."""
    values = [value]
    if world.size > 1:
        dist.broadcast_object_list(values, src=0, group=world.group)
    return values[0]


class Progress:
    """How far the run has come. Data order, schedules and seeds follow from this."""

    iteration = epoch = sample = 0  # done so far; `sample` counts within the epoch
    ended_early = False
    waited = 0.0  # seconds spent waiting for batches, since the last log line

    def __init__(self, samples: int, batch: int, length: int) -> None:
        self.samples, self.batch = samples, batch  # in an epoch, and in a step
        self.iters_per_epoch = len(range(0, samples, batch))
        if not self.iters_per_epoch:
            sys.exit(f"data.train has {samples} samples: too few for a batch.")
        if len(set(sizes := world.gather(samples))) > 1:
            sys.exit(f"The ranks' data.train differ in length: {sizes}.")
        self.epochs, self.max_iters = length, length * self.iters_per_epoch
        self.allowed = 3 if args.smoke else sys.maxsize  # further iterations
        self.advance(0)

    def advance(self, steps: int = 1) -> None:
        self.iteration, self.allowed = self.iteration + steps, self.allowed - steps
        self.sample += steps * self.batch
        if self.sample >= self.samples:
            self.epoch, self.sample = self.epoch + 1, 0
        self.between_epochs = self.sample == 0
        rest = range(self.sample, self.samples)
        self.inner_iter = self.iters_per_epoch - len(rest[:: self.batch])
        coming = len(rest[: self.batch])  # samples in the next batch
        self.share = math.ceil(coming / world.size)
        # Unlike `iteration`, this follows the data when the batch size changes.
        self.elapsed = self.epoch * self.iters_per_epoch + self.inner_iter
        self.iters_left = min(self.max_iters - self.elapsed, self.allowed)
        self.finished = self.iters_left <= 0 or self.ended_early


def reseed(*position: int | str) -> None:
    """Make what is drawn next depend on `position` alone, so no state needs saving."""
    seed = zlib.crc32(repr(position).encode())
    random.seed(seed)
    np.random.seed(seed ^ 1)  # NumPy and torch would draw the same bits from one seed.
    torch.default_generator.manual_seed(seed)  # far quicker than torch.manual_seed
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed_all(seed)
    if world.device.type == "mps":
        torch.mps.manual_seed(seed)


def seeded(build: Callable[[], Any]) -> Any:
    """Build the same thing on every rank, whatever was built before it."""
    for seed in (random.seed, np.random.seed, torch.manual_seed):
        seed(args.seed)
    return build()


class Stop:
    """A signal only sets a flag, so that the loop can save before it ends."""

    signals = (signal.SIGTERM, signal.SIGINT, getattr(signal, "SIGUSR1", signal.SIGINT))
    signalled = agreed = False
    next_vote, voted_at, vote_time = 0, 0, -math.inf
    parent = os.getppid()

    def listen(self) -> None:
        for number in self.signals:
            signal.signal(number, lambda *_: setattr(self, "signalled", True))

    def notice_orphaning(self) -> None:
        """torchrun dies of a signal that it does not forward, such as SIGUSR1."""
        if "TORCHELASTIC_RUN_ID" in os.environ and os.getppid() != self.parent:
            self.signalled = True

    def vote(self, iteration: int) -> None:
        # The ranks compare flags about once a second, since each step would be slow.
        if iteration >= self.next_vote or (self.signalled and world.size == 1):
            self.notice_orphaning()
            steps, now = iteration - self.voted_at, time.monotonic()
            stride = min(int(steps / (now - self.vote_time)), 2 * steps)
            wishes, strides = zip(*world.gather((self.signalled, stride)))
            self.agreed, self.next_vote = any(wishes), iteration + strides[0]
            self.voted_at, self.vote_time = iteration, now


stop = Stop()


def every_epochs(progress: Progress, interval: int, start: int = 0) -> bool:
    """True after each `interval` epochs, and at the end of the run."""
    since = progress.epoch - start
    due = progress.between_epochs and since >= 0 and since % interval == 0
    return due or progress.finished


# --- Schedules ---


def linear_warmup(iteration: int, length: int, ratio: float) -> float:
    return ratio + (1 - ratio) * iteration / length if iteration < length else 1.0


# --- Datasets ---


def collate_lists(samples: list[Any]) -> Any:
    """One list per field, for samples whose sizes differ."""
    if isinstance(samples[0], dict):
        return {key: [sample[key] for sample in samples] for key in samples[0]}
    if isinstance(samples[0], (list, tuple)):
        return tuple(list(field) for field in zip(*samples, strict=True))
    return (samples,)


def without_background(classes: Sequence[Any]) -> list[str]:
    """A list that opens with the background counts from label 0."""
    names = [str(name) for name in classes]
    return names[1:] if names and names[0].strip("_").lower() == "background" else names


def with_background(names: list[str]) -> list[str]:
    """A list that `without_background` turns into `names`, whatever the first one is."""
    return names if without_background(names) == names else ["__background__", *names]


def class_names(dataset: Any) -> list[str]:
    """The names of labels 1, 2 ... of a dataset, or of the first one that it wraps."""
    if hasattr(dataset, "classes"):
        return without_background(dataset.classes)
    inner = getattr(dataset, "datasets", [getattr(dataset, "dataset", None)])[0]
    return [] if inner is None else class_names(inner)


def read_rgb(path: Path, exif: bool, labelled_size: Any = None) -> Tensor:
    """Three channels from 0 to 1."""
    try:
        with Image.open(path) as file:
            image = ImageOps.exif_transpose(file) if exif else file
            if file.size == labelled_size != image.size:
                image = file  # It was labelled as it is stored.
            if image.mode.startswith("I;16"):  # Converting would cut it off at 255.
                return torch.tensor(np.array(image, np.float32)).repeat(3, 1, 1) / 65535
            if image.mode in ("I", "F"):
                raise OSError("its pixels have 32 bits, and so no known white")
            return torch.as_tensor(pil_to_tensor(image.convert("RGB")) / 255)
    except OSError as error:
        raise OSError(f"{path}: {error}") from error


def find_pictures(root: Path) -> list[Path]:
    """Hidden files and folders are passed over, and other kinds of file are named."""
    endings = [
        "jpg",
        "jpeg",
        "jfif",
        "png",
        "bmp",
        "gif",
        "tif",
        "tiff",
        "webp",
        "avif",
        "ppm",
        "pgm",
    ]
    files = []
    for folder, inner, names in os.walk(root, followlinks=True):
        inner[:] = [name for name in inner if not name.startswith(".")]
        files += [Path(folder, name) for name in names if not name.startswith(".")]
    paths = sorted(path for path in files if path.suffix[1:].lower() in endings)
    if not paths:
        sys.exit(
            f"{root} holds no pictures." if root.is_dir() else f"{root} is no folder."
        )
    if others := sorted({*files} - {*paths}):
        warn_once(f"Passing over {len(others)} other files, such as {others[0]}.")
    for path in paths:
        try:
            Image.open(path).close()
        except OSError as error:
            sys.exit(f"{path} is no picture: {error}")
    return paths


class PictureFolder:
    """The pictures below `root`, without labels."""

    def __init__(
        self, root: str, transform: Callable[..., Any] | None = None, exif: bool = True
    ) -> None:
        self.root, self.transform, self.exif = Path(root).expanduser(), transform, exif
        self.paths = find_pictures(self.root)
        self.classes: list[str] = []  # The checkpoint may know them.

    def __len__(self) -> int:
        return len(self.paths)

    def picture_name(self, index: int) -> str:
        """With its ending, the name is unique."""
        return self.paths[index].relative_to(self.root).as_posix()

    def prepared(self, image: Tensor) -> Any:
        if not self.transform:
            return image
        made = self.transform(to_pil_image((255 * image).round().byte()))
        return pil_to_tensor(made) / 255 if isinstance(made, Image.Image) else made

    def __getitem__(self, index: int) -> Any:
        return (self.prepared(read_rgb(self.paths[index], self.exif)),)


class DetectorPictures(PictureFolder):
    """A sample also has what takes boxes back to the picture's own size."""

    def __getitem__(self, index: int) -> Any:
        original = read_rgb(self.paths[index], self.exif)
        image = self.prepared(original)
        height, width = original.shape[-2:]
        back = (width / image.shape[-1], height / image.shape[-2])
        return image.as_subclass(Tensor), {"image_id": index, "to_original": back}


@dataclass
class Box:
    name: str
    corners: list[float]
    area: float
    iscrowd: bool = False
    difficult: bool = False
    outline: Any = None

    def has_size(self) -> bool:
        return self.corners[2] > self.corners[0] and self.corners[3] > self.corners[1]


@dataclass
class AnnotatedImage:
    path: Path
    image_id: int | str
    source: Path  # the file that lists the boxes
    boxes: list[Box] | None = field(default_factory=list)  # None: not labelled
    size: tuple[float, float] = (1, 0)  # the width and height that the source gives


def keep_trainable(target: dict[str, Any]) -> dict[str, Any]:
    """Without the boxes that torchvision's detectors cannot learn from."""
    boxes = target["boxes"]
    wanted = (boxes[:, 2:] > boxes[:, :2]).all(1)
    for flag in {"iscrowd", "difficult"} & target.keys():
        wanted &= target[flag] == 0
    return target | {
        key: target[key][wanted] for key in {"boxes", "labels", "masks"} & target.keys()
    }


def as_tv_tensors(image: Any, target: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """By these types, torchvision's transforms know what to move with the image."""
    size = image.shape[-2:]
    boxes = tv_tensors.BoundingBoxes(
        target["boxes"], format="XYXY", canvas_size=(*size,)
    )
    typed = target | {"boxes": boxes}
    if "masks" in target:
        typed["masks"] = tv_tensors.Mask(target["masks"])
    return tv_tensors.Image(image), typed


class BoxDataset(Dataset[Any]):
    """Gives (image, target) as torchvision's detectors take them."""

    def __init__(
        self,
        images: list[AnnotatedImage],
        classes: Sequence[str],
        transforms: Callable[..., Any] | None,
        training: bool,
        exif: bool,
    ) -> None:
        self.images, self.transforms, self.training = images, transforms, training
        self.exif, self.warned = exif, set[str]()
        self.flag = np.array([image.size[0] > image.size[1] for image in images])
        self.use_classes(classes)
        for image in images:
            if not image.path.is_file():
                sys.exit(f"{image.source} names a missing image: {image.path}")
            if training and image.boxes is None:
                sys.exit(f"{image.source} has no annotations to train on.")
        corners = [max(box.corners) for image in images for box in image.boxes or []]
        if corners and max(corners) <= 1:
            sys.exit(f"The boxes of {images[0].source} are fractions, and not pixels.")
        flawed = [
            i.path.name for i in images if not all(b.has_size() for b in i.boxes or [])
        ]
        if flawed and training:
            warn_once(
                f"Training leaves out the boxes of no size in {len(flawed)} images, "
                f"such as {', '.join(flawed[:5])}."
            )

    def use_classes(self, classes: Sequence[str]) -> None:
        names = without_background(classes)
        used = {box.name for image in self.images for box in image.boxes or []}
        if classes and classes[0] in used:  # A first class with boxes is no background.
            names = list(classes)
        self.classes = with_background(names)
        self.labels = {name: label for label, name in enumerate(names, 1)}
        for image in self.images:
            for box in image.boxes or []:
                if box.name not in self.labels:
                    sys.exit(
                        f"{image.source}: the class {box.name!r} of {image.path.name} "
                        f"is not among {self.classes}."
                    )

    def warn(self, kind: str, text: str) -> None:
        """Each kind of fault is named for the first image that has it."""
        if kind not in self.warned:
            warn_once(text)
        self.warned.add(kind)

    def __len__(self) -> int:
        return len(self.images)

    def make_target(self, boxes: list[Box], size: tuple[int, int]) -> dict[str, Any]:
        corners = torch.tensor([box.corners for box in boxes], dtype=torch.float32)
        return {
            "boxes": corners.view(-1, 4),
            "labels": torch.tensor(
                [self.labels[box.name] for box in boxes], dtype=torch.long
            ),
        }

    def __getitem__(self, index: int) -> tuple[Any, dict[str, Any]]:
        entry = self.images[index]
        image = read_rgb(entry.path, self.exif, entry.size)
        height, width = image.shape[-2:]
        boxes = entry.boxes or []
        is_outside = [b.corners[0] >= width or b.corners[1] >= height for b in boxes]
        if boxes and all(is_outside):
            self.warn(
                "outside",
                f"{entry.source}: all boxes of {entry.path} lie outside of it.",
            )
        elif boxes and all(entry.size) and entry.size != (width, height):
            self.warn(
                "size", f"{entry.source} gives another size than {entry.path} has."
            )
        if self.training:
            boxes = [box for box in boxes if not (box.iscrowd or box.difficult)]
        target = self.make_target(boxes, (height, width))
        if self.transforms:
            image, target = self.transforms(*as_tv_tensors(image, target))
        # Plain tensors are quicker, and the transforms are done with their types.
        target = {key: value.as_subclass(torch.Tensor) for key, value in target.items()}
        if self.training:
            target = keep_trainable(target)
        elif entry.boxes is None:
            target = {}
        elif len(target["boxes"]) != len(boxes):
            raise ValueError("The transforms of an evaluation must not drop boxes.")
        else:
            for key in ("area", "iscrowd", "difficult"):
                target[key] = torch.tensor([getattr(box, key) for box in boxes])
        if not self.training and image.shape[-2:] != (height, width):
            target["to_original"] = (width / image.shape[-1], height / image.shape[-2])
        if not self.training and boxes:
            back = target["boxes"] * torch.tensor(target.get("to_original", (1, 1)) * 2)
            if (back - torch.tensor([box.corners for box in boxes])).abs().max() > 2:
                self.warn(
                    "moved", "`transforms` moves boxes, and only a resize is undone."
                )
        return image.as_subclass(torch.Tensor), target | {"image_id": entry.image_id}


def share_classes(dataset: Any, classes: Sequence[str]) -> None:
    """Number the classes as training did, whatever ids the dataset's own file has."""
    for part in getattr(dataset, "datasets", [dataset]):
        if classes and isinstance(part, BoxDataset):
            part.use_classes(classes)


def list_voc_images(root: Path, split: Path) -> list[AnnotatedImage]:
    lines = split.read_text("utf-8-sig").splitlines()
    names = [line.strip() for line in lines if line.strip()]
    files = {
        path.stem: path
        for path in sorted((root / "JPEGImages").iterdir())
        if path.suffix.lower() in (".jpg", ".jpeg", ".png", ".bmp")
    }
    numbers = [int(re.sub(r"\D", "", name) or -1) for name in names]
    unique = len(set(numbers) - {-1}) == len(names)
    return [
        AnnotatedImage(
            files.get(name, root / "JPEGImages" / f"{name}.jpg"),
            number if unique else name,
            root / "Annotations" / f"{name}.xml",
            boxes=None,
        )
        for name, number in zip(names, numbers, strict=True)
    ]


def read_voc_boxes(image: AnnotatedImage) -> None:
    root, image.boxes = ElementTree.parse(image.source).getroot(), []
    width, height = (
        float(root.findtext(f"size/{side}") or 0) for side in ("width", "height")
    )
    image.size = (width, height)
    for entry in root.findall("object"):
        name = entry.findtext("name", "").strip()
        texts = [
            entry.findtext(f"bndbox/{key}") for key in ("xmin", "ymin", "xmax", "ymax")
        ]
        if None in texts:
            raise ValueError(f"the `bndbox` of a {name} lacks a corner")
        x1, y1, x2, y2 = (float(str(text)) for text in texts)
        difficult = entry.findtext("difficult", "").strip().lower() in ("1", "true")
        image.boxes.append(
            Box(name, [x1, y1, x2, y2], (x2 - x1) * (y2 - y1), difficult=difficult)
        )


class VocDataset(BoxDataset):
    """An image's id is the digits in its name where those are unique, else the name."""

    def __init__(
        self,
        root: str,
        split: str,
        classes: Sequence[str],
        transforms: Callable[..., Any] | None = None,
        training: bool = False,
        exif: bool = True,
    ) -> None:
        source = Path(root, "ImageSets", "Main", f"{split}.txt")
        try:
            images = list_voc_images(Path(root), source)
            if training or any(image.source.exists() for image in images):
                for image in images:
                    source = image.source
                    read_voc_boxes(image)
        except (OSError, ValueError, ElementTree.ParseError) as error:
            sys.exit(f"Cannot read {source}: {error}")
        super().__init__(images, classes, transforms, training, exif)


# --- Data ---


def load_samples(dataset: Any, seed: str, indices: Sequence[int]) -> Any:
    reseed(seed)  # Augmentations come out alike in whichever process loads them.
    samples = []
    for index in indices:
        try:
            samples.append(dataset[index])
        except Exception as error:
            source = f"sample {index} of {type(dataset).__name__}"
            raise RuntimeError(f"Cannot load {source}: {error!r}") from error
    return samples


def sample_order(samples: int, epoch: int) -> Any:
    return np.random.RandomState([args.seed, epoch]).permutation(samples)


def classes_of(dataset: Any) -> list[str]:
    """The class names of a dataset, or of the first one that it wraps."""
    found = [getattr(dataset, name, None) for name in ("classes", "CLASSES")]
    if isinstance(columns := getattr(dataset, "features", None), dict):  # Hugging Face
        named = [
            column.names for column in columns.values() if hasattr(column, "names")
        ]
        found += named if len(named) == 1 else []
    for names in found:
        if isinstance(names, (list, tuple, np.ndarray)):
            return [str(name) for name in names]
    parts = getattr(dataset, "datasets", [getattr(dataset, "dataset", None)])
    inner = parts[0] if isinstance(parts, list) and parts else None
    return [] if inner is None else classes_of(inner)


def share_of(order: Any, progress: Progress) -> Any:
    """This rank's indices for the next batch."""
    first = progress.sample + world.rank * progress.share
    # The order wraps round, so that no rank's last batch is short.
    return order.take(np.arange(first, first + progress.share), mode="wrap").tolist()


def train_batches(data: Any, epoch: int, progress: Progress) -> Iterator[Any]:
    """This rank's batches for the rest of the epoch, unless the run ends before."""
    asked = time.perf_counter()
    order = sample_order(progress.samples, epoch)
    while progress.epoch == epoch and not (progress.finished or stop.agreed):
        seed = f"{args.seed} load {progress.iteration} {world.rank}"
        batch = collate_lists(load_samples(data, seed, share_of(order, progress)))
        progress.waited += time.perf_counter() - asked
        reseed(args.seed, progress.iteration, world.rank)  # So a resume draws alike.
        yield to_device(batch, world.device)
        asked = time.perf_counter()


# --- Losses, parameters and wrappers ---

NORM_LAYERS = (nn.modules.batchnorm._NormBase, nn.GroupNorm, nn.LayerNorm)


def matches(name: str, *patterns: str) -> bool:
    """Whether a pattern fits `name` or a module that holds it."""
    return any(fnmatchcase(name, p) or fnmatchcase(name, f"{p}.*") for p in patterns)


def matching(model: nn.Module, patterns: Sequence[str], key: str) -> list[nn.Parameter]:
    named = dict(model.named_parameters(remove_duplicate=False))
    for pattern in patterns:
        if not any(matches(name, pattern) for name in named):
            modules = ", ".join(dict(model.named_children()))
            sys.exit(f"{key}: {pattern!r} fits no parameter. Modules: {modules}.")
    return [parameter for name, parameter in named.items() if matches(name, *patterns)]


def freeze(model: nn.Module, patterns: Sequence[str]) -> None:
    for parameter in matching(model, patterns, "freeze"):
        parameter.requires_grad_(False)


def keep_frozen_norms_in_eval(model: nn.Module, patterns: Sequence[str]) -> None:
    for name, module in model.named_modules():
        if isinstance(module, NORM_LAYERS) and matches(f"{name}.weight", *patterns):
            module.eval()


def scalars(values: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name: value
        for name, value in values.items()
        if isinstance(value, Real) or (isinstance(value, Tensor) and value.numel() == 1)
    }


def reduced_term(value: Any) -> Any:
    if isinstance(value, (list, tuple)):
        return sum(reduced_term(member) for member in value)
    return value.mean() if isinstance(value, Tensor) else value


def unnested(outputs: Mapping[str, Any]) -> dict[str, Any]:
    """With the entries of a mapping such as `loss_dict` in its place."""
    values: dict[str, Any] = {}
    for name, value in outputs.items():
        is_nested = "loss" in name and isinstance(value, Mapping)
        values |= dict(value) if is_nested else {name: value}
    return values | {name: outputs[name] for name in values if name in outputs}


def sum_losses(outputs: Any) -> dict[str, Any]:
    """The scalars in `outputs`. Unless it has a `loss`, that is the sum of its terms."""
    if isinstance(outputs, Tensor):
        return {"loss": outputs.mean()}
    values = unnested(outputs) if isinstance(outputs, Mapping) else {}
    terms = {
        name: reduced_term(value) for name, value in values.items() if "loss" in name
    }
    if not terms:
        found = list(values) or type(outputs).__name__
        raise ValueError(f"Expected a value with `loss` in its name, but got {found}.")
    if "loss" not in terms:
        terms["loss"] = sum(terms.values())
        for name in values:
            if "loss" in name.lower() and name not in terms:
                warn_once(
                    f"`{name}` is not in the total: that takes a lower-case `loss`."
                )
    return scalars(values) | terms


def trained_by(optimizer: Optimizer) -> list[Tensor]:
    return [p for g in optimizer.param_groups for p in g["params"] if p.requires_grad]


def apply_multipliers(optimizer: Optimizer) -> None:
    for group in optimizer.param_groups:
        group["lr"] *= group.pop("lr_mult")
        if (decay_mult := group.pop("decay_mult")) != 1 and "weight_decay" in group:
            group["weight_decay"] *= decay_mult


class Apply(nn.Module):
    """Runs `function(model, ...)` as a forward pass, where a wrapper can see it."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return function(self.model, *arguments)


def in_deformable_conv(model: nn.Module, owner: str) -> bool:
    """mmcv's rules for biases leave the offset layer of these alone."""
    parent = model.get_submodule(owner.rpartition(".")[0])
    return bool(owner) and "DeformConv2d" in type(parent).__name__


def require_one_each(predictions: Any, indices: Sized) -> None:
    is_mapping = isinstance(predictions, Mapping)
    if is_mapping or len(predictions) != len(indices):
        found = f"the keys {list(predictions)}" if is_mapping else len(predictions)
        raise ValueError(
            f"Expected {len(indices)} predictions, one per sample, but got {found}: "
            "set `select.output` or `eval.predict`."
        )


# --- The training step ---


def zero_grad(optimizer: Optimizer) -> None:
    """`optimizer.zero_grad()` without its profiler hooks, which take most of its time."""
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            parameter.grad = None


def set_lr(optimizer: Optimizer, schedule: Any, progress: Progress) -> None:
    for group in optimizer.param_groups:
        group["lr"] = schedule(group.setdefault("initial_lr", group["lr"]), progress)


def rates(optimizer: Optimizer) -> State:
    group = optimizer.param_groups[0]
    momentum = group.get("momentum", group.get("betas", [None])[0])
    return {"lr": group.get("lr"), "momentum": momentum}


def log_parameters(model: nn.Module, groups: list[State]) -> None:
    def count(parameters: Any, frozen: bool = False) -> int:
        return sum(p.size().numel() for p in parameters if p.requires_grad or frozen)

    total = count(model.parameters(), frozen=True)
    log.info(f"Training {count(model.parameters()):,} of {total:,} parameters.")
    for group in groups:
        lr, decay = group.get("initial_lr", group.get("lr")), group.get("weight_decay")
        rate = f"lr {lr or 0:.4g}, weight decay {decay or 0:.4g}"
        size = count(group["params"])
        log.info(f"Training a group of {size:,} at {rate}.")


def reads_masks(model: Any) -> bool:
    """Whether the model leaves padding out of the positions in an image."""
    kinds = ("detr", "conditional_detr", "deformable_detr", "dab-detr")
    return model.config.model_type in (*kinds, "table-transformer")


def detector_inputs(model: Any, images: Sequence[Tensor]) -> dict[str, Tensor]:
    """One batch of one size, in which each box keeps its share of its image."""
    is_real_time = model.config.model_type.startswith(("rt_detr", "d_fine", "deim"))
    if not is_real_time:  # as their image processors do
        mean, deviation = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
        images = [normalize(image, mean, deviation) for image in images]
    height, width = (max(image.shape[axis] for image in images) for axis in (1, 2))
    if not reads_masks(model):
        size = [side + -side % (32 if is_real_time else 1) for side in (height, width)]
        stretched = [interpolate(i[None], size, mode="bilinear") for i in images]
        return {"pixel_values": torch.cat(stretched)}

    def padded(image: Tensor) -> Tensor:
        return pad(image, (0, width - image.shape[-1], 0, height - image.shape[-2]))

    masks = [torch.ones_like(image[0], dtype=torch.long) for image in images]
    return {
        "pixel_values": torch.stack([padded(image) for image in images]),
        "pixel_mask": torch.stack([padded(mask) for mask in masks]),
    }


def far_corners(image: Tensor) -> Tensor:
    return image.new_tensor([image.shape[-1], image.shape[-2]] * 2)


def detector_losses(model: Any, batch: Any) -> Any:
    """It takes labels from 0, and centres and sides as shares of the image."""
    highest = max(
        (n for target in batch[1] for n in target["labels"].tolist()), default=0
    )
    if highest > (
        count := model.config.num_labels
    ):  # DETR would learn it as "no object".
        raise ValueError(
            f"The data has {highest} or more classes; `num_labels` is {count}."
        )
    labels = [
        {
            "class_labels": target["labels"] - 1,
            "boxes": box_convert(
                target["boxes"] / far_corners(image), "xyxy", "cxcywh"
            ),
        }
        for image, target in zip(*batch, strict=True)
    ]
    return model(**detector_inputs(model, batch[0]), labels=labels)


def detect(model: Any, batch: Any) -> tuple[list[State], Any]:
    """Boxes in each image's own pixels, chosen as the model's image processor does."""
    images, targets = batch
    outputs, found = model(**detector_inputs(model, images)), []
    for image, logits, boxes in zip(images, outputs.logits, outputs.pred_boxes):
        queries, classes = logits.shape
        if classes > model.config.num_labels:  # The last one means "no object".
            scores, labels = logits.softmax(1)[:, :-1].max(1)
        else:
            count = min(100, logits.numel()) if reads_masks(model) else queries
            scores, places = logits.sigmoid().flatten().topk(count)
            boxes, labels = boxes[places // classes], places % classes
        boxes = box_convert(boxes, "cxcywh", "xyxy") * far_corners(image)
        found.append({"boxes": boxes, "scores": scores, "labels": labels + 1})
    return found, targets


def parameter_groups(model: nn.Module, rules: State) -> list[State]:
    """One group for each pair of multipliers that the rules give."""
    groups: dict[tuple[float, float], list[nn.Parameter]] = {}
    custom = rules.get("custom_keys", {})
    longest_first = sorted(custom, key=lambda key: (-len(key), key))
    names = [
        name if "." in name else f".{name}" for name, _ in model.named_parameters()
    ]
    for key in custom:
        if not any(key in name for name in names):
            warn_once(f"`paramwise.custom_keys` has {key!r}, which fits no parameter.")
    named = model.named_parameters()
    for name, parameter in named:
        owner, _, own_name = name.rpartition(".")
        module = model.get_submodule(owner)
        in_dcn = in_deformable_conv(model, owner)
        lr_mult = decay_mult = 1.0
        if isinstance(module, NORM_LAYERS):
            decay_mult = rules.get("norm_decay_mult", 1.0)
        elif own_name == "bias" and not in_dcn:
            lr_mult = rules.get("bias_lr_mult", 1.0)
            decay_mult = rules.get("bias_decay_mult", 1.0)
        if keys := [key for key in longest_first if key in f"{owner}.{own_name}"]:
            lr_mult = custom[keys[0]].get("lr_mult", 1.0)
            decay_mult = custom[keys[0]].get("decay_mult", 1.0)
        if not parameter.requires_grad:
            continue
        groups.setdefault((lr_mult, decay_mult), []).append(parameter)
    return [
        {"params": parameters, "lr_mult": lr_mult, "decay_mult": decay_mult}
        for (lr_mult, decay_mult), parameters in groups.items()
    ]


def distribute(model: nn.Module) -> nn.Module:
    """Give every rank the weights of rank 0, and average gradients from here on."""
    if world.size == 1:
        return model
    world.gather(None)  # Slow starters are awaited under the longer timeout.
    parallel = DistributedDataParallel(model)
    parallel.broadcast_buffers = False  # after their first copy
    if world.size > 2:
        # DDP regroups gradients after its first pass, which reorders sums of three or
        # more. A throwaway pass makes a resumed run add up as an unbroken one does.
        empty_pass(parallel, [p for p in model.parameters() if p.requires_grad])
        model.zero_grad()
    return parallel


def empty_pass(parallel: Any, parameters: list[nn.Parameter]) -> None:
    """A pass that adds 0 to the gradients of `parameters`, and needs no batch."""
    model, parallel.module = parallel.module, nn.Module()
    parallel.module.forward = lambda _: sum(0 * p.sum() for p in parameters)
    parallel(None).backward()
    parallel.module = model


# --- Weight files and trackers ---


class Ignored:
    """Stands in for an object beside the weights, such as a run's arguments."""

    def __init__(self, *_: Any) -> None:
        pass

    def __setstate__(self, _: Any) -> None:
        pass


class IgnoredConfig:
    """Stands in for a kind of dict, such as mmcv's ConfigDict."""

    def __new__(cls, *_: Any) -> Any:
        return OrderedDict()


def stand_in(path: str) -> type:
    module, _, name = path.rpartition(".")
    base = IgnoredConfig if name.lower().endswith("dict") else Ignored
    return type(name, (base,), {"__module__": module or "builtins"})


def refused_name(error: BaseException) -> str:
    """The class or function that a safe load would not call."""
    found = re.search(r"GLOBAL (\S+)", str(error))
    return found[1] if found else ""


def bare_weights(model: nn.Module, checkpoint: dict[str, Any]) -> dict[str, Any]:
    """The weights in `checkpoint`, without what DDP, compiling and Lightning add to names."""
    own = {name.replace("_orig_mod.", ""): name for name in model.state_dict()}
    found, weights = checkpoint.get("state_dict", checkpoint.get("model")), {}
    for name, value in (found if isinstance(found, dict) else checkpoint).items():
        name = name.replace("_orig_mod.", "")
        while name not in own and name.startswith(("module.", "model.")):
            name = name.partition(".")[2]
        weights[own.get(name, name)] = value
    return weights


# --- Logs and checkpoints ---


def write_file(name: str | Path, write: Callable[[Any], object]) -> None:
    """The file takes its name only once all of it is on the disk."""
    path = args.work_dir / name
    unfinished = path.with_name(f".unfinished{world.rank}{path.suffix}.tmp")
    try:
        with unfinished.open("wb") as file:
            write(file)
            file.flush()
            os.fsync(file.fileno())
        unfinished.replace(path)
    except BaseException as error:
        unfinished.unlink(missing_ok=True)
        if isinstance(error, (OSError, RuntimeError)):  # torch wraps the disk's.
            cause = error.__context__ if isinstance(error, RuntimeError) else None
            sys.exit(f"Cannot write {path}: {cause or error}")
        raise


def write_json(name: str, value: Any) -> None:
    text = f"{json.dumps(value, default=float)}\n"
    on_main(lambda: write_file(name, lambda file: file.write(text.encode())))


def rewind_logs(sizes: State) -> None:
    """Drop the records that came after a checkpoint, since they are about to repeat."""
    names = ("train.log", "train.log.json", "eval.log")
    paths = list(filter(Path.exists, map(args.work_dir.joinpath, names)))
    if not sizes and any(b'{"mode"' in path.read_bytes() for path in paths):
        aside = tempfile.mkdtemp(prefix="replaced_", dir=args.work_dir)
        for path in paths:  # No checkpoint here leads up to them.
            shutil.copy(path, aside)
    for path in paths:
        with path.open("r+b") as file:
            size = file.seek(min(sizes.get(path.name, 0), path.stat().st_size))
            later = file.read() if path.name == "train.log" else b""  # Warnings stay.
            file.truncate(file.seek(size))
            file.write(re.sub(rb"(?m)^\S+ \S+ (train|val) .*\n", b"", later))
    if not any(path.stat().st_size for path in args.work_dir.glob("train.log.json")):
        append_json({"torch": str(torch.__version__), "world_size": world.size})


def append_json(record: State) -> None:
    try:
        with (args.work_dir / "train.log.json").open("a") as file:
            print(json.dumps(record, default=float), file=file)
    except OSError as error:
        sys.exit(f"Cannot write {args.work_dir / 'train.log.json'}: {error}")


def describe(values: State) -> str:

    def show(value: Any) -> str:
        if isinstance(value, dict):
            return f"({describe(value)})"
        return f"{value:.4g}" if isinstance(value, float) else str(value)

    return "  ".join(f"{k} {show(v)}" for k, v in values.items() if v is not None)


def headline(metrics: State) -> State:
    """Names with a `/` are cells of a table."""
    return {name: value for name, value in metrics.items() if "/" not in name}


def optimizer_state(model: nn.Module, optimizer: Optimizer) -> State:
    known = {id(parameter): name for name, parameter in model.named_parameters()}
    names = [known.get(id(p)) for g in optimizer.param_groups for p in g["params"]]
    return optimizer.state_dict() | {"type": type(optimizer).__name__, "names": names}


def matched_by_name(own: State, saved: State) -> dict[int, Any]:
    """The saved states of the parameters that `own` has too, under their new numbers."""
    if saved.get("type") != own["type"]:
        log.warning(f"{own['type']} starts with a fresh state.")
        return {}
    places = {name or index: index for index, name in enumerate(saved["names"])}
    found = {i: places.get(name or i) for i, name in enumerate(own["names"])}
    return {i: saved["state"][old] for i, old in found.items() if old in saved["state"]}


def restore_optimizer(model: nn.Module, optimizer: Optimizer, saved: State) -> None:
    own = optimizer_state(model, optimizer)  # Rates and groups stay this script's.
    own["state"] |= matched_by_name(own, saved)
    optimizer.load_state_dict(own)
    for parameter, state in optimizer.state.items():
        for key, value in state.items():  # Fused updates assume the parameter's layout.
            is_dense = (
                torch.is_tensor(value) and value.dim() > 1 and not value.is_sparse
            )
            if is_dense and value.shape == parameter.shape:
                state[key] = torch.empty_like(parameter, dtype=value.dtype).copy_(value)


def git(*words: str) -> bytes:
    """Empty without git, or outside a repository."""
    command = ["git", "--no-optional-locks", *words]
    try:
        return subprocess.check_output(command, stderr=subprocess.DEVNULL)
    except (OSError, subprocess.CalledProcessError):
        return b""


def differing_buffers(model: nn.Module) -> list[State]:
    """For each rank, the buffers in which it differs from rank 0."""
    ranks = gather_on_main(buffers_of(model))
    return [
        {k: v for k, v in own.items() if not v.to_dense().equal(ranks[0][k].to_dense())}
        for own in ranks
    ]


def read_checkpoint(path: str | Path, **options: Any) -> State:
    try:
        path = Path(path).expanduser()
        return dict(torch.load(path, "cpu", weights_only=True, **options))
    except Exception as error:  # noqa: BLE001 - a damaged file can raise anything
        unsafe = refused_name(error)
        hint = (
            "Weights beside such objects load with --load-from; a whole model does not."
        )
        cause = f"loading it would run {unsafe}. {hint}" if unsafe else repr(error)
        sys.exit(f"Cannot read {path}: {cause}")


def write_checkpoint(name: str | Path, checkpoint: State) -> None:
    """Refuses what `read_checkpoint` would refuse, while the run can still be mended."""

    def write(file: Any) -> None:
        torch.save(checkpoint, file)
        file.flush()
        try:
            torch.load(file.name, "cpu", weights_only=True, mmap=True)
        except pickle.UnpicklingError as error:
            unsafe = refused_name(error) or "an object"
            sys.exit(f"{name} would not load safely, since it holds {unsafe}.")

    write_file(name, write)


def sync_folder() -> None:
    """New names must outlast a power cut too."""
    with suppress(OSError):  # Not every system opens or syncs a folder.
        descriptor = os.open(args.work_dir, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def link_latest(name: str) -> None:
    (link := args.work_dir / ".latest.tmp").unlink(missing_ok=True)
    try:
        link.symlink_to(name)
        link.replace(args.work_dir / "latest.pth")
    except OSError:  # This file system has no links.
        with (args.work_dir / name).open("rb") as source:
            write_file("latest.pth", lambda file: shutil.copyfileobj(source, file))


def store(name: str, checkpoint: State) -> None:
    write_checkpoint(name, checkpoint)
    link_latest(name)
    sync_folder()
    for outdated in checkpoint["run"]["files"][: -max(CHECKPOINT_KEEP, 0)]:
        if outdated != "latest.pth":  # A run may have started from that file.
            (args.work_dir / outdated).unlink(missing_ok=True)


def read_foreign_checkpoint(path: str | Path) -> State:
    """Also opens files that hold other objects, and runs nothing stored in them."""
    allowed, names = list(get_safe_globals()), {""}
    try:
        while True:
            try:
                return read_checkpoint(path)
            except SystemExit as refusal:
                if (name := refused_name(refusal.__context__ or refusal)) in names:
                    break
                names.add(name)
                add_safe_globals([stand_in(name)])
    finally:
        clear_safe_globals()
        add_safe_globals(allowed)
    return read_checkpoint(path)  # Its refusal names the object.


def numbered(unit: str) -> list[Path]:
    """The checkpoints that are named after epochs or iterations, the newest first."""
    pattern = re.compile(rf"{unit}_\d+\.(pth|dcp)")
    paths = [path for path in args.work_dir.iterdir() if pattern.fullmatch(path.name)]
    return sorted(paths, key=lambda path: -int(path.stem.split("_")[1]))


def real_files(*stems: str) -> list[Path]:
    """Those of these checkpoints that are files, and not links."""
    paths = [args.work_dir / f"{stem}.pth" for stem in stems]
    return [path for path in paths if path.is_file() and not path.is_symlink()]


def peek(path: Path) -> State:
    """A checkpoint whose tensors stay on the disk."""
    return read_checkpoint(path, mmap=True)


def newest_whole() -> Path | None:
    if shards := next(args.work_dir.glob("*.dcp"), None):
        sys.exit(f"{shards} needs `dist: fsdp`. Give another --work-dir.")
    series = [numbered("epoch"), numbered("iter"), real_files("latest")]
    iterations = {}
    for paths in series:
        for path in paths:
            try:
                iterations[path] = peek(path).get("meta", {}).get("iter", 0)
                break
            except SystemExit as error:
                log.warning(f"{error}\nLooking for an earlier checkpoint.")
    if any(series) and not iterations:
        sys.exit(f"No checkpoint in {args.work_dir} can be read.")
    return max(iterations, key=iterations.__getitem__, default=None)


# --- Scorers ---

Record = dict[str, Any]


def as_array(value: Any, dtype: Any) -> Any:
    if isinstance(value, Tensor):  # Forcing is slow, even where it changes nothing.
        value = value.numpy(force=value.requires_grad or not value.is_cpu)
    return np.array(value, dtype)


def original_boxes(boxes: Any, target: Mapping[str, Any]) -> Any:
    """The boxes in the pixels of the image as it was before any resizing."""
    corners = as_array(boxes, np.float32).reshape(-1, 4)
    if "to_original" in target:
        corners *= np.tile(target["to_original"], 2)
    return corners


def detection_record(
    index: int, prediction: Mapping[str, Any], target: Mapping[str, Any] | None
) -> Record:
    target = target or {}
    image_id = target.get("image_id", index)
    scores = as_array(prediction["scores"], np.float32)
    labels = prediction.get("labels")
    record = {
        "image_id": image_id.item() if hasattr(image_id, "item") else image_id,
        "boxes": original_boxes(prediction["boxes"], target),
        "scores": scores,
        "labels": as_array([1] * len(scores) if labels is None else labels, np.int64),
    }
    labels = as_array(target["labels"] if "boxes" in target else [], np.int64)
    if (lowest := labels.min(initial=1)) < 1:
        raise ValueError(f"Sample {index} has label {lowest}; labels start at 1.")
    if "boxes" not in target:
        return record
    record["true_boxes"] = original_boxes(target["boxes"], target)
    record["true_labels"] = labels
    record["ignored"] = np.zeros(len(labels), bool)
    for flag in {"iscrowd", "difficult"} & target.keys():
        record["ignored"] |= as_array(target[flag], bool)
    if "area" in target:
        record["area"] = as_array(target["area"], float)
    return record


def detection_records(
    indices: Sequence[int], predictions: Any, targets: Any
) -> dict[int, Record]:
    rows = zip(indices, predictions, targets or [None] * len(indices), strict=True)
    return {row[0]: detection_record(*row) for row in rows}


def refuse_background(records: Mapping[int, Record]) -> None:
    for index, record in records.items():
        if "labels" in record and record["labels"].min(initial=1) < 1:
            rule = "labels start at 1. `eval.predict` can shift or drop them"
            raise ValueError(f"The model gives sample {index} label 0; {rule}.")


def names_by_label(records: Sequence[Record], dataset: Any) -> dict[int, str]:
    seen = {label for record in records for label in record["true_labels"].tolist()}
    numbers = {label: str(label) for label in sorted(seen)}
    names = dict(enumerate(class_names(dataset), 1))
    highest = max(record["labels"].max(initial=0) for record in records)
    if names and highest > len(names):
        warn_once(f"The model gives label {highest}, but `classes` has {len(names)}.")
    return dict(sorted((numbers | names).items()))


def is_labelled(records: Sequence[Record]) -> bool:
    return all("true_boxes" in record for record in records)


def joined(records: Sequence[Record], key: str) -> Any:
    return np.concatenate([record[key] for record in records])


def as_xywh(boxes: Any) -> Any:
    corners = boxes.astype(float)
    return np.hstack([corners[:, :2], corners[:, 2:] - corners[:, :2]])


def box_iou(a: Any, b: Any, plus_one: bool) -> Any:
    """The first axis holds the 4 corners, and the rest broadcast. In mmdet's float32."""
    extra = np.float32(plus_one)
    width = np.minimum(a[2], b[2]) - np.maximum(a[0], b[0]) + extra
    height = np.minimum(a[3], b[3]) - np.maximum(a[1], b[1]) + extra
    shared = np.maximum(width, 0) * np.maximum(height, 0)
    area_a, area_b = ((c[2] - c[0] + extra) * (c[3] - c[1] + extra) for c in (a, b))
    return shared / np.maximum(area_a + area_b - shared, 1e-6)


def with_values(metrics: Mapping[str, float]) -> dict[str, float]:
    """A metric without ground truth has none."""
    return {name: value for name, value in metrics.items() if math.isfinite(value)}


def category_ids(dataset: Any) -> Iterator[Any]:
    """For each sample, the ids by label that its own annotation file has, if any."""
    *earlier, last = getattr(dataset, "datasets", [dataset])
    for part in earlier:
        yield from itertools.repeat(getattr(part, "category_by_label", None), len(part))
    yield from itertools.repeat(getattr(last, "category_by_label", None))


def coco_results(records: Iterable[Record], dataset: Any) -> Iterator[Record]:
    """The detections in COCO's results format, with the dataset's own ids."""
    for record, ids in zip(records, category_ids(dataset), strict=False):
        columns = (record["labels"], as_xywh(record["boxes"]), record["scores"])
        rows = zip(*(column.tolist() for column in columns), strict=True)
        for place, (label, box, score) in enumerate(rows):
            if ids and label not in ids:
                continue  # Any number for it could be taken for another category.
            result = {
                "image_id": record["image_id"],
                "category_id": ids[label] if ids else label,
                "bbox": box,
                "score": score,
            }
            if record.get("masks"):
                result["segmentation"] = record["masks"][place]
            yield result


def coco_truth(records: Sequence[Record], names: dict[int, str]) -> Any:
    """Images and annotations are numbered anew, so no id of the user's can mislead."""
    images: list[Record] = []
    annotations: list[Record] = []
    for number, record in enumerate(records, 1):
        masks = record.get("true_masks") or record.get("masks")
        height, width = masks[0]["size"] if masks else (1, 1)
        images.append({"id": number, "height": height, "width": width})
        boxes = as_xywh(record["true_boxes"])
        labels = record["true_labels"]
        areas = record.get("area", boxes[:, 2] * boxes[:, 3])
        for place, box in enumerate(boxes.tolist()):
            annotation = {
                "id": len(annotations) + 1,
                "image_id": number,
                "category_id": int(labels[place]),
                "bbox": box,
                "area": float(areas[place]),
                "iscrowd": int(record["ignored"][place]),
            }
            if "true_masks" in record:
                annotation["segmentation"] = record["true_masks"][place]
            annotations.append(annotation)
    truth = COCO()
    categories = [{"id": label, "name": name} for label, name in names.items()]
    truth.dataset = {
        "info": {},
        "images": images,
        "annotations": annotations,
        "categories": categories,
    }
    truth.createIndex()
    return truth


def coco_detections(records: Sequence[Record], iou_type: str) -> Any:
    # Rows of an array load far quicker than mappings.
    counts = [len(record["scores"]) for record in records]
    images = np.arange(1, len(records) + 1).repeat(counts)
    scores = joined(records, "scores")
    labels = joined(records, "labels")
    if iou_type == "bbox":
        boxes = as_xywh(joined(records, "boxes"))
        return np.column_stack([images, boxes, scores, labels])
    masks = [mask for record in records for mask in record["masks"]]
    rows = zip(images.tolist(), labels.tolist(), scores.tolist(), masks, strict=True)
    keys = ("image_id", "category_id", "score", "segmentation")
    return [dict(zip(keys, row, strict=True)) for row in rows]


def coco_mean(values: Any) -> float:
    """COCO marks with -1 what has no ground truth."""
    return float(values[values > -1].mean()) if (values > -1).any() else math.nan


def coco_figures(scorer: Any, names: Sequence[str]) -> dict[str, float]:
    # The axes are IoU, recall (of precision alone), class, object size and cap.
    precision = np.asarray(scorer.eval["precision"])[..., -1]
    recall = np.asarray(scorer.eval["recall"])
    sizes = dict(enumerate("sml", 1))
    caps = dict(enumerate(scorer.params.maxDets))
    figures = {
        "mAP": precision[..., 0],
        "mAP_50": precision[0, ..., 0],
        "mAP_75": precision[5, ..., 0],
        **{f"mAP_{size}": precision[..., i] for i, size in sizes.items()},
        **{f"AR@{cap}": recall[..., 0, i] for i, cap in caps.items()},
        **{f"AR_{size}": recall[..., i, -1] for i, size in sizes.items()},
        **{f"AP/{name}": precision[:, :, i, 0] for i, name in enumerate(names)},
        **{f"AP_50/{name}": precision[0, :, i, 0] for i, name in enumerate(names)},
    }
    return {name: coco_mean(values) for name, values in figures.items()}


def score_coco(
    records: Sequence[Record],
    dataset: Any,
    iou_types: Sequence[str],
    max_dets: Sequence[int],
) -> dict[str, float]:
    if not is_labelled(records):
        return {}
    # COCO breaks ties between scores by image id.
    records = sorted(records, key=lambda r: (type(r["image_id"]) is str, r["image_id"]))
    names = names_by_label(records, dataset)
    metrics: dict[str, float] = {}
    for kind in iou_types:
        with redirect_stdout(io.StringIO()):
            truth = coco_truth(records, names)
            detections = coco_detections(records, kind)
            found = truth.loadRes(detections) if len(detections) else COCO()
            scorer = COCOeval(truth, found, kind)
            scorer.params.maxDets = sorted(max_dets)
            scorer.evaluate()
            scorer.accumulate()
        figures = coco_figures(scorer, list(names.values()))
        metrics |= {f"{kind}_{name}": value for name, value in figures.items()}
    return metrics


def judge_detections(record: Record, iou: float, plus_one: bool) -> tuple[Any, ...]:
    """Labels, scores and verdicts: 1 is right, 0 is wrong, and -1 does not count."""
    order = np.argsort(-record["scores"], kind="stable")
    labels, verdicts = record["labels"][order], np.zeros(len(order), np.int8)
    if len(record["true_boxes"]):
        # Where two boxes overlap a detection equally, the one that counts wins.
        truths = np.argsort(record["ignored"], kind="stable")
        boxes, true_boxes = record["boxes"][order], record["true_boxes"][truths]
        overlaps = box_iou(boxes.T[:, :, None], true_boxes.T[:, None], plus_one)
        overlaps[labels[:, None] != record["true_labels"][truths]] = -1
        close = np.flatnonzero(overlaps.max(1) >= iou)
        nearest = truths[overlaps[close].argmax(1)]
        verdicts[close[np.unique(nearest, return_index=True)[1]]] = 1
        verdicts[close[record["ignored"][nearest]]] = -1
    return labels, record["scores"][order], verdicts


def average_precision(verdicts: Any, truths: int, mode: str) -> float:
    found = np.cumsum(verdicts[verdicts >= 0])
    recall, precision = found / truths, found / np.arange(1, len(found) + 1)
    envelope = np.maximum.accumulate(precision[::-1])[::-1]
    if mode == "area":
        return float(np.diff(recall, prepend=0) @ envelope)
    # These levels carry mmdet's rounding (0.30000000000000004), as published scores do.
    reached = np.searchsorted(recall, np.arange(11) * 0.1)
    return float(np.append(envelope, 0)[reached].mean())


def score_voc(
    records: Sequence[Record], dataset: Any, iou: float, mode: str, plus_one: bool
) -> dict[str, float]:
    if not is_labelled(records):
        return {}
    judged = [judge_detections(record, iou, plus_one) for record in records]
    labels, scores, verdicts = (
        np.concatenate(column) for column in zip(*judged, strict=True)
    )
    true_labels = np.concatenate([r["true_labels"][~r["ignored"]] for r in records])
    details: dict[str, float] = {}
    for label, name in names_by_label(records, dataset).items():
        own = np.flatnonzero(labels == label)
        ranked = verdicts[own[np.argsort(-scores[own], kind="stable")]]
        truths = int((true_labels == label).sum())
        details |= {f"gts/{name}": truths, f"dets/{name}": len(own)}
        if truths:
            details[f"recall/{name}"] = int((ranked == 1).sum()) / truths
            details[f"AP/{name}"] = average_precision(ranked, truths, mode)
    precisions = [value for name, value in details.items() if name.startswith("AP/")]
    return {"mAP": float(np.mean(precisions)) if precisions else math.nan} | details


def as_picture(image: Tensor, low: float = 0.0, high: float = 1.0) -> Image.Image:
    pixels = (image.detach().cpu().float() - low) * (255 / (high - low))
    pixels = pixels.reshape(-1, *pixels.shape[-2:]).permute(1, 2, 0).squeeze(2)
    return Image.fromarray(pixels.clamp(0, 255).round().byte().numpy())


def in_view(image: Tensor) -> Image.Image:
    """A normalised image is stretched back between black and white."""
    black, white = min(float(image.min()), 0), max(float(image.max()), 1)
    return as_picture(image, black, white).convert("RGB")


def save_picture(picture: Image.Image, folder: Path, name: str) -> str:
    folder.mkdir(parents=True, exist_ok=True)
    picture.save(folder / f"{name}.png")
    return f"{folder.name}/{name}.png"


def class_colours() -> Any:
    return np.random.RandomState(0).randint(48, 256, (256, 3), np.uint8)


def save_boxes(
    folder: Path,
    index: int,
    image: Tensor,
    found: Mapping[str, Any],
    dataset: Any,
    min_score: float,
) -> None:
    picture = in_view(image)
    pen, colours = ImageDraw.Draw(picture), class_colours().tolist()
    names = dict(enumerate(class_names(dataset), 1))
    record = detection_record(index, found, None)
    columns = (record[key].tolist() for key in ("scores", "labels", "boxes"))
    for score, label, box in sorted(zip(*columns, strict=True)):  # The best is on top.
        if score >= min_score and box[2] >= box[0] and box[3] >= box[1]:
            colour = tuple(colours[label % 256])
            pen.rectangle(box, outline=colour, width=2)
            text = f"{names.get(label, label)} {score:.2f}"
            corner = (box[0] + 3, box[1] + 2)
            pen.text(corner, text, "white", stroke_width=1, stroke_fill="black")
    is_named = hasattr(dataset, "picture_name")
    path = folder / (dataset.picture_name(index) if is_named else f"{index:06}")
    save_picture(picture, path.parent, path.name)


def with_names(records: Iterable[Any], pictures: Any) -> Iterator[Any]:
    """Each prediction names its `file` and, where that is known, its `class`."""
    for record in records:
        if "file" in record:
            record["output"] = record["file"]
        record["file"] = pictures.picture_name(
            record.get("index", record.get("image_id"))
        )
        if "category_id" in record:
            names = dict(enumerate(without_background(pictures.classes), 1))
        else:
            names = dict(enumerate(pictures.classes))
        if (label := record.get("category_id", record.get("label"))) in names:
            record["class"] = names[label]
        yield record


# --- Logs and checkpoints ---


def record_start(iteration: int = 0, finished: bool = False) -> None:
    """Adds a line to runs.jsonl."""
    commit = git("rev-parse", "HEAD").decode().strip() or None
    start = {
        "command": sys.argv,
        "flags": vars(args),
        "commit": commit,
        "dirty": commit and bool(git("status", "--porcelain", "--untracked-files=no")),
        "script": f"{zlib.crc32(SOURCE):08x}",
        "python": platform.python_version(),
        "torch": torch.__version__,
        "host": platform.node(),
        "world_size": world.size,
        "time": time.strftime("%Y-%m-%dT%H:%M:%S%z"),
        "iteration": iteration,
        "finished": finished,
    }
    path = args.work_dir / "runs.jsonl"
    lines = path.read_bytes().splitlines() if path.exists() else []
    start["diff"] = keep_diff() if start["dirty"] else None
    if lines and iteration and not finished:
        warn_of_other_code(lines[-1], start)
    lines += [json.dumps(start, default=str).encode(), b""]
    write_file(path.name, lambda file: file.write(b"\n".join(lines)))


@dataclass
class Run:
    """A run that is going on. Its checkpoints hold all that changes here."""

    model: nn.Module
    optimizer: Any
    progress: Progress
    train_set: Any
    val_set: Any
    unlogged: list[Any] = field(default_factory=list)  # steps since the last log line
    rates: State = field(default_factory=dict)  # of the latest step
    sizes: State = field(default_factory=dict)  # of the logs, at the checkpoint
    files: list[str] = field(default_factory=list)  # its checkpoints, oldest first
    origins: list[str] = field(default_factory=list)  # what --resume-from named
    # A resume warns of a change in these, and refuses one in `settings`.
    flags: State = field(
        default_factory=lambda: {
            "--load-from": args.load_from,
            "--pictures": args.pictures,
        }
    )
    logged_at: tuple[int, float] = (0, 0.0)  # the iteration and the time of that line
    evaluation_owed: bool = False
    as_read: State = field(default_factory=dict)  # the optimizer's state as loaded
    bar: Any = None

    def __post_init__(self) -> None:
        self.settings: State = guarded_settings(self.train_set)


def open_work_folder() -> None:
    if args.smoke:
        scratch = TemporaryDirectory(prefix="smoke_")
        atexit.register(scratch.cleanup)
        args.work_dir = world.gather(scratch.name)[0]
    args.work_dir = Path(args.work_dir, "test" if args.test else "").expanduser()
    on_main(lock_work_folder)
    name = "test.log" if args.test else "train.log"
    text_log = logging.FileHandler(args.work_dir / name, "a", "utf-8", delay=True)
    for handler in (Console(), text_log):
        handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%F %T"))
        log.addHandler(handler)
    log.setLevel("ERROR" if world.rank else "INFO")
    log.propagate = False
    log_evaluations()


def write_status(state: str) -> None:
    write_json("status.json", {"state": state})


def load_weights(model: nn.Module, path: str, strict: bool) -> Any:
    checkpoint = read_foreign_checkpoint(path)
    if isinstance(frozen := checkpoint.get("frozen"), dict) and frozen:
        sys.exit(f"{path} lacks {min(frozen)}: set `checkpoint.trainable_only`.")
    weights = bare_weights(model, checkpoint)
    explain_misfits(model.state_dict(), weights, path, strict)
    missing, unexpected = model.load_state_dict(weights, strict=False)
    if missing and (strict or len(unexpected) == len(weights)):
        sys.exit(f"{path} lacks the weights {missing}.")
    report = log.warning if missing or unexpected else log.info
    report(f"Loaded {path}. Missing keys: {missing}. Unexpected keys: {unexpected}.")
    return checkpoint


SCRIPT = ast.parse(SOURCE)


def call_in(builder: Callable[..., Any]) -> str:
    """What a `build_` function does, as text with its imports spelled out."""
    paths: dict[str, str] = {}
    for node in SCRIPT.body:
        if isinstance(node, ast.ImportFrom):
            paths |= {n.asname or n.name: f"{node.module}.{n.name}" for n in node.names}
        elif isinstance(node, ast.FunctionDef) and node.name == builder.__name__:
            first, *rest = node.body[bool(ast.get_docstring(node)) :]
            call = node if rest else getattr(first, "value", node)
    for name in [node for node in ast.walk(call) if isinstance(node, ast.Name)]:
        name.id = paths.get(name.id, name.id)
    return ast.unparse(call)


def record_step(run: Run, losses: State) -> None:
    """Losses stay on their device until a line is due, so no step waits for them."""
    values = {k: v.detach() if torch.is_tensor(v) else v for k, v in losses.items()}
    now = run.progress
    run.unlogged.append((now.iteration + 1, world.rank, now.share, values))
    run.rates = rates(run.optimizer)
    run.bar.update()


def checked_steps(run: Run) -> list[Any]:
    """The steps that are not logged yet. A loss that is not finite ends the run."""
    for *_, values in run.unlogged:
        values.update({name: float(value) for name, value in values.items()})
    ranks, signals = zip(*world.gather((run.unlogged, stop.signalled)))
    steps = sorted(step for own in ranks for step in own)
    stop.next_vote = 0 if any(signals) else stop.next_vote
    for iteration, rank, _, values in steps:
        for name, value in values.items():
            if "loss" in name and not math.isfinite(value):
                sys.exit(f"At iteration {iteration} on rank {rank}: {name} is {value}.")
    return steps


def log_record(run: Run, mode: str, values: State) -> None:
    """As in mmcv's logs, `epoch` and `iter` count from 1."""
    now = run.progress
    epoch = now.epoch + (now.sample > 0)
    inner = now.inner_iter or now.iters_per_epoch
    text = describe(headline(values) if mode == "val" else values)
    if mode == "train":
        text += f"  eta {tqdm.format_interval(values['time'] * now.iters_left)}"
    log.info(f"{mode} epoch {epoch}  iter {inner}  {text}")
    if world.rank == 0:
        place = {"mode": mode, "epoch": epoch, "iter": inner, "step": now.iteration}
        record = place | {"lr": run.rates["lr"]} | values
        append_json(record)


def log_losses(run: Run) -> None:
    """One line, with the means over the samples and ranks since the last one."""
    totals, counts = Counter[str](), Counter[str]()
    for _, _, samples, values in checked_steps(run):
        samples = values.pop("num_samples", samples)
        for name, value in values.items():
            if math.isfinite(value) and samples:
                totals[name] += value * samples
                counts[name] += samples
    values = run.rates | {name: totals[name] / counts[name] for name in totals}
    before, run.logged_at = run.logged_at, (run.progress.iteration, time.perf_counter())
    steps = run.progress.iteration - before[0]
    values["time"], run.unlogged = (run.logged_at[1] - before[1]) / steps, []
    values["data_time"], run.progress.waited = run.progress.waited / steps, 0.0
    if world.device.type == "cuda":
        values["memory"] = torch.cuda.max_memory_allocated() // 2**20
    log_record(run, "train", values)


def by_rank(state: Any) -> list[Any]:
    """A plain script for one process saves its own state, and not a list."""
    return state if isinstance(state, list) else [state]


def plain_optimizer(saved: State, layout: list[Any]) -> State:
    kind, *groups = layout
    names = [name for group in groups for name, _ in group]
    return saved | {"type": kind, "names": names}


def plain_progress(plain: State, run: Run) -> State:
    meta = plain["meta"]
    steps = round(meta.get("part_of_epoch", 0) * run.progress.iters_per_epoch)
    progress = {
        "iteration": meta["iter"],
        "epoch": meta["epoch"],
        "sample": steps * run.progress.batch,
        "batch": run.progress.batch,
    }
    return progress


def from_plain(plain: State, run: Run) -> State:
    """The same state, as this script would have saved it."""
    saved: State = plain | {
        "state_dict": plain.get("trained", plain["state_dict"]),
        "rank_buffers": [{}],
        "gradients": by_rank(plain.get("gradients", [])),
        "loss": by_rank(plain.get("loss", {})),
        "progress": plain_progress(plain, run),
        "history": {"sizes": {}},
        "run": {"format": 1, "settings": run.settings, "files": [], "origins": []},
    }
    saved["run"]["evaluation_owed"] = False
    if isinstance(plain["layout"], dict):
        saved["optimizer"] = {
            name: plain_optimizer(own, plain["layout"][name])
            for name, own in plain["optimizer"].items()
        }
    else:
        saved["optimizer"] = plain_optimizer(plain["optimizer"], plain["layout"])
    return saved


def save(run: Run, name: str = "") -> None:
    """Write a checkpoint. All ranks call this together."""
    model, now, unlogged = run.model, run.progress, checked_steps(run)
    named = model.named_parameters()
    bad = [key for key, p in named if p.requires_grad and not p.isfinite().all()]
    bad = max(world.gather(bad))
    if bad:
        sys.exit(f"Not saving: an update has made {bad[0]} non-finite.")
    own = f"iter_{now.iteration}" if now.sample else f"epoch_{now.epoch}"
    name = f"{name or own}.pth"
    run.files = [file for file in run.files if file != name] + [name]
    sizes = {path.name: path.stat().st_size for path in args.work_dir.glob("*.log*")}
    place = ("iteration", "epoch", "sample", "batch", "ended_early")
    notes = ("settings", "files", "origins", "flags", "evaluation_owed")
    checkpoint: State = {
        "meta": {"epoch": now.epoch, "iter": now.iteration},
        "state_dict": model.state_dict(),
        "rank_buffers": differing_buffers(model),
        "optimizer": optimizer_state(model, run.optimizer),
        "progress": {key: getattr(now, key) for key in place},
        "history": {"unlogged": unlogged, "rates": run.rates, "sizes": sizes},
        "run": {key: getattr(run, key) for key in notes} | {"format": 1},
    }
    if classes := classes_of(run.train_set):
        checkpoint["meta"].setdefault("CLASSES", classes)
    checkpoint |= run.as_read
    on_main(lambda: store(name, to_cpu(checkpoint)))
    run.files = run.files[-max(CHECKPOINT_KEEP, 0) :]


def restore(run: Run, saved: State) -> None:
    model, ranks = run.model, saved["rank_buffers"]
    saved["state_dict"].update(ranks[world.rank % len(ranks)])
    try:
        model.load_state_dict(saved["state_dict"])
    except RuntimeError as error:
        sys.exit(f"The checkpoint does not fit this model. {error}")
    restore_optimizer(model, run.optimizer, saved["optimizer"])
    if (batch := saved["progress"]["batch"]) != run.progress.batch:
        log.warning(f"The global batch changes from {batch} to {run.progress.batch}.")
    vars(run.progress).update(saved["progress"], batch=run.progress.batch)
    run.progress.advance(0)
    vars(run).update(
        saved["history"] | saved["run"], settings=run.settings, flags=run.flags
    )
    run.unlogged = [] if world.rank else run.unlogged  # Rank 0 takes them all over.
    if run.evaluation_owed:  # Its save comes before any step has set the rates.
        run.as_read = {"optimizer": saved["optimizer"]}


def content_of(start: Path) -> str:
    return f"content {zlib.crc32(start.read_bytes())}"


def began_at(start: Path, origins: list[str]) -> bool:
    """Whether the run began at this file, and not at one that it has replaced."""
    is_named = os.path.abspath(start) in origins
    # The project may have been moved since.
    is_named |= os.path.relpath(start, args.work_dir) in origins
    # The run's own files change as it goes on, and older runs kept no content.
    is_own = start.resolve().parent == args.work_dir.resolve()
    knows_content = any(origin.startswith("content ") for origin in origins)
    if is_own or not knows_content or not start.exists():
        return is_named
    return is_named and content_of(start) in origins


def starting_point(settings: State) -> tuple[Path | None, bool]:
    """The checkpoint to go on from, and whether it is one that the user has named."""
    newest = newest_whole()
    if not args.resume_from:
        return newest, False
    start = Path(args.resume_from).expanduser()
    notes = peek(newest).get("run", {}) if newest else {}
    if began_at(start, notes.get("origins", [])) and notes["settings"] == settings:
        return newest, False
    return start, True


def resume(run: Run) -> None:
    """Go on from this run's newest checkpoint, or else from the one that is named."""
    path, is_named = on_main(lambda: starting_point(run.settings))
    if not path:
        on_main(lambda: set_aside([], 0))
        if args.load_from:
            load_weights(run.model, args.load_from, strict=False)
        return
    saved = read_checkpoint(path)
    if "experiment" in saved:
        if not is_named:
            remedy = f"Give another --work-dir, or --resume-from {path} to go on."
            sys.exit(f"{path} is a plain script's. {remedy}")
        saved = from_plain(saved, run)
    if saved.get("run", {}).get("format") != 1:
        sys.exit(f"{path} holds no run to resume. Try --load-from, or `format: mmcv`.")
    old, new = saved["run"].get("settings", run.settings), run.settings
    keys = [key for key in sorted(old | new) if old.get(key) != new.get(key)]
    changes = "".join(f"\n  {key}: {old.get(key)} -> {new.get(key)}" for key in keys)
    if changes and not is_named:
        remedy = f"Give another --work-dir, or --resume-from {path} to accept them."
        sys.exit(f"These settings differ from the checkpoint's:{changes}\n{remedy}")
    if is_named:
        saved["run"]["origins"] += [os.path.abspath(path), content_of(path)]
        # This spelling stays the same when the project is moved.
        saved["run"]["origins"].append(os.path.relpath(path, args.work_dir))
        saved["progress"]["ended_early"] = False
    if path.resolve().parent != args.work_dir.resolve():  # Its files are not here.
        saved["run"]["files"], saved["history"]["sizes"] = [], {}
    if not saved["run"]["files"] and path.resolve().parent == args.work_dir.resolve():
        saved["run"]["files"] = [path.resolve().name]
    restore(run, saved)
    for name, value in saved["run"].get("flags", {}).items():
        if run.flags.get(name, value) != value:
            change = f"{name} was {value!r} for {path}, and is {run.flags[name]!r} now"
            if run.progress.finished and not is_named:
                sys.exit(f"That run has finished: {change}. Give another --work-dir.")
            log.warning(f"WARNING: {change}. The run goes on from there.")
    if is_named:
        keep = [*run.files, path.resolve().name] if run.files else []
        on_main(lambda: set_aside(keep, run.progress.iteration))
    if not is_named and path.name != "latest.pth":
        on_main(lambda: link_latest(path.name))
    if changes:
        log.warning(f"Going on with new settings:{changes}")
    log.info(f"Resumed from {path} at iteration {run.progress.iteration}.")


def epochs_left(run: Run) -> Iterator[int]:
    """Takes up the logs and an open evaluation, counts epochs, and keeps the status."""
    progress = run.progress
    on_main(lambda: record_start(progress.iteration, progress.finished))
    if progress.finished and not run.evaluation_owed:
        write_status("finished")
        log.info(f"The run has finished at iteration {progress.iteration}.")
        return
    on_main(lambda: record_source(progress.iteration))
    on_main(lambda: rewind_logs(run.sizes))
    write_status("running")
    log.info("The model and the loader are ready.")
    devices = f"{world.size} x {world.device.type}, global batch {progress.batch}"
    log.info(f"Training in {args.work_dir} on {devices}.")
    log_parameters(run.model, run.optimizer.param_groups)
    for key, (count, length) in {
        "lr_schedule.warmup_iters": (LR_WARMUP_ITERS, progress.max_iters)
    }.items():
        if count >= length:
            warn_once(f"`{key}` has {count}, and the run ends at {length}.")
    total = progress.iteration + progress.iters_left
    hidden = True if world.rank else None  # None: shown on a terminal alone
    run.bar = tqdm(total=total, initial=progress.iteration, leave=False, disable=hidden)
    run.logged_at = (progress.iteration, time.perf_counter())
    if run.evaluation_owed:  # The run was stopped in the middle of one.
        validate(run)
        save(run)
        run.as_read = {}
    while not (progress.finished or stop.agreed):
        yield progress.epoch
    finished = progress.finished and not run.evaluation_owed
    run.bar.close()
    if args.smoke:
        resume(run)  # Does the checkpoint load?
    write_status(state := "finished" if finished else "stopped")
    log.info(f"The run has {state} at iteration {progress.iteration}.")


# --- Evaluation ---

score_log = log.getChild("scores")


def remove_earlier_outputs() -> None:
    """The files of another test must not pass for this one's."""
    for name in ("images", "arrays"):
        shutil.rmtree(args.work_dir / name, ignore_errors=True)


def log_table(convention: str, heading: str, metrics: Mapping[str, float]) -> None:
    """Lay out the metrics whose names have the form `column/row`."""
    cells = [name.split("/", 1) for name in metrics if "/" in name]
    columns = dict.fromkeys(column for column, _ in cells)
    rows = dict.fromkeys(row for _, row in cells)
    width = max(map(len, [heading, *rows]))
    score_log.info(convention)
    score_log.info(f"{heading:{width}}" + "".join(f"{name:>13}" for name in columns))
    for row in rows:
        values = [metrics.get(f"{column}/{row}", math.nan) for column in columns]
        texts = [f"{v:13}" if isinstance(v, int) else f"{v:13.4f}" for v in values]
        score_log.info(f"{row:{width}}" + "".join(texts).replace("nan", "  -"))


@contextmanager
def evaluation_mode(model: nn.Module) -> Iterator[None]:
    """No gradients in the block. After it, modes and buffers are as they were."""
    modes, own = {part: part.training for part in model.modules()}, buffers_of(model)
    # What is scored is what a checkpoint holds: the buffers of rank 0.
    shared = from_main(own)
    set_buffers(model, shared)
    try:
        with torch.no_grad():
            model.eval()
            yield
    finally:
        model.train(modes[model])
        for part, training in modes.items():
            part.training = training
        set_buffers(model, own)


class Spool:
    """Predictions wait on the disk, and an error with them waits for the metrics."""

    batches, error = 0, ""

    @contextmanager
    def batch(self) -> Iterator[dict[int, Any]]:
        path = args.work_dir / f".predictions{world.rank}.tmp"
        try:
            yield (records := dict[int, Any]())  # by index
            with path.open("ab" if self.batches else "wb") as file:
                pickle.dump(records, file)
            self.batches += 1
        except Exception as error:
            if not self.error:
                log.exception("Cannot keep a prediction:")
                self.error = repr(error)

    def read(self, rank: int, batches: int) -> Generator[Any, None, None]:
        with (path := args.work_dir / f".predictions{rank}.tmp").open("a+b") as file:
            file.seek(0)
            for _ in range(batches):
                yield from pickle.load(file).items()
        path.unlink()

    def write(self, convert: Any = iter) -> None:
        """`convert` gets the records in order. It must be lazy: rank 0 alone reads."""
        (args.work_dir / "predictions.json").unlink(missing_ok=True)
        counts, errors = zip(*world.gather((self.batches, self.error)))
        self.error = max(errors)
        pairs = heapq.merge(*map(self.read, range(world.size), counts))
        if self.error:
            sys.exit(f"The metrics are written, but no predictions: {self.error}")
        texts = (json.dumps(e, default=float) for e in convert(r for _, r in pairs))
        entries = (f"{', ' * bool(n)}{text}".encode() for n, text in enumerate(texts))
        parts = itertools.chain([b"["], entries, [b"]\n"])
        on_main(lambda: write_file("predictions.json", lambda f: f.writelines(parts)))


spool = Spool()


def report_coco(
    records: Sequence[Record],
    dataset: Any,
    iou_types: Sequence[str],
    max_dets: Sequence[int],
) -> dict[str, float]:
    if metrics := score_coco(records, dataset, iou_types, max_dets):
        cap = f"at most {max(max_dets)} detections per image and class"
        log_table(f"COCO: IoU 0.50 to 0.95, {cap}", "class", metrics)
    return metrics


def report_voc(
    records: Sequence[Record], dataset: Any, iou: float, mode: str, plus_one: bool
) -> dict[str, float]:
    if metrics := score_voc(records, dataset, iou, mode, plus_one):
        convention = f"VOC: IoU {iou}, mode {mode}, plus_one {plus_one}"
        log_table(f"{convention}; difficult boxes do not count", "class", metrics)
    return metrics


def split_into_batches(dataset: Any) -> list[range]:
    """The same batches for any process count, so the score is the same too."""
    indices = range(count_samples(dataset))
    if not indices:
        sys.exit("There is nothing to evaluate: the dataset is empty.")
    batches = [indices[start:][:BATCH_SIZE] for start in indices[::BATCH_SIZE]]
    return batches[: 2 if args.smoke else None]


def val_batches(dataset: Any, batches: list[range]) -> Iterator[Any]:
    """This rank's share of `batches`, each with its indices."""
    own = batches[world.rank :: world.size]
    for indices in own:
        stop.notice_orphaning()
        if stop.signalled:
            break
        seed = f"{args.seed} evaluate {indices}"
        batch = collate_lists(load_samples(dataset, seed, indices))
        reseed(args.seed, "predict", indices.start)
        yield indices, to_device(batch, world.device)
    if any(world.gather(stop.signalled)):
        stop.agreed = True
        raise InterruptedError


def in_dataset_order(kept: dict[int, Any]) -> list[Any]:
    kept = {k: v for own in gather_on_main(kept) for k, v in own.items()}
    return [kept[index] for index in sorted(kept)]


# --- Guards and repairs ---


def count_samples(dataset: Any) -> int:
    if isinstance(dataset, IterableDataset):
        sys.exit(
            f"{type(dataset).__name__} is a stream: say who shares it out, in "
            "`data.split`. It takes no `sampler` and no `group_by`."
        )
    return len(dataset)


def explain_misfits(own: State, weights: State, path: str, strict: bool) -> None:
    if own and not own.keys() & weights.keys():
        first = list(weights)[:3]
        sys.exit(f"No weight in {path} fits the model; it starts with {first}.")
    misfits = "".join(
        f"\n  {k}: {list(v.shape)} in the file, {list(own[k].shape)} in the model"
        for k, v in weights.items()
        if isinstance(own.get(k), Tensor)
        and not nn.parameter.is_lazy(own[k])
        and v.shape != own[k].shape
    )
    if misfits:
        remedy = "" if strict else "; `load_from.skip` leaves weights out"
        sys.exit(f"Shapes differ in {path}{remedy}:{misfits}")


def is_on_all_ranks(error: BaseException) -> bool:
    """Where this script gives up with a message, all its ranks do."""
    place = traceback.extract_tb(error.__traceback__)[-1]
    return isinstance(error, SystemExit) and place.filename == __file__


@contextmanager
def recording_failures() -> Iterator[None]:
    """A failure on any rank goes into the log and into status.json."""
    try:
        yield
    except BaseException as error:
        if not is_on_all_ranks(error):
            log.exception(f"Rank {world.rank} failed:")
        elif world.rank == 0:
            log.error(f"Error: {error}")
        if "find_unused_parameters" in str(error):
            fix = "set `dist.find_unused_parameters: true` in the spec, or `freeze`"
            log.error(f"Some parameters got no gradient: {fix} them.")
        # A refusal to start leaves the status of the run that the folder holds.
        status = args.work_dir / "status.json"
        has_ended = status.exists() and "running" not in status.read_text()
        if not (has_ended and is_on_all_ranks(error)):
            with suppress(SystemExit):
                write_file(
                    status.name, lambda file: file.write(b'{"state": "failed"}\n')
                )
        if isinstance(error, Exception) or is_on_all_ranks(error):
            sys.exit(1)
        raise


@contextmanager
def saving_on_failure(save: Callable[[], None]) -> Iterator[None]:
    """An error in an evaluation must not cost the training before it."""
    try:
        yield
    except (SystemExit, Exception) as error:
        if is_on_all_ranks(error) or world.size == 1:  # Saving takes all ranks.
            save()
        raise


def lock_work_folder() -> None:
    """The system frees this lock when the process dies, and workers never hold it."""
    try:
        args.work_dir.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(args.work_dir / ".lock", os.O_RDWR | os.O_CREAT, 0o666)
    except OSError as error:
        sys.exit(f"Cannot lock the work folder {args.work_dir}: {error}")
    try:
        import fcntl

        fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):
        holder = os.read(descriptor, 200).decode().strip()
        sys.exit(f"A running job is using {args.work_dir}: {holder}. Give --work-dir.")
    except (ImportError, OSError):
        log.warning(
            f"WARNING: {args.work_dir} has no locks. Start no second job in it."
        )
    holder = f"process {os.getpid()} on {platform.node()}"
    with suppress(OSError):  # A full disk is named where it matters.
        os.write(descriptor, holder.ljust(200).encode())


class Console(logging.Handler):
    """Writes above the progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        with suppress(OSError):  # A closed terminal must not cost the last save.
            tqdm.write(self.format(record))
            sys.stdout.flush()


def log_evaluations() -> None:
    if args.test:
        return
    handler = logging.FileHandler(args.work_dir / "eval.log", "a", "utf-8", delay=True)
    # It takes the tables of scores, and the lines that start with "val".
    handler.addFilter(lambda r: r.name != log.name or r.getMessage()[:4] == "val ")
    log.addHandler(handler)


def set_aside(keep: list[str], iteration: int) -> None:
    """Move away what a run that starts at `iteration` would write over."""
    paths = [p for p in numbered("epoch") + numbered("iter") if p.name not in keep]
    for path in real_files("best", "latest"):
        if path.name in keep:
            continue
        if not keep or peek(path)["meta"]["iter"] > iteration:
            paths.append(path)
    if paths:
        aside = Path(tempfile.mkdtemp(prefix="replaced_", dir=args.work_dir))
        for path in [
            *args.work_dir.glob("train.log*"),
            *args.work_dir.glob("eval.log"),
        ]:
            shutil.copy(path, aside)
        for path in paths:
            path.rename(aside / path.name)
        latest = args.work_dir / "latest.pth"
        if latest.is_symlink() and not latest.exists():  # Its file has just been moved.
            latest.unlink()
            if keep:
                link_latest(keep[-1])
        log.warning(f"The checkpoints that this run replaces are now in {aside}.")


def record_source(iteration: int) -> None:
    path = args.work_dir / "train.py"
    if path.exists() and path.read_bytes() != SOURCE:
        earlier = path.with_name(f"train.until_iter_{iteration}.py")
        while earlier.exists():
            earlier = earlier.with_suffix(".again.py")
        path.rename(earlier)
        log.warning(f"The script has changed. What {path} held is now {earlier}.")
    write_file(path.name, lambda file: file.write(SOURCE))


def keep_diff() -> str:
    """Writes what is not committed, as `git apply` takes it. Returns the file's name."""
    diff = git("diff-index", "--patch", "--binary", "HEAD")
    name = f"uncommitted_{zlib.crc32(diff):08x}.diff"
    write_file(name, lambda file: file.write(diff))
    return name


def warn_of_other_code(earlier: bytes, start: State) -> None:
    with suppress(ValueError, KeyError, TypeError):  # A damaged record stops no run.
        for key in ("commit", "torch"):
            if (was := json.loads(earlier)[key]) != start[key]:
                now = f"and goes on under {start[key]}"
                log.warning(f"WARNING: The run was under {key} {was}, {now}.")


if __name__ == "__main__":
    main()
