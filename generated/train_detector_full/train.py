# /// script
# requires-python = ">=3.10"
# dependencies = ["hotcoco", "numpy", "torch>=2.4", "tqdm"]
# ///
"""Train train_detector_full.

    python train.py
    torchrun --nproc-per-node N train.py

Stop it at any time: the same command goes on from the newest checkpoint.
Launch it by its path, from the folder that your imports and data paths start at.
Rendered from train_detector_full.yaml: edit that, and run `specgen render` again.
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
import multiprocessing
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
from bisect import bisect_right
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
from functools import cache, cached_property
from numbers import Real
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

if tuple(map(int, torch.__version__.split(".")[:2])) < (2, 4):
    sys.exit("This script needs torch 2.4. The spec's `torch` sets an older one.")

import numpy as np
from hotcoco import COCO, COCOeval
from torch import Tensor, nn
from torch import distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import clip_grad_norm_
from torch.optim import Optimizer
from torch.serialization import add_safe_globals, clear_safe_globals, get_safe_globals
from torch.utils.data import DataLoader, IterableDataset
from tqdm import tqdm

sys.path.insert(0, os.getcwd())  # Import from the launch folder, as `python -m` does.

from examples.shape_detectors import Detector
from examples.shape_models import WeightNorm
from examples.shapes import Boxes

BATCH_SIZE = 4
PERSISTENT_WORKERS = True
WORKERS = 1
EPOCHS = 3
LR = 0.05
MOMENTUM = 0.9
PARAMWISE = {"bias_lr_mult": 2, "norm_decay_mult": 0}
WEIGHT_DECAY = 0.0001
LR_GAMMA = 0.1
LR_STEP_EPOCHS = [2]
LR_WARMUP_ITERS = 5
LR_WARMUP_RATIO = 0.1
MOMENTUM_CYCLIC_TIMES = 1
MOMENTUM_GAMMA = 1
MOMENTUM_STEP_RATIO_UP = 0.4
MOMENTUM_TARGET_RATIO = [0.8947368421052632, 1]
GRAD_MAX_NORM = 35

GPUS = [0, 1]

EVAL_IOU_TYPES = ["bbox"]
EVAL_MAX_DETS = [1, 10, 100]
CHECKPOINT_META = {"CLASSES": ["red", "green", "blue"], "exp_name": "train_detector"}
LOG_EVERY_ITERS = 5

parser = argparse.ArgumentParser(usage="%(prog)s [options]", allow_abbrev=False)
add = parser.add_argument
add("--work-dir", default="work_dirs/train_detector_full", help="folder of the run")
add("--seed", type=int, default=0, help="everything random follows from it")
add("--device", default="auto", choices=["auto", "cpu", "cuda", "mps"])
add("--resume-from", metavar="CHECKPOINT", help="go on, even with new settings")
add("--load-from", metavar="WEIGHTS", help="initial weights")
add("--smoke", action="store_true", help="a short trial in a temporary folder")
add("--no-validate", action="store_true", help="train without evaluating")
add("--test", metavar="CHECKPOINT", help="score these weights, and train nothing")
args = parser.parse_args([])  # The defaults, until `main` reads the command line.


def build_model() -> nn.Module:
    return Detector()


def build_train_set() -> Any:
    return Boxes(count=48)


def build_val_set() -> Any:
    return Boxes(count=13, seed=1)


def build_hooks() -> list[Any]:
    return [
        WeightNorm(),
    ]


def build_optimizer(model: nn.Module) -> Optimizer:
    optimizer = torch.optim.SGD(
        parameter_groups(model, PARAMWISE),
        lr=LR,
        momentum=MOMENTUM,
        weight_decay=WEIGHT_DECAY,
        fused=world.device.type != "mps",
    )
    apply_multipliers(optimizer)
    start_momentum_at_zero(optimizer)
    return optimizer


def lr_at(base: float, progress: "Progress") -> float:
    lr = base * LR_GAMMA ** bisect_right(LR_STEP_EPOCHS, progress.epoch)
    return lr * linear_warmup(progress.iteration, LR_WARMUP_ITERS, LR_WARMUP_RATIO)


def momentum_at(base: float, progress: "Progress") -> float:
    return base * cyclic(
        cosine,
        progress.elapsed,
        progress.max_iters,
        MOMENTUM_TARGET_RATIO,
        MOMENTUM_CYCLIC_TIMES,
        MOMENTUM_STEP_RATIO_UP,
        MOMENTUM_GAMMA,
    )


def compute_losses(model: Any, batch: Any, optimizer: Any) -> dict[str, Any]:
    outputs = model.train_step(batch, optimizer)
    return with_outputs(step_losses(outputs), outputs)


def train() -> None:
    stop.listen()  # From here on, a signal makes the run save and stop.
    model = seeded(build_model).to(world.device)
    optimizer = build_optimizer(model)
    parallel = distribute(Apply(model))  # DDP, under torchrun
    train_set = seeded(build_train_set)
    val_set = None if args.no_validate else seeded(build_val_set)
    order = GroupedOrder(
        aspect_ratio_groups(train_set),
        count_samples(train_set),
        BATCH_SIZE,
        world.size,
        sample_order,
    )
    progress = Progress(order.samples, BATCH_SIZE * world.size, EPOCHS)
    loader = make_loader(
        Reader(train_set),
        Jobs(progress, order),
        collate_lists,
        WORKERS,
        persistent=PERSISTENT_WORKERS,
    )
    runner = Runner(model, optimizer, train_set, progress)
    hooks = Hooks(seeded(build_hooks), runner, progress)
    run = Run(model, optimizer, progress, train_set, val_set, hooks)
    resume(run)  # from the newest checkpoint, if there is one

    model.train()
    for epoch in epochs_left(run):
        if progress.between_epochs:
            model.train()
            hooks.call("before_train_epoch")
        for batch in train_batches(loader, epoch, progress):
            set_lr(optimizer, lr_at, progress)
            set_momentum(optimizer, momentum_at, progress)
            hooks.call("before_train_iter")
            parallel = follow_freezing(parallel)  # What trains may have changed.
            losses = parallel(compute_losses, batch, optimizer)
            losses["loss"].backward()
            grad_norm = clip_grad_norm_(trained_by(optimizer), GRAD_MAX_NORM)
            losses["grad_norm"] = grad_norm
            optimizer.step()
            hooks.show(losses, progress.share)
            hooks.call("after_train_iter")
            optimizer.zero_grad()  # Hooks may look at the gradients first.

            record_step(run, scalars(losses) | runner.additions())
            progress.advance()
            if progress.between_epochs:
                hooks.call("after_train_epoch")
            hooks.end_if_asked()
            if progress.inner_iter % LOG_EVERY_ITERS == 0 or progress.finished:
                log_losses(run)
            stop.vote(progress.iteration)  # Has a signal asked the run to stop?
        if progress.between_epochs or progress.finished:
            validate(run)
        save(run)


def validate(run: "Run") -> None:
    """If a signal cuts the evaluation short, the resumed run does it first."""
    run.evaluation_owed = not args.no_validate
    if args.no_validate:
        return
    with saving_on_failure(lambda: save(run)), suppress(InterruptedError):
        metrics = evaluate(run.model, run.val_set)
        run.hooks.runner.metrics = metrics or run.hooks.runner.metrics
        reported = with_values(metrics)
        write_json("metrics.json", reported)
        log_record(run, "val", reported)
        run.hooks.call("after_evaluate")
        run.hooks.end_if_asked()
        run.evaluation_owed = False


def predict(model: Any, batch: Any) -> tuple[Any, Any]:
    inputs, targets = split_batch(batch)
    return model(inputs), targets


def evaluate(model: nn.Module, dataset: Any) -> dict[str, float]:
    batches = split_into_batches(dataset)
    kept = {}
    with evaluation_mode(model):
        for indices, batch in val_batches(dataset, batches):
            predictions, targets = predict(model, batch)
            require_one_each(predictions, indices)
            found = detection_records(indices, predictions, targets)
            refuse_background(found)
            kept |= found
            if args.test:
                with spool.batch() as spooled:
                    spooled |= found
    records = in_dataset_order(kept)
    return on_main(lambda: report_coco(records, dataset, EVAL_IOU_TYPES, EVAL_MAX_DETS))


def test() -> None:
    model = seeded(build_model).to(world.device)
    load_weights(model, args.test, strict=True)
    on_main(record_start)
    write_status("running")
    dataset = seeded(build_val_set)
    metrics = with_values(evaluate(model, dataset))
    tested = {"checkpoint": os.path.abspath(args.test), "data": "data.val"}
    write_json("tested.json", tested | {"samples": len(dataset), "command": sys.argv})
    write_json("metrics.json", metrics)
    log.info(f"test {describe(headline(metrics))}  (written to {args.work_dir})")
    spool.write(lambda records: coco_results(records, dataset))
    write_status("finished")


def main() -> None:
    parser.parse_args(namespace=args)
    if not 0 <= args.seed < 2**32:
        parser.error("--seed must be from 0 to 4294967295")
    world.join()
    open_work_folder()
    if args.device == "auto" and world.device.type == "cpu":
        log.warning("WARNING: `gpus` is set but NO GPU WAS FOUND. Running on the CPU.")
    check_process_count(len(GPUS))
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
        "data.group_by": "aspect_ratio",
        "data.shuffle": True,
        "data.train": call_in(build_train_set),
        "data.val": call_in(build_val_set),
        "epochs": EPOCHS,
        "forward": "train_step",
        "grad_clip.max_norm": GRAD_MAX_NORM,
        "grad_clip.norm_type": 2,
        "lr_schedule.by_epoch": True,
        "lr_schedule.gamma": LR_GAMMA,
        "lr_schedule.policy": "step",
        "lr_schedule.step": LR_STEP_EPOCHS,
        "lr_schedule.warmup": "linear",
        "lr_schedule.warmup_iters": LR_WARMUP_ITERS,
        "lr_schedule.warmup_ratio": LR_WARMUP_RATIO,
        "model": call_in(build_model),
        "momentum_schedule.anneal_strategy": "cos",
        "momentum_schedule.by_epoch": False,
        "momentum_schedule.cyclic_times": MOMENTUM_CYCLIC_TIMES,
        "momentum_schedule.gamma": MOMENTUM_GAMMA,
        "momentum_schedule.policy": "cyclic",
        "momentum_schedule.step_ratio_up": MOMENTUM_STEP_RATIO_UP,
        "momentum_schedule.target_ratio": MOMENTUM_TARGET_RATIO,
        "optimizer.lr": LR,
        "optimizer.momentum": MOMENTUM,
        "optimizer.paramwise": PARAMWISE,
        "optimizer.type": "SGD",
        "optimizer.weight_decay": WEIGHT_DECAY,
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
            ids = GPUS
            if index >= len(ids) or max(ids) >= count:
                sys.exit(f"Too few GPUs for process {index}. Try --device cpu.")
            torch.cuda.set_device(ids[index])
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


def on_any_rank(flag: bool) -> bool:
    """One small collective, where `gather` takes two and a pickle."""
    if world.size > 1:
        flags = torch.tensor(int(flag))
        dist.all_reduce(flags, group=world.group)
        return bool(flags)
    return flag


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


def end_early(progress: Progress) -> None:
    progress.ended_early = progress.finished = True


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


# --- Schedules ---

Curve = Callable[[float, float, float], float]


def cosine(start: float, end: float, fraction: float) -> float:
    return end + (start - end) * (1 + math.cos(math.pi * fraction)) / 2


def linear(start: float, end: float, fraction: float) -> float:
    return start + (end - start) * fraction


def cyclic(
    curve: Curve,
    position: int,
    length: int,
    ratios: Sequence[float],
    cycles: int,
    rise_share: float,
    gamma: float,
) -> float:
    """A factor that goes from 1 to `ratios[0]` and on to `ratios[1]` in each cycle."""
    period = max(length // cycles, 1)
    cycle, position = divmod(position, period)
    rise, fade = int(rise_share * period), gamma**cycle
    peak = linear(1, ratios[0], fade)
    if position < rise:
        return curve(1, peak, position / rise)
    if rise == 0:  # mmcv then fades the last ratio instead of the first.
        return curve(ratios[0], linear(1, ratios[1], fade), position / period)
    return curve(peak, ratios[1], (position - rise) / (period - rise))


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


def class_names(dataset: Any) -> list[str]:
    """The names of labels 1, 2 ... of a dataset, or of the first one that it wraps."""
    if hasattr(dataset, "classes"):
        return without_background(dataset.classes)
    inner = getattr(dataset, "datasets", [getattr(dataset, "dataset", None)])[0]
    return [] if inner is None else class_names(inner)


def aspect_ratio_groups(dataset: Any) -> Any:
    """The `flag` with which the built-in and mmdet's datasets mark wide images."""
    if hasattr(dataset, "flag"):
        return dataset.flag
    if hasattr(dataset, "datasets"):
        return np.concatenate([aspect_ratio_groups(part) for part in dataset.datasets])
    sys.exit("`group_by: aspect_ratio` needs a dataset with a `flag` per sample.")


class GroupedOrder:
    """An epoch's order, in which each device's batch comes from one group.

    The length is mmcv's: each group fills whole global batches. Apart from that, the
    order does not depend on the count of devices.
    """

    def __init__(
        self,
        ids: Sequence[Any],
        samples: int,
        batch_size: int,
        devices: int,
        shuffled: Callable[[int, int], Any],
    ) -> None:
        if len(ids) != samples:
            sys.exit(f"data.group_by gave {len(ids)} ids for {samples} samples.")
        labels = np.asarray(ids)
        self.groups = [np.flatnonzero(labels == label) for label in np.unique(labels)]
        self.batch_size = batch_size
        self.shuffled = shuffled
        whole = batch_size * devices
        self.samples = sum(math.ceil(len(g) / whole) * whole for g in self.groups)

    def __call__(self, epoch: int) -> Any:
        places = self.shuffled(sum(map(len, self.groups)), epoch)
        rows = []
        for group in self.groups:
            shape = (math.ceil(len(group) / self.batch_size), self.batch_size)
            rows.append(np.resize(group[np.argsort(places[group])], shape))
        batches = np.concatenate(rows)
        return batches[self.shuffled(len(batches), epoch)].ravel()


# --- Data ---


@cache
def loads_batches(kind: Any) -> bool:
    """A subclass that overrides `__getitem__` alone must not be passed over."""
    owners = [c for c in kind.__mro__ if {"__getitem__", "__getitems__"} & {*vars(c)}]
    return bool(owners and vars(owners[0]).get("__getitems__"))


def load_samples(dataset: Any, seed: str, indices: Sequence[int]) -> Any:
    reseed(seed)  # Augmentations come out alike in whichever process loads them.
    if loads_batches(dataset.__class__):
        samples = dataset.__getitems__(list(indices))
        if isinstance(samples, list) and len(samples) == len(indices):
            return samples
        reseed(seed)  # That was a ready batch, and `collate` takes samples.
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


@dataclass
class Reader:
    """A dataset whose keys are jobs: a seed, and the indices of a batch."""

    dataset: Any

    def __getitem__(self, job: Any) -> Any:
        return load_samples(self.dataset, *job)


def ignore_stop_signals(_worker: int) -> None:
    for number in stop.signals:
        signal.signal(number, signal.SIG_IGN)


def kill_workers() -> None:
    """They ignore the SIGTERM with which Python would end them."""
    if hasattr(signal, "SIGCHLD"):
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    for worker in multiprocessing.active_children():
        worker.kill()


def make_loader(
    reader: Any, jobs: Any, collate: Any, workers: int, persistent: bool = False
) -> Any:
    return DataLoader(
        reader,
        batch_size=None,
        sampler=jobs,
        num_workers=workers,
        collate_fn=collate,
        pin_memory=world.device.type == "cuda",
        worker_init_fn=ignore_stop_signals,
        generator=torch.Generator(),
        persistent_workers=persistent and workers > 0,
    )


def start_loading(loader: Any) -> Iterator[Any]:
    # On some Pythons before 3.12, a fork hangs if a thread of gloo is still busy.
    time.sleep(0.005 if world.size > 1 else 0)
    # New workers inherit the block, which covers them until they ignore signals.
    if can_block := hasattr(signal, "pthread_sigmask"):
        before = signal.pthread_sigmask(signal.SIG_BLOCK, stop.signals)
    batches: Iterator[Any] = iter(loader)
    if can_block:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
    atexit.register(kill_workers)
    return batches


def share_of(order: Any, progress: Progress) -> Any:
    """This rank's indices for the next batch."""
    first = progress.sample + world.rank * progress.share
    # The order wraps round, so that no rank's last batch is short.
    return order.take(np.arange(first, first + progress.share), mode="wrap").tolist()


@dataclass
class Jobs:
    """A seed and this rank's indices, for each batch to come."""

    progress: Progress
    order: Any

    def __iter__(self) -> Iterator[Any]:
        now = copy.copy(self.progress)
        yield from self.rest_of_epoch(now)

    def rest_of_epoch(self, now: Progress) -> Iterator[Any]:
        epoch = now.epoch
        order = self.order(epoch)
        while now.epoch == epoch and not now.finished:
            seed = f"{args.seed} load {now.iteration} {world.rank}"
            yield seed, share_of(order, now)
            now.advance()


def train_batches(data: Any, epoch: int, progress: Progress) -> Iterator[Any]:
    """This rank's batches for the rest of the epoch, unless the run ends before."""
    asked = time.perf_counter()
    loaded = start_loading(data)
    while progress.epoch == epoch and not (progress.finished or stop.agreed):
        batch = next(loaded)
        progress.waited += time.perf_counter() - asked
        reseed(args.seed, progress.iteration, world.rank)  # So a resume draws alike.
        yield to_device(batch, world.device)
        asked = time.perf_counter()


# --- Losses, parameters and wrappers ---

NORM_LAYERS = (nn.modules.batchnorm._NormBase, nn.GroupNorm, nn.LayerNorm)


def scalars(values: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name: value
        for name, value in values.items()
        if isinstance(value, Real) or (isinstance(value, Tensor) and value.numel() == 1)
    }


def mean_loss(value: Any) -> Any:
    if isinstance(value, (list, tuple)):
        return sum(mean_loss(member) for member in value)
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
    terms = {name: mean_loss(value) for name, value in values.items() if "loss" in name}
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


def step_losses(outputs: Any) -> dict[str, Any]:
    """The scalars of mmcv's step result: `loss`, `log_vars` and `num_samples`."""
    if not isinstance(outputs, Mapping) or "log_vars" not in outputs:
        return sum_losses(outputs)
    return scalars(outputs["log_vars"]) | scalars(outputs)


def with_outputs(losses: dict[str, Any], outputs: Any) -> dict[str, Any]:
    """The losses together with all else that the step returned, for hooks to see."""
    return {**outputs, **losses} if isinstance(outputs, Mapping) else losses


def stateful_hooks(hooks: Iterable[Any]) -> dict[str, Any]:
    """The hooks with a state, under names that survive adding other hooks."""
    named: dict[str, Any] = {}
    for hook in hooks:
        if hasattr(hook, "state_dict") and hasattr(hook, "load_state_dict"):
            twins = sum(type(hook) is type(other) for other in named.values())
            named[f"{type(hook).__name__}.{twins}"] = hook
    return named


def placement_of(state: Any) -> Any:
    """The same nesting, with True for each tensor that is not on the CPU."""
    if not isinstance(state, (dict, list, tuple)):
        return torch.is_tensor(state) and state.device.type != "cpu"
    items = state.items() if isinstance(state, dict) else enumerate(state)
    return {key: found for key, item in items if (found := placement_of(item))}


def placed(state: Any, placement: Any, device: Any) -> Any:
    """With the tensors that `placement_of` has marked on `device`."""
    if placement is True:
        return state.to(device)
    changed = list(state) if isinstance(state, tuple) else state
    for key, inner in placement.items():
        changed[key] = placed(state[key], inner, device)
    return tuple(changed) if isinstance(state, tuple) else changed


def trained_by(optimizer: Optimizer) -> list[Tensor]:
    return [p for g in optimizer.param_groups for p in g["params"] if p.requires_grad]


def start_momentum_at_zero(optimizer: Optimizer) -> None:
    """Fused SGD leaves a buffer unset if its parameter misses the first update."""
    parameters = [p for group in optimizer.param_groups for p in group["params"]]
    if not any(map(nn.parameter.is_lazy, parameters)):
        for parameter in parameters:
            optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)


def apply_multipliers(optimizer: Optimizer) -> None:
    for group in optimizer.param_groups:
        group["lr"] *= group.pop("lr_mult")
        if (decay_mult := group.pop("decay_mult")) != 1 and "weight_decay" in group:
            group["weight_decay"] *= decay_mult


def first_momentum(group: dict[str, Any]) -> float:
    """What a schedule starts from. Adam's momentum is the first of its `betas`."""
    if "momentum" not in group and "betas" not in group:
        sys.exit("The optimizer has no momentum to schedule.")
    momentum = group["momentum"] if "momentum" in group else group["betas"][0]
    return float(group.setdefault("initial_momentum", momentum))


def put_momentum(group: dict[str, Any], momentum: float) -> None:
    if "momentum" in group:
        group["momentum"] = momentum
    else:
        group["betas"] = (momentum, *group["betas"][1:])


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


# --- The training step ---


def set_lr(optimizer: Optimizer, schedule: Any, progress: Progress) -> None:
    for group in optimizer.param_groups:
        group["lr"] = schedule(group.setdefault("initial_lr", group["lr"]), progress)


def set_momentum(optimizer: Optimizer, schedule: Any, progress: Progress) -> None:
    for group in optimizer.param_groups:
        put_momentum(group, schedule(first_momentum(group), progress))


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


def parameter_groups(model: nn.Module, rules: State) -> list[State]:
    """One group for each pair of multipliers that the rules give."""
    groups: dict[tuple[float, float], list[nn.Parameter]] = {}
    named = model.named_parameters()
    # Those that are frozen may train later, and stand last.
    named = iter(sorted(named, key=lambda entry: not entry[1].requires_grad))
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
        groups.setdefault((lr_mult, decay_mult), []).append(parameter)
    return [
        {"params": parameters, "lr_mult": lr_mult, "decay_mult": decay_mult}
        for (lr_mult, decay_mult), parameters in groups.items()
    ]


class LoaderView(DataLoader[Any]):
    """`runner.data_loader`: as long as an epoch, and a pass of its own if iterated."""

    def __init__(self, dataset: Any, batches: int, batch_size: int) -> None:
        super().__init__(dataset, batch_size, collate_fn=collate_lists)
        self.batches = batches

    def __len__(self) -> int:
        return self.batches

    def __iter__(self) -> Any:
        return itertools.islice(super().__iter__(), self.batches)


class Runner:
    """The argument of every hook, with mmcv's names and zero-based counters."""

    mode: str | None = None
    epoch = iter = inner_iter = 0
    _latest: tuple[State, int] | None = None  # private: hooks add names of their own
    should_stop = False
    logger = log

    def __init__(
        self, model: nn.Module, optimizer: Any, dataset: Any, progress: Progress
    ) -> None:
        if not hasattr(model, "module"):
            vars(model)["module"] = model  # mmcv's model was always wrapped.
        self.model, self.optimizer, self.work_dir = model, optimizer, str(args.work_dir)
        self.data_loader = LoaderView(dataset, progress.iters_per_epoch, BATCH_SIZE)
        self.max_epochs = progress.epochs
        self.max_iters, self.rank, self.world_size = (
            progress.max_iters,
            world.rank,
            world.size,
        )
        self.metrics: dict[str, float] = {}

    @cached_property
    def outputs(self) -> Any:
        """Made when a hook asks, since reading a number waits for the device."""
        if self._latest is None:
            return None
        losses, samples = self._latest
        numbers = {k: torch.as_tensor(v).item() for k, v in scalars(losses).items()}
        numbers.pop("num_samples", None)
        return {"log_vars": numbers, "num_samples": samples} | losses

    def additions(self) -> State:
        """What the hooks have added to this step's `log_vars`."""
        if not (self._latest and vars(self).get("outputs")):
            return {}
        values = self.outputs.get("log_vars", {})
        return scalars({k: v for k, v in values.items() if k not in self._latest[0]})


class Hooks:
    """The user's hooks, in order of priority."""

    def __init__(
        self, hooks: Sequence[Any], runner: Runner, progress: Progress
    ) -> None:
        self.hooks, self.runner, self.progress = hooks, runner, progress
        self.train_loader = runner.data_loader
        self.resumed: State = {}
        for group in self.groups():
            group.setdefault("initial_lr", group["lr"])
        self.initial_rates = self.rates()
        stages = ["before_run", "after_run", "after_evaluate"]
        for when, unit in itertools.product(("before", "after"), ("epoch", "iter")):
            stages += [f"{when}_{mode}{unit}" for mode in ("", "train_", "val_")]
        for hook in hooks:
            if not any(hasattr(hook, stage) for stage in stages):
                log.warning(f"{type(hook).__name__} has no method named after a stage.")

    def groups(self) -> list[State]:
        optimizer = self.runner.optimizer
        return optimizer.param_groups

    def rates(self) -> list[State]:
        """The groups' settings, which a hook may change for good."""
        return [
            {key: value for key, value in group.items() if key != "params"}
            for group in self.groups()
        ]

    def call(self, stage: str, among: slice = slice(None)) -> None:
        runner, now = self.runner, self.progress
        runner.iter = now.iteration
        if "train" in stage:
            runner.mode, runner.data_loader = "train", self.train_loader
        if stage == "before_train_iter":
            runner.inner_iter = now.inner_iter
        if stage != "after_train_epoch":  # That one still belongs to the old epoch.
            runner.epoch = now.epoch
        if stage == "after_evaluate":  # It belongs to the last iteration's epoch.
            runner.mode = "train"
            runner.epoch = max(now.epoch - now.between_epochs, 0)
        if not stage.endswith("iter"):
            reseed(args.seed, stage, now.iteration, world.rank)
        general = stage.replace("train_", "").replace("val_", "")
        for hook in self.hooks[among]:
            if method := getattr(hook, stage, None) or getattr(hook, general, None):
                method(runner)

    def show(self, losses: State, samples: int) -> None:
        """Offer a step's results as `runner.outputs`."""
        self.runner._latest = losses, samples
        vars(self.runner).pop("outputs", None)

    def end_if_asked(self) -> None:
        if on_any_rank(bool(self.runner.should_stop)):
            end_early(self.progress)

    def begin(self) -> None:
        """Call the opening stages. After a resume they repeat, but change no state."""
        opening = ["before_train_epoch"] if self.progress.sample else []
        model, saved = self.runner.model, self.resumed
        weights = {}
        if saved:
            weights = copy.deepcopy(model.state_dict()) | saved["own_weights"]
        for stage in ["before_run", *opening]:
            self.call(stage)
            self.load(saved.get("states", {}))
            if saved.get("initial_rates") == self.initial_rates:  # New settings win.
                for group, rates in zip(self.groups(), saved["rates"], strict=False):
                    group.update(rates)
        if unknown := saved and model.load_state_dict(weights, False).unexpected_keys:
            sys.exit(f"The checkpoint has weights that the model lacks: {unknown}")
        self.resumed = {}
        self.states()  # A state that cannot be saved should fail now.

    def states(self) -> State:
        """A copy of each hook's state, as a checkpoint would give it back."""
        states = {}
        for name, hook in stateful_hooks(self.hooks).items():
            buffer = io.BytesIO()
            torch.save(hook.state_dict(), buffer)
            buffer.seek(0)
            try:
                states[name] = torch.load(buffer, weights_only=True)
            except pickle.UnpicklingError:
                culprit = f"{type(hook).__name__}.state_dict()"
                sys.exit(f"{culprit} may hold tensors and plain values only.")
        return states

    def load(self, states: State) -> None:
        for name, hook in stateful_hooks(self.hooks).items():
            if name in states:
                hook.load_state_dict(copy.deepcopy(states[name]))

    def state(self) -> State:
        states = self.states()
        return {
            "ranks": gather_on_main(to_cpu(states)),
            "on_device": gather_on_main(placement_of(states)),
            "metrics": self.runner.metrics,
            "initial_rates": self.initial_rates,
            "rates": self.rates(),
        }

    def restore(self, checkpoint: State) -> None:
        saved = checkpoint.get("hooks", {"ranks": [{}], "metrics": {}})
        self.runner.metrics = saved["metrics"]
        # Buffers that a hook registers can be loaded only after `before_run`.
        state, names = checkpoint["state_dict"], self.runner.model.state_dict()
        own = {name: state.pop(name) for name in list(state) if name not in names}
        states = saved["ranks"][world.rank % len(saved["ranks"])]
        if placements := saved.get("on_device"):
            states = placed(
                states, placements[world.rank % len(placements)], world.device
            )
        self.resumed = saved | {"states": states, "own_weights": own}


def distribute(model: nn.Module) -> nn.Module:
    """Give every rank the weights of rank 0, and average gradients from here on."""
    if world.size == 1:
        return model
    world.gather(None)  # Slow starters are awaited under the longer timeout.
    parallel = DistributedDataParallel(model)
    parallel.broadcast_buffers = False  # after their first copy
    vars(parallel)["trained"] = [p.requires_grad for p in model.parameters()]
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


def follow_freezing(parallel: Any) -> Any:
    """DDP averages just the parameters that trained when it was made, so make it anew."""
    if world.size == 1:
        return parallel
    parameters = list(parallel.parameters())
    if parallel.trained == [p.requires_grad for p in parameters]:
        return parallel
    pending = [parameter.grad for parameter in parameters]
    parallel.zero_grad()
    buffers = [(buffer, buffer.clone()) for buffer in parallel.buffers()]
    parallel = distribute(parallel.module)
    for buffer, own in buffers:  # Wrapping has copied those of rank 0.
        buffer.data.copy_(own)
    for parameter, gradient in zip(parameters, pending, strict=True):
        parameter.grad = gradient
    return parallel


def check_process_count(planned: int) -> None:
    if world.size != planned and not args.test:
        actual, wanted = BATCH_SIZE * world.size, BATCH_SIZE * planned
        log.warning(
            f"WARNING: `gpus` asks for {planned} processes, but {world.size} started. "
            f"The global batch is {actual}, not {wanted}."
        )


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
        if record["labels"].min(initial=1) < 1:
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
    hooks: Hooks
    unlogged: list[Any] = field(default_factory=list)  # steps since the last log line
    rates: State = field(default_factory=dict)  # of the latest step
    sizes: State = field(default_factory=dict)  # of the logs, at the checkpoint
    files: list[str] = field(default_factory=list)  # its checkpoints, oldest first
    origins: list[str] = field(default_factory=list)  # what --resume-from named
    # A resume warns of a change in these, and refuses one in `settings`.
    flags: State = field(default_factory=lambda: {"--load-from": args.load_from})
    logged_at: tuple[int, float] = (0, 0.0)  # the iteration and the time of that line
    evaluation_owed: bool = False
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


def restore(run: Run, saved: State) -> None:
    model, ranks = run.model, saved["rank_buffers"]
    saved["state_dict"].update(ranks[world.rank % len(ranks)])
    run.hooks.restore(saved)  # first, since some of the weights may be a hook's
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
        "meta": (CHECKPOINT_META | {"epoch": now.epoch, "iter": now.iteration}),
        "state_dict": model.state_dict(),
        "rank_buffers": differing_buffers(model),
        "optimizer": optimizer_state(model, run.optimizer),
        "progress": {key: getattr(now, key) for key in place},
        "history": {"unlogged": unlogged, "rates": run.rates, "sizes": sizes},
        "run": {key: getattr(run, key) for key in notes} | {"format": 1},
    }
    if classes := classes_of(run.train_set):
        checkpoint["meta"].setdefault("CLASSES", classes)
    checkpoint["hooks"] = run.hooks.state()
    on_main(lambda: store(name, to_cpu(checkpoint)))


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
    run.hooks.begin()
    if run.evaluation_owed:  # The run was stopped in the middle of one.
        validate(run)
        save(run)
    while not (progress.finished or stop.agreed):
        yield progress.epoch
    finished = progress.finished and not run.evaluation_owed
    if finished:
        run.hooks.call("after_run")
    run.bar.close()
    if args.smoke:
        resume(run)  # Does the checkpoint load?
    write_status(state := "finished" if finished else "stopped")
    log.info(f"The run has {state} at iteration {progress.iteration}.")


# --- Evaluation ---

score_log = log.getChild("scores")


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


def split_into_batches(dataset: Any) -> list[range]:
    """The same batches for any process count, so the score is the same too."""
    indices = range(count_samples(dataset))
    if not indices:
        sys.exit("There is nothing to evaluate: the dataset is empty.")
    batches = [indices[start:][:BATCH_SIZE] for start in indices[::BATCH_SIZE]]
    return batches[: 2 if args.smoke else None]


VAL_LOADERS = dict[int, Any]()


def load_held_out(dataset: Any, jobs: list[Any], collate: Any) -> Iterator[Any]:
    """With the workers of the evaluation before, where they may stay."""
    workers, persistent = WORKERS, PERSISTENT_WORKERS
    loader = make_loader(Reader(dataset), [], collate, workers, persistent)
    loader = VAL_LOADERS.setdefault(id(dataset), loader)
    loader.sampler[:] = jobs
    yield from start_loading(loader)


def val_batches(dataset: Any, batches: list[range]) -> Iterator[Any]:
    """This rank's share of `batches`, each with its indices."""
    own = batches[world.rank :: world.size]
    jobs = [(f"{args.seed} evaluate {indices}", indices) for indices in own]
    loaded = load_held_out(dataset, jobs, collate_lists)
    for indices in own:
        stop.notice_orphaning()
        if stop.signalled:
            break
        batch = next(loaded)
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
        descriptor = os.open(args.work_dir / ".lock", os.O_WRONLY | os.O_CREAT, 0o666)
    except OSError as error:
        sys.exit(f"Cannot lock the work folder {args.work_dir}: {error}")
    try:
        import fcntl

        fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):
        sys.exit(f"A running job is using {args.work_dir}. Give --work-dir.")
    except (ImportError, OSError):
        log.warning(
            f"WARNING: {args.work_dir} has no locks. Start no second job in it."
        )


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
