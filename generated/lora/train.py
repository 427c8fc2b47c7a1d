# /// script
# requires-python = ">=3.10"
# dependencies = ["numpy", "peft", "timm", "torch>=2.4", "torchvision", "tqdm", "transformers"]
# ///
"""Train lora.

    python train.py
    torchrun --nproc-per-node N train.py

Stop it at any time: the same command goes on from the newest checkpoint.
Launch it by its path, from the folder that your imports and data paths start at.
Rendered from lora.yaml: edit that, and run `specgen render` again.
"""

import argparse
import ast
import atexit
import copy
import heapq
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
    Iterator,
    Mapping,
    MutableMapping,
    Sequence,
)
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, fields, is_dataclass
from datetime import timedelta
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

if tuple(map(int, torch.__version__.split(".")[:2])) < (2, 4):
    sys.exit("This script needs torch 2.4. The spec's `torch` sets an older one.")

import numpy as np
from peft import LoraConfig, get_peft_model
from timm.data import create_transform
from torch import Tensor, nn
from torch import distributed as dist
from torch.nn.functional import cross_entropy
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.serialization import add_safe_globals, clear_safe_globals, get_safe_globals
from torch.utils.data import IterableDataset, default_collate
from torchvision.datasets import ImageFolder
from tqdm import tqdm
from transformers import AutoModelForImageClassification

sys.path.insert(0, os.getcwd())  # Import from the launch folder, as `python -m` does.


SELECT_OUTPUT = "logits"
BATCH_SIZE = 32
LR = 0.001
LR_WARMUP_ITERS = 10
LR_WARMUP_RATIO = 0.1

LOG_EVERY_ITERS = 50

parser = argparse.ArgumentParser(usage="%(prog)s [options]", allow_abbrev=False)
add = parser.add_argument
add("--base", type=str, default="facebook/dinov2-small", help="%(default)s")
add("--data-root", type=str, default="data/cells", help="%(default)s")
add("--epochs", type=int, default=2, help="%(default)s")
add("--num-classes", type=int, default=3, help="%(default)s")
add("--size", type=int, default=56, help="%(default)s")
add("--work-dir", default="work_dirs/lora", help="folder of the run")
add("--seed", type=int, default=0, help="everything random follows from it")
add("--device", default="auto", choices=["auto", "cpu", "cuda", "mps"])
add("--resume-from", metavar="CHECKPOINT", help="go on, even with new settings")
add("--load-from", metavar="WEIGHTS", help="initial weights")
add("--smoke", action="store_true", help="a short trial in a temporary folder")
add("--no-validate", action="store_true", help="train without evaluating")
add("--test", metavar="CHECKPOINT", help="score these weights, and train nothing")
add("--export", metavar="CHECKPOINT", help="hand these weights on, and train nothing")
args = parser.parse_args([])  # The defaults, until `main` reads the command line.


def build_model() -> nn.Module:
    return get_peft_model(
        model=AutoModelForImageClassification.from_pretrained(
            args.base, num_labels=args.num_classes
        ),
        peft_config=LoraConfig(
            lora_alpha=16,
            modules_to_save=["classifier"],
            r=16,
            target_modules=["query", "value", "q_proj", "v_proj"],
        ),
    )


def build_train_set() -> Any:
    return ImageFolder(
        root=f"{args.data_root}/train",
        transform=create_transform(
            input_size=args.size, is_training=True, scale=[0.6, 1.0]
        ),
    )


def build_val_set() -> Any:
    return ImageFolder(
        root=f"{args.data_root}/val",
        transform=create_transform(input_size=args.size),
    )


def lr_at(base: float, progress: "Progress") -> float:
    fraction = progress.elapsed / progress.max_iters
    lr = base * (1 + math.cos(math.pi * fraction)) / 2
    return lr * linear_warmup(progress.iteration, LR_WARMUP_ITERS, LR_WARMUP_RATIO)


def load_initial_weights(model: nn.Module) -> None:
    if args.load_from:
        load_weights(model, args.load_from, strict=False)


def compute_losses(model: Any, batch: Any) -> dict[str, Any]:
    inputs, targets = batch
    return {"loss": cross_entropy(model(inputs)[SELECT_OUTPUT], targets)}


def train() -> None:
    stop.listen()  # From here on, a signal makes the run save and stop.
    model = seeded(build_model).to(world.device)
    optimizer = torch.optim.AdamW(
        model.parameters(), lr=LR, fused=world.device.type != "mps"
    )
    parallel = distribute(model)  # DDP, under torchrun
    train_set = seeded(build_train_set)
    val_set = None if args.no_validate else seeded(build_val_set)
    progress = Progress(count_samples(train_set), BATCH_SIZE * world.size, args.epochs)
    load_initial_weights(model)  # Checkpoints leave out those that stay frozen.
    frozen = frozen_checksums(model)
    run = Run(model, optimizer, progress, train_set, val_set, frozen)
    resume(run)  # from the newest checkpoint, if there is one

    model.train()
    for epoch in epochs_left(run):
        for batch in train_batches(train_set, epoch, progress):
            set_lr(optimizer, lr_at, progress)
            losses = compute_losses(parallel, batch)
            losses["loss"].backward()
            optimizer.step()
            zero_grad(optimizer)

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


def predict(model: Any, batch: Any) -> tuple[Any, Any]:
    inputs, targets = batch
    return model(inputs)[SELECT_OUTPUT], targets


def evaluate(model: nn.Module, dataset: Any) -> dict[str, float]:
    batches = split_into_batches(dataset)
    hits = []
    with evaluation_mode(model):
        for indices, batch in val_batches(dataset, batches):
            predictions, targets = predict(model, batch)
            hits += top1_hits(predictions, targets)
            if args.test:
                with spool.batch() as kept:
                    for index, prediction in zip(indices, predictions, strict=True):
                        kept[index] = class_record(index, prediction)
    return {"top1": float(np.mean(np.concatenate(world.gather(hits))))}


def test() -> None:
    model = seeded(build_model).to(world.device)
    load_initial_weights(model)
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


def export() -> None:
    model = seeded(build_model).to(world.device)
    load_initial_weights(model)  # Checkpoints leave out those that stay frozen.
    checkpoint = load_weights(model, args.export, strict=True)
    on_main(record_start)
    write_status("running")
    classes = checkpoint.get("meta", {}).get("CLASSES", [])
    name_labels(model, classes)
    batch = first_batch(seeded(build_val_set))
    formats = {"pretrained": export_pretrained}
    example = Example(model, predict, batch)
    gaps = on_main(lambda: write_export(example, formats))
    source = {"checkpoint": os.path.abspath(args.export), "classes": classes}
    write_json("exported.json", source | {"differences": gaps})
    log.info(f"The export is in {args.work_dir}.")
    write_status("finished")


def main() -> None:
    parser.parse_args(namespace=args)
    if not (args.epochs >= 1):
        parser.error("--epochs must be at least 1")
    if not 0 <= args.seed < 2**32:
        parser.error("--seed must be from 0 to 4294967295")
    if args.test and args.export:
        parser.error("--test and --export exclude each other")
    if args.export and args.device == "auto":
        args.device = "cpu"  # A graph stays on the device that it was traced on.
    world.join()
    open_work_folder()
    with recording_failures():
        if args.export:
            export()
        elif args.test:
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
        "data.collate": "stack",
        "data.drop_last": False,
        "data.shuffle": True,
        "data.train": call_in(build_train_set),
        "data.val": call_in(build_val_set),
        "epochs": args.epochs,
        "forward": "supervised",
        "lr_schedule.by_epoch": False,
        "lr_schedule.min_lr": 0.0,
        "lr_schedule.policy": "CosineAnnealing",
        "lr_schedule.warmup": "linear",
        "lr_schedule.warmup_iters": LR_WARMUP_ITERS,
        "lr_schedule.warmup_ratio": LR_WARMUP_RATIO,
        "model": call_in(build_model),
        "optimizer.lr": LR,
        "optimizer.type": "AdamW",
        "select.output": SELECT_OUTPUT,
        "vars.base": args.base,
        "vars.data_root": args.data_root,
        "vars.num_classes": args.num_classes,
        "vars.size": args.size,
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


# --- Schedules ---


def linear_warmup(iteration: int, length: int, ratio: float) -> float:
    return ratio + (1 - ratio) * iteration / length if iteration < length else 1.0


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
        batch = default_collate(load_samples(data, seed, share_of(order, progress)))
        progress.waited += time.perf_counter() - asked
        reseed(args.seed, progress.iteration, world.rank)  # So a resume draws alike.
        yield to_device(batch, world.device)
        asked = time.perf_counter()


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


def checksum(weight: Tensor) -> int:
    return zlib.crc32(weight.detach().cpu().flatten().view(torch.uint8).numpy().data)


def frozen_checksums(model: nn.Module) -> dict[str, int]:
    state, named = model.state_dict(), model.named_parameters(remove_duplicate=False)
    names = [n for n, p in named if not (p.requires_grad or nn.parameter.is_lazy(p))]
    return {name: checksum(state[name]) for name in names if name in state}


def leave_frozen_out(checkpoint: State, frozen: dict[str, int]) -> None:
    """One that has changed all the same, as a momentum teacher's do, stays in."""
    weights = checkpoint["state_dict"]
    checkpoint["frozen"] = {
        n: c for n, c in frozen.items() if checksum(weights[n]) == c
    }
    for name in checkpoint["frozen"]:
        del weights[name]


def put_frozen_back(model: nn.Module, checkpoint: State, path: str | Path) -> None:
    """The model's own weights take their place, if they are the same as then."""
    own, frozen = model.state_dict(), checkpoint.get("frozen", {})
    if other := [n for n, c in frozen.items() if n not in own or checksum(own[n]) != c]:
        sys.exit(
            f"{path} was trained on other frozen weights: {len(other)} differ, such as "
            f"{other[0]}. Give the same `model`, `load_from` and --seed as then."
        )
    checkpoint.get("state_dict", {}).update({name: own[name] for name in frozen})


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
    frozen: dict[str, int]  # checksums of the weights that checkpoints leave out
    unlogged: list[Any] = field(default_factory=list)  # steps since the last log line
    rates: State = field(default_factory=dict)  # of the latest step
    sizes: State = field(default_factory=dict)  # of the logs, at the checkpoint
    files: list[str] = field(default_factory=list)  # its checkpoints, oldest first
    origins: list[str] = field(default_factory=list)  # what --resume-from named
    # A resume warns of a change in these, and refuses one in `settings`.
    flags: State = field(default_factory=lambda: {"--load-from": args.load_from})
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
    args.work_dir = Path(
        args.work_dir, "export" if args.export else "test" if args.test else ""
    ).expanduser()
    on_main(lock_work_folder)
    name = "export.log" if args.export else "test.log" if args.test else "train.log"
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
    put_frozen_back(model, checkpoint, path)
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
        for name, value in values.items():
            if math.isfinite(value):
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
    leave_frozen_out(checkpoint, run.frozen)
    on_main(lambda: store(name, to_cpu(checkpoint)))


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
    put_frozen_back(run.model, saved, path)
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
        batch = default_collate(load_samples(dataset, seed, indices))
        reseed(args.seed, "predict", indices.start)
        yield indices, to_device(batch, world.device)
    if any(world.gather(stop.signalled)):
        stop.agreed = True
        raise InterruptedError


# --- Export ---


def first_batch(dataset: Any) -> Any:
    """Three samples: for fewer than two, a tracer would fix the batch size."""
    samples = list(itertools.islice(filter(lambda s: s is not None, dataset), 3))
    if not samples:
        sys.exit("There is no sample to check an export on.")
    return to_device(default_collate((samples * 3)[:3]), world.device)


def named_tensors(value: Any, name: str = "") -> dict[str, Tensor]:
    """Those in any nesting of lists and mappings."""
    if isinstance(value, Tensor):
        return {name or "output": value}
    listed = enumerate(value) if isinstance(value, (list, tuple)) else ()
    entries = value.items() if isinstance(value, Mapping) else listed
    found = [named_tensors(v, f"{name}_{k}" if name else str(k)) for k, v in entries]
    return {name: tensor for part in found for name, tensor in part.items()}


class Example(nn.Module):
    """The model as `predict` calls it: tensors in, and a tensor or a dict of them out."""

    def __init__(
        self, model: nn.Module, predict: Callable[..., Any], batch: Any
    ) -> None:
        super().__init__()
        self.model, self.predict, self.batch = model.eval(), predict, batch
        try:
            self.expected = self.predictions_of(model)
        except (TypeError, NotImplementedError) as error:
            remedy = "`select` or `eval.predict` says how to call it"
            sys.exit(f"An export is checked on the model's outputs; {remedy}. {error}")

    def predictions_of(self, model: nn.Module) -> State:
        with torch.no_grad():
            return named_tensors(self.predict(model.eval(), self.batch)[0])


def largest_gap(found: State, expected: State) -> float:
    """Between two sets of outputs, as a share of each output's greatest value."""
    shapes = [{k: list(v.shape) for k, v in each.items()} for each in (found, expected)]
    if shapes[0] != shapes[1] or not expected:
        raise ValueError(f"the export gives {shapes[0]}, and the model {shapes[1]}")
    gaps = [0.0]
    for name in (name for name in expected if expected[name].numel()):
        own, true = found[name].double().cpu(), expected[name].double().cpu()
        gap = torch.where(own == true, 0, own - true).abs().max()
        gaps.append(float(gap / true.nan_to_num(0, 0, 0).abs().max().clamp(min=1e-6)))
        if not gaps[-1] <= 1e-3:
            raise ValueError(
                f"its `{name}` is off by {float(gap):.3g} from the model's"
            )
    return max(gaps)


def fresh_model() -> Any:
    """As another user would build it: what is random is not what it was in the run."""
    reseed(args.seed, "another user")
    model = build_model().to(world.device)
    load_initial_weights(model)
    return model


def export_pretrained(example: Example, folder: Path) -> float:
    model: Any = example.model
    if not hasattr(model, "save_pretrained"):
        raise ValueError(f"{type(model).__name__} has no `save_pretrained`")
    model.save_pretrained(str(folder))
    if (folder / "adapter_config.json").exists():  # peft's, without the model under it
        loaded = type(model).from_pretrained(fresh_model().unload(), str(folder))
        hint = ". A new head must be among the adapter's `modules_to_save`"
    else:
        loaded, hint = type(model).from_pretrained(str(folder)), ""
    found = example.predictions_of(loaded.to(world.device))
    try:
        return largest_gap(found, example.expected)
    except ValueError as error:
        raise ValueError(f"{error}{hint}") from error


def write_export(example: Example, formats: dict[str, Any]) -> dict[str, float]:
    """No file takes its place before all formats have passed their checks."""
    gaps = {}
    with TemporaryDirectory(prefix=".unfinished", dir=args.work_dir) as scratch:
        for name, write in formats.items():
            try:
                gaps[name] = write(example, Path(scratch))
            except Exception as error:  # noqa: BLE001 - a tracer can raise anything
                cause = "\n".join(str(error).strip().splitlines()[:30])
                sys.exit(f"Cannot export `{name}`: {type(error).__name__}: {cause}")
            log.info(f"Exported `{name}`. Its outputs are within {gaps[name]:.1e}.")
        for earlier in ("model[.-]*", "adapter_*", "config.json"):  # of other weights
            for path in args.work_dir.glob(earlier):
                path.unlink()
        for path in sorted(Path(scratch).iterdir()):
            if path.is_dir():
                shutil.rmtree(args.work_dir / path.name, ignore_errors=True)
            path.replace(args.work_dir / path.name)
    return gaps


def name_labels(model: nn.Module, classes: list[str]) -> None:
    """In a config of Hugging Face that has only numbers for them."""
    config: Any = getattr(model, "config", None)
    numbered = [f"LABEL_{label}" for label in range(len(classes))]
    if classes and list((getattr(config, "id2label", None) or {}).values()) == numbered:
        config.id2label = dict(enumerate(classes))
        config.label2id = {name: label for label, name in enumerate(classes)}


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
