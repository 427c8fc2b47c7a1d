# /// script
# requires-python = ">=3.10"
# dependencies = ["numpy", "torch>=2.4", "tqdm"]
# ///
"""Train gpu_full.

    python train.py

Stop it at any time: the same command goes on from the newest checkpoint.
Launch it by its path, from the folder that your imports and data paths start at.
Rendered from gpu_full.yaml: edit that, and run `specgen render` again.
"""

import argparse
import ast
import atexit
import copy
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
from collections import Counter, OrderedDict
from collections.abc import (
    Callable,
    Generator,
    Iterator,
    Mapping,
    MutableMapping,
    Sequence,
)
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, fields, is_dataclass
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

if tuple(map(int, torch.__version__.split(".")[:2])) < (2, 4):
    sys.exit("This script needs torch 2.4. The spec's `torch` sets an older one.")

import numpy as np
from torch import Tensor, nn
from torch.amp import GradScaler
from torch.nn.functional import cross_entropy
from torch.nn.utils import clip_grad_norm_
from torch.optim import Optimizer
from torch.serialization import add_safe_globals, clear_safe_globals, get_safe_globals
from torch.utils.data import DataLoader, IterableDataset, default_collate
from tqdm import tqdm

sys.path.insert(0, os.getcwd())  # Import from the launch folder, as `python -m` does.

from examples.synthetic import NoisyColours, ProbeNet

BATCH_SIZE = 16
WORKERS = 1
EPOCHS = 2
LR = 0.02
GRAD_MAX_NORM = 5

LOSS_SCALE = {"init_scale": 1024}

LOG_EVERY_ITERS = 10

parser = argparse.ArgumentParser(usage="%(prog)s [options]", allow_abbrev=False)
add = parser.add_argument
add("--gpus", type=int, default=1, help="%(default)s")
add("--work-dir", default="work_dirs/gpu_full", help="folder of the run")
add("--seed", type=int, default=0, help="everything random follows from it")
add("--device", default="auto", choices=["auto", "cpu", "cuda", "mps"])
add("--resume-from", metavar="CHECKPOINT", help="go on, even with new settings")
add("--load-from", metavar="WEIGHTS", help="initial weights")
add("--smoke", action="store_true", help="a short trial in a temporary folder")
add("--no-validate", action="store_true", help="train without evaluating")
add("--test", metavar="CHECKPOINT", help="score these weights, and train nothing")
args = parser.parse_args([])  # The defaults, until `main` reads the command line.


def build_model() -> nn.Module:
    return ProbeNet()


def build_train_set() -> Any:
    return NoisyColours(size=320)


def build_val_set() -> Any:
    return NoisyColours(size=64)


def train() -> None:
    stop.listen()  # From here on, a signal makes the run save and stop.
    model = seeded(build_model).to(world.device)
    model.to(memory_format=torch.channels_last)
    optimizer = torch.optim.AdamW(
        model.parameters(), lr=LR, fused=world.device.type != "mps"
    )
    scaler = LossScaler(**LOSS_SCALE)
    parallel = spread(model, range(args.gpus))  # DataParallel, on GPUs
    train_set = seeded(build_train_set)
    val_set = None if args.no_validate else seeded(build_val_set)
    progress = Progress(count_samples(train_set), BATCH_SIZE * args.gpus, EPOCHS)
    loader = load_ahead(
        make_loader(
            Reader(train_set), Jobs(progress), default_collate, WORKERS * args.gpus
        )
    )
    run = Run(model, optimizer, progress, train_set, val_set, scaler)
    resume(run)  # from the newest checkpoint, if there is one

    model.train()
    for epoch in epochs_left(run):
        for inputs, targets in train_batches(loader, epoch, progress):
            with torch.autocast(world.device.type, torch.float16):
                losses = {"loss": cross_entropy(parallel(inputs), targets)}
            scaler.scale(losses["loss"]).backward()
            scaler.unscale_(optimizer)
            grad_norm = clip_grad_norm_(trained_by(optimizer), GRAD_MAX_NORM)
            losses["grad_norm"] = grad_norm
            scaler.step(optimizer)
            zero_grad(optimizer)
            scaler.update()

            record_step(run, losses)
            progress.advance()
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
        write_json("metrics.json", metrics)
        log_record(run, "val", metrics)
        run.evaluation_owed = False


def evaluate(model: nn.Module, dataset: Any) -> dict[str, float]:
    batches = split_into_batches(dataset)
    hits = []
    with evaluation_mode(model):
        for indices, (inputs, targets) in val_batches(dataset, batches):
            predictions = model(inputs)
            hits += top1_hits(predictions, targets)
            if args.test:
                with spool.batch() as kept:
                    for index, prediction in zip(indices, predictions, strict=True):
                        kept[index] = class_record(index, prediction)
    return {"top1": float(np.mean(hits))}


def test() -> None:
    model = seeded(build_model).to(world.device)
    model.to(memory_format=torch.channels_last)
    load_weights(model, args.test, strict=True)
    on_main(record_start)
    write_status("running")
    dataset = seeded(build_val_set)
    metrics = evaluate(model, dataset)
    tested = {"checkpoint": os.path.abspath(args.test), "data": "data.val"}
    write_json("tested.json", tested | {"samples": len(dataset), "command": sys.argv})
    write_json("metrics.json", metrics)
    log.info(f"test {describe(headline(metrics))}  (written to {args.work_dir})")
    spool.write()
    write_status("finished")


def main() -> None:
    parser.parse_args(namespace=args)
    if not (args.gpus >= 1):
        parser.error("--gpus must be at least 1")
    if not 0 <= args.seed < 2**32:
        parser.error("--seed must be from 0 to 4294967295")
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True)
    world.join()
    open_work_folder()
    if args.device == "auto" and world.device.type == "cpu":
        log.warning("WARNING: `gpus` is set but NO GPU WAS FOUND. Running on the CPU.")
    with recording_failures():
        if args.test:
            test()
        else:
            train()


# Support code, from here to the end.


def guarded_settings(train_set: Any) -> dict[str, Any]:
    """A record for checkpoints: a run resumes by itself only while it is the same."""
    return {
        "seed": args.seed,
        "samples in data.train": count_samples(train_set),
        "data.batch_size": BATCH_SIZE,
        "data.collate": "stack",
        "data.drop_last": False,
        "data.shuffle": True,
        "data.train": call_in(build_train_set),
        "data.val": call_in(build_val_set),
        "epochs": EPOCHS,
        "forward": "supervised",
        "grad_clip.max_norm": GRAD_MAX_NORM,
        "grad_clip.norm_type": 2,
        "model": call_in(build_model),
        "optimizer.lr": LR,
        "optimizer.type": "AdamW",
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

    def join(self) -> None:
        found = "cuda" if torch.cuda.is_available() else "cpu"
        found = "mps" if torch.backends.mps.is_available() else found
        self.device = torch.device(found if args.device == "auto" else args.device)
        if self.device.type not in ("cpu", found):
            sys.exit(f"No {args.device} device was found. Try --device cpu.")
        if self.device.type == "cuda":
            index, count = int(os.getenv("LOCAL_RANK", "0")), torch.cuda.device_count()
            ids = range(args.gpus)
            if index >= len(ids) or max(ids) >= count:
                sys.exit(f"Too few GPUs for process {index}. Try --device cpu.")
            torch.cuda.set_device(ids[index])
        if int(os.getenv("WORLD_SIZE", "1")) > 1:
            sys.exit("This script is one process. For several, set `dist: ddp`.")

    def gather(self, value: Any) -> list[Any]:
        """Every rank's `value`, on every rank."""
        values = [value] * self.size
        return values


world = World()


def on_main(action: Callable[[], Any]) -> Any:
    """Run `action` on rank 0, and give every rank the outcome."""
    return action()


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
        self.share = coming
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
    parent = os.getppid()

    def listen(self) -> None:
        for number in self.signals:
            signal.signal(number, lambda *_: setattr(self, "signalled", True))

    def notice_orphaning(self) -> None:
        """torchrun dies of a signal that it does not forward, such as SIGUSR1."""
        if "TORCHELASTIC_RUN_ID" in os.environ and os.getppid() != self.parent:
            self.signalled = True

    def vote(self, iteration: int) -> None:
        self.notice_orphaning()
        self.agreed = self.signalled


stop = Stop()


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
    # New workers inherit the block, which covers them until they ignore signals.
    if can_block := hasattr(signal, "pthread_sigmask"):
        before = signal.pthread_sigmask(signal.SIG_BLOCK, stop.signals)
    batches: Iterator[Any] = iter(loader)
    if can_block:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
    atexit.register(kill_workers)
    return batches


def load_ahead(loader: Any) -> Iterator[Any]:
    """One pass for the whole run, so workers load on through evaluations and saves."""
    yield from start_loading(loader)  # not before the run has resumed


def share_of(order: Any, progress: Progress) -> Any:
    """This rank's indices for the next batch."""
    return order[progress.sample :][: progress.share].tolist()


@dataclass
class Jobs:
    """A seed and this rank's indices, for each batch to come."""

    progress: Progress

    def __iter__(self) -> Iterator[Any]:
        now = copy.copy(self.progress)
        while not now.finished:
            yield from self.rest_of_epoch(now)

    def rest_of_epoch(self, now: Progress) -> Iterator[Any]:
        epoch = now.epoch
        order = sample_order(now.samples, epoch)
        while now.epoch == epoch and not now.finished:
            seed = f"{args.seed} load {now.iteration} {world.rank}"
            yield seed, share_of(order, now)
            now.advance()


def train_batches(data: Any, epoch: int, progress: Progress) -> Iterator[Any]:
    """This rank's batches for the rest of the epoch, unless the run ends before."""
    asked = time.perf_counter()
    loaded = iter(data)
    while progress.epoch == epoch and not (progress.finished or stop.agreed):
        batch = next(loaded)
        progress.waited += time.perf_counter() - asked
        reseed(args.seed, progress.iteration, world.rank)  # So a resume draws alike.
        yield to_device(batch, world.device)
        asked = time.perf_counter()


# --- Losses, parameters and wrappers ---


def merge_outputs(outputs: Sequence[Any], device: torch.device) -> Any:
    """Join the devices' outputs: scalars are averaged, and batches concatenated."""
    first = outputs[0]
    if isinstance(first, Tensor):
        tensors = [output.to(device) for output in outputs]
        return torch.cat(tensors) if first.dim() else sum(tensors) / len(tensors)
    if isinstance(first, Mapping):
        merged = {
            key: merge_outputs([o[key] for o in outputs], device) for key in first
        }
        if "num_samples" in first:
            merged["num_samples"] *= len(outputs)
        return merged
    if isinstance(first, (list, tuple)):
        joined = [merge_outputs(each, device) for each in zip(*outputs, strict=True)]
        return getattr(first, "_make", type(first))(joined)
    return sum(outputs) / len(outputs) if isinstance(first, (int, float)) else first


class MeanParallel(nn.DataParallel[nn.Module]):
    """A DataParallel whose devices may return losses."""

    def gather(self, outputs: Any, output_device: Any) -> Any:
        return merge_outputs(outputs, torch.device(output_device))


def trained_by(optimizer: Optimizer) -> list[Tensor]:
    return [p for g in optimizer.param_groups for p in g["params"] if p.requires_grad]


# --- The training step ---


def zero_grad(optimizer: Optimizer) -> None:
    """`optimizer.zero_grad()` without its profiler hooks, which take most of its time."""
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            parameter.grad = None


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


class LossScaler(GradScaler):
    """A GradScaler that counts the updates it skips, without waiting for the device."""

    def __init__(self, init_scale: float = 2**16, **options: Any) -> None:
        super().__init__(world.device.type, float(init_scale), **options)
        self.one = torch.ones((), device=world.device)
        self.skipped = torch.zeros((), dtype=torch.long, device=world.device)

    def update(self, new_scale: float | Tensor | None = None) -> None:
        before = self.scale(self.one)
        super().update(new_scale)
        self.skipped += self.scale(self.one) < before  # Only an overflow lowers it.

    def restore(self, saved: State | None) -> None:
        if not saved:
            return log.warning(
                "The checkpoint was not trained in fp16: the scale starts anew."
            )
        self.skipped += saved.get("skipped", 0)
        learnt = {key: saved[key] for key in ("scale", "_growth_tracker")}
        self.load_state_dict(self.state_dict() | learnt)


def spread(model: nn.Module, ids: Sequence[int]) -> nn.Module:
    """Split each batch over the GPUs."""
    if world.device.type != "cuda":
        return model
    return MeanParallel(model, list(ids))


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


def top1_hits(scores: Tensor, targets: Tensor, ignored: int = -100) -> list[bool]:
    """Whether each sample's class has the highest score. The loss ignores one label."""
    if scores.dim() != 2 or scores.shape[1] == 1:
        raise ValueError(f"Expected a score per class, but got {scores.shape}.")
    if targets.shape == scores.shape:
        targets = targets.argmax(1)
    labels = targets.view(len(scores))
    return (scores.argmax(1) == labels)[labels != ignored].tolist()


def class_record(index: int, scores: Any) -> dict[str, Any]:
    scores = torch.as_tensor(scores)
    label = int(scores.argmax() if scores.dim() else scores)
    return {"index": index, "label": label, "scores": scores.tolist()}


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
    scaler: LossScaler
    unlogged: list[Any] = field(default_factory=list)  # steps since the last log line
    rates: State = field(default_factory=dict)  # of the latest step
    sizes: State = field(default_factory=dict)  # of the logs, at the checkpoint
    files: list[str] = field(default_factory=list)  # its checkpoints, oldest first
    origins: list[str] = field(default_factory=list)  # what --resume-from named
    # A resume warns of a change in these, and refuses one in `settings`.
    flags: State = field(
        default_factory=lambda: {"--load-from": args.load_from, "--gpus": args.gpus}
    )
    logged_at: tuple[int, float] = (0, 0.0)  # the iteration and the time of that line
    evaluation_owed: bool = False
    bar: Any = None

    def __post_init__(self) -> None:
        self.settings: State = guarded_settings(self.train_set)


def open_work_folder() -> None:
    if args.smoke:
        scratch = TemporaryDirectory(prefix="smoke_")
        atexit.register(scratch.cleanup)
        args.work_dir = scratch.name
    args.work_dir = Path(args.work_dir, "test" if args.test else "").expanduser()
    on_main(lock_work_folder)
    name = "test.log" if args.test else "train.log"
    text_log = logging.FileHandler(args.work_dir / name, "a", "utf-8", delay=True)
    for handler in (Console(), text_log):
        handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%F %T"))
        log.addHandler(handler)
    log.setLevel("INFO")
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
    steps = run.unlogged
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
    place = {"mode": mode, "epoch": epoch, "iter": inner, "step": now.iteration}
    record = place | {"lr": run.rates["lr"]} | values
    append_json(record)


def log_losses(run: Run) -> None:
    """One line, with the means over the samples and ranks since the last one."""
    totals, counts = Counter[str](), Counter[str]()
    for _, _, samples, values in checked_steps(run):
        for name, value in values.items():
            if math.isfinite(value):
                totals[name] += value * samples
                counts[name] += samples
    values = run.rates | {name: totals[name] / counts[name] for name in totals}
    values["skipped"] = int(run.scaler.skipped)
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
        "rank_buffers": [{}],
        "optimizer": optimizer_state(model, run.optimizer),
        "progress": {key: getattr(now, key) for key in place},
        "history": {"unlogged": unlogged, "rates": run.rates, "sizes": sizes},
        "run": {key: getattr(run, key) for key in notes} | {"format": 1},
    }
    if classes := classes_of(run.train_set):
        checkpoint["meta"].setdefault("CLASSES", classes)
    checkpoint["scaler"] = run.scaler.state_dict() | {
        "skipped": int(run.scaler.skipped)
    }
    store(name, to_device(checkpoint, torch.device("cpu")))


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
    run.scaler.restore(saved.get("scaler"))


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
    total = progress.iteration + progress.iters_left
    hidden = True if world.rank else None  # None: shown on a terminal alone
    run.bar = tqdm(total=total, initial=progress.iteration, leave=False, disable=hidden)
    run.logged_at = (progress.iteration, time.perf_counter())
    if run.evaluation_owed:  # The run was stopped in the middle of one.
        validate(run)
        save(run)
    while not (progress.finished or stop.agreed):
        yield progress.epoch
    finished = progress.finished and not run.evaluation_owed
    run.bar.close()
    if args.smoke:
        resume(run)  # Does the checkpoint load?
    write_status(state := "finished" if finished else "stopped")
    log.info(f"The run has {state} at iteration {progress.iteration}.")


# --- Evaluation ---


@contextmanager
def evaluation_mode(model: nn.Module) -> Iterator[None]:
    """No gradients in the block. After it, modes and buffers are as they were."""
    modes, own = {part: part.training for part in model.modules()}, buffers_of(model)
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
        pairs = self.read(0, self.batches)
        if self.error:
            sys.exit(f"The metrics are written, but no predictions: {self.error}")
        texts = (json.dumps(e, default=float) for e in convert(r for _, r in pairs))
        entries = (f"{', ' * bool(n)}{text}".encode() for n, text in enumerate(texts))
        parts = itertools.chain([b"["], entries, [b"]\n"])
        on_main(lambda: write_file("predictions.json", lambda f: f.writelines(parts)))


spool = Spool()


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
    workers, persistent = WORKERS * args.gpus, True
    loader = make_loader(Reader(dataset), [], collate, workers, persistent)
    loader = VAL_LOADERS.setdefault(id(dataset), loader)
    loader.sampler[:] = jobs
    yield from start_loading(loader)


def val_batches(dataset: Any, batches: list[range]) -> Iterator[Any]:
    """This rank's share of `batches`, each with its indices."""
    own = batches
    jobs = [(f"{args.seed} evaluate {indices}", indices) for indices in own]
    loaded = load_held_out(dataset, jobs, default_collate)
    for indices in own:
        stop.notice_orphaning()
        if stop.signalled:
            break
        batch = next(loaded)
        reseed(args.seed, "predict", indices.start)
        yield indices, to_device(batch, world.device)
    if stop.signalled:
        stop.agreed = True
        raise InterruptedError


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
        else:
            log.error(f"Error: {error}")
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
