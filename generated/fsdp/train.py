# /// script
# requires-python = ">=3.10"
# dependencies = ["numpy", "torch>=2.14", "tqdm"]
# ///
"""Train fsdp.

    python train.py
    torchrun --nproc-per-node N train.py

Stop it at any time: the same command goes on from the newest checkpoint.
Launch it by its path, from the folder that your imports and data paths start at.
Rendered from fsdp.yaml: edit that, and run `specgen render` again.
"""

import argparse
import ast
import atexit
import copy
import errno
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
import warnings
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
)
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, fields, is_dataclass
from datetime import timedelta
from functools import cache, partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

if tuple(map(int, torch.__version__.split(".")[:2])) < (2, 14):
    sys.exit("This script needs torch 2.14. The spec's `torch` sets an older one.")

import numpy as np
from torch import Tensor, nn
from torch import distributed as dist
from torch.distributed import checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from torch.distributed.tensor import empty as empty_shards
from torch.nn.functional import cross_entropy
from torch.nn.utils import clip_grad_norm_
from torch.optim import Optimizer
from torch.serialization import add_safe_globals, clear_safe_globals, get_safe_globals
from torch.utils.checkpoint import checkpoint as recomputed
from torch.utils.data import IterableDataset, default_collate
from tqdm import tqdm

sys.path.insert(0, os.getcwd())  # Import from the launch folder, as `python -m` does.

from examples.digits import DigitNet, Digits

BATCH_SIZE = 16
EPOCHS = 10
LR = 0.003
GRAD_MAX_NORM = 5

ACTIVATION_CHECKPOINTING = ["Conv2d"]
SHARD = ["Conv2d", "Linear"]
GPUS = 2

LOG_EVERY_ITERS = 50

parser = argparse.ArgumentParser(usage="%(prog)s [options]", allow_abbrev=False)
add = parser.add_argument
add("--work-dir", default="work_dirs/fsdp", help="folder of the run")
add("--seed", type=int, default=0, help="everything random follows from it")
add("--device", default="auto", choices=["auto", "cpu", "cuda", "mps"])
add("--resume-from", metavar="CHECKPOINT", help="go on, even with new settings")
add("--load-from", metavar="WEIGHTS", help="initial weights")
add("--smoke", action="store_true", help="a short trial in a temporary folder")
add("--no-validate", action="store_true", help="train without evaluating")
add("--test", metavar="CHECKPOINT", help="score these weights, and train nothing")
args = parser.parse_args([])  # The defaults, until `main` reads the command line.


def build_model() -> nn.Module:
    return DigitNet(width=16)


def build_train_set() -> Any:
    return Digits(train=True)


def build_val_set() -> Any:
    return Digits(train=False)


def lr_at(base: float, progress: "Progress") -> float:
    fraction = progress.elapsed / progress.max_iters
    return base * (1 + math.cos(math.pi * fraction)) / 2


def compute_losses(model: Any, batch: Any) -> dict[str, Any]:
    inputs, targets = batch
    return {"loss": cross_entropy(model(inputs), targets)}


def train() -> None:
    stop.listen()  # From here on, a signal makes the run save and stop.
    model = seeded(build_model)
    recompute_activations(model, ACTIVATION_CHECKPOINTING)
    parallel = shard(model, SHARD)
    optimizer = torch.optim.AdamW(model.parameters(), lr=LR, fused=True)
    train_set = seeded(build_train_set)
    val_set = None if args.no_validate else seeded(build_val_set)
    progress = Progress(count_samples(train_set), BATCH_SIZE * world.size, EPOCHS)
    run = Run(model, optimizer, progress, train_set, val_set, parallel)
    resume(run)  # from the newest checkpoint, if there is one

    model.train()
    for epoch in epochs_left(run):
        for batch in train_batches(train_set, epoch, progress):
            set_lr(optimizer, lr_at, progress)
            losses = parallel(compute_losses, batch)
            losses["loss"].backward()
            grad_norm = clip_grad_norm_(trained_by(optimizer), GRAD_MAX_NORM)
            losses["grad_norm"] = whole(grad_norm)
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
        metrics = evaluate(run.parallel, run.val_set)
        write_json("metrics.json", metrics)
        log_record(run, "val", metrics)
        run.evaluation_owed = False


def predict(model: Any, batch: Any) -> tuple[Any, Any]:
    inputs, targets = batch
    return model(inputs), targets


def evaluate(model: nn.Module, dataset: Any) -> dict[str, float]:
    batches = split_into_batches(dataset)
    hits = []
    with evaluation_mode(model):
        for indices, batch in val_batches(dataset, batches):
            predictions, targets = model(predict, batch)
            if not indices:
                continue
            hits += top1_hits(predictions, targets)
            if args.test:
                with spool.batch() as kept:
                    for index, prediction in zip(indices, predictions, strict=True):
                        kept[index] = class_record(index, prediction)
    return {"top1": float(np.mean(np.concatenate(world.gather(hits))))}


def test() -> None:
    model = seeded(build_model)
    load_weights(model, args.test, strict=True)
    model = shard(model, SHARD)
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
    if not 0 <= args.seed < 2**32:
        parser.error("--seed must be from 0 to 4294967295")
    world.join()
    open_work_folder()
    if args.device == "auto" and world.device.type == "cpu":
        log.warning("WARNING: `gpus` is set but NO GPU WAS FOUND. Running on the CPU.")
    check_process_count(GPUS)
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
        "data.collate": "stack",
        "data.drop_last": False,
        "data.shuffle": True,
        "data.train": call_in(build_train_set),
        "data.val": call_in(build_val_set),
        "epochs": EPOCHS,
        "forward": "supervised",
        "grad_clip.max_norm": GRAD_MAX_NORM,
        "grad_clip.norm_type": 2,
        "lr_schedule.by_epoch": False,
        "lr_schedule.min_lr": 0.0,
        "lr_schedule.policy": "CosineAnnealing",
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


def to_cpu(value: Any) -> Any:
    return to_device(value, torch.device("cpu"))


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


def copy_from_main(tensors: Iterable[Tensor]) -> None:
    if world.size > 1:
        world.gather(None)  # Latecomers are awaited under the longer timeout.
        for tensor in tensors:
            shared = tensor.detach().contiguous()
            dist.broadcast(shared, src=0, group=world.group if shared.is_cpu else None)
            tensor.data.copy_(shared)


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


# --- Losses, parameters and wrappers ---


def trained_by(optimizer: Optimizer) -> list[Tensor]:
    return [p for g in optimizer.param_groups for p in g["params"] if p.requires_grad]


class Apply(nn.Module):
    """Runs `function(model, ...)` as a forward pass, where a wrapper can see it."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return function(self.model, *arguments)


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


def layers_of(model: nn.Module, classes: Sequence[str]) -> list[nn.Module]:
    """The modules of the named classes, inner ones first."""
    names = [name.rpartition(".")[2] for name in classes]
    present = {type(module).__name__ for module in model.modules()}
    if missing := sorted(set(names) - present):
        sys.exit(f"The model has no module of class {missing}, only {sorted(present)}.")
    layers = [module for module in model.modules() if type(module).__name__ in names]
    return layers[::-1]


def recompute_activations(model: nn.Module, classes: Sequence[str]) -> None:
    for layer in layers_of(model, classes):
        layer.forward = partial(recomputed, layer.forward, use_reentrant=False)


def parameter_uses(module: nn.Module) -> Counter[int]:
    return Counter(id(p) for _, p in module.named_parameters(remove_duplicate=False))


def shard(
    model: nn.Module,
    classes: Sequence[str],
    shard_layer: Callable[..., Any] = fully_shard,
    find_unused_parameters: bool = False,
) -> nn.Module:
    """Shard each module of `classes` by itself, and the rest of the model as one."""
    if not dist.is_initialized():
        dist.init_process_group(store=dist.HashStore(), rank=0, world_size=1)
    copy_from_main([*model.parameters(), *model.buffers()])
    mesh = init_device_mesh(world.device.type, (world.size,))
    uses = parameter_uses(model)
    # A layer whose weight is tied to one outside of it has to stay with the rest.
    layers = layers_of(model, classes)
    for layer in [m for m in layers if parameter_uses(m).items() <= uses.items()]:
        shard_layer(layer, mesh=mesh)
    root: Any = fully_shard(Apply(model), mesh=mesh, reshard_after_forward=True)
    root.set_reduce_scatter_unused_params(find_unused_parameters)
    return root  # type: ignore[no-any-return]


def whole(tensor: Tensor) -> Tensor:
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def shard_like(parameter: Any, value: Any) -> Any:
    is_whole = isinstance(value, Tensor) and not isinstance(value, DTensor)
    if is_whole and isinstance(parameter, DTensor) and value.shape == parameter.shape:
        return distribute_tensor(
            value, parameter.device_mesh, parameter.placements, src_data_rank=None
        )
    return value


def shard_weights(model: nn.Module, weights: State) -> State:
    for name, parameter in model.named_parameters(remove_duplicate=False):
        if name in weights:
            weights[name] = shard_like(parameter, weights[name])
    return weights


def shard_checkpoint(model: nn.Module, checkpoint: State) -> State:
    """Cut this rank's shards out of a checkpoint of whole tensors."""
    shard_weights(model, checkpoint.get("state_dict", {}))
    shard_weights(model, checkpoint.get("ema", {}).get("raw", {}))
    parameters = dict(model.named_parameters())
    optimizer = checkpoint.get("optimizer", {})
    for saved in [optimizer] if "names" in optimizer else optimizer.values():
        for place, state in saved["state"].items() if "names" in saved else ():
            parameter = parameters.get(saved["names"][place])
            state.update(
                {key: shard_like(parameter, value) for key, value in state.items()}
            )
    return checkpoint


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
    if name in ("best.pth", "latest.pth"):
        return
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


def map_shards(value: Any, convert: Callable[[Any], Any]) -> Any:
    """A copy in which sharded tensors, or the notes in their place, are converted."""
    if isinstance(value, DTensor) or (isinstance(value, dict) and "shard_key" in value):
        return convert(value)
    if isinstance(value, dict):
        result = copy.copy(value)
        result.update({key: map_shards(item, convert) for key, item in value.items()})
        return result
    if isinstance(value, list):
        return [map_shards(item, convert) for item in value]
    return value


def whole_on_main(tensor: DTensor) -> Tensor | None:
    gathered = tensor.full_tensor()
    return gathered.cpu() if world.rank == 0 else None


def split_off_shards(checkpoint: State) -> tuple[State, State]:
    """The sharded tensors, and the rest with a note in the place of each."""
    shards: State = {}

    def take_out(tensor: DTensor) -> State:
        key = str(len(shards))
        shards[key] = tensor.detach()
        return {"shard_key": key, "shape": list(tensor.shape), "dtype": tensor.dtype}

    return shards, to_cpu(map_shards(checkpoint, take_out))


def read_shards(path: Path, rest: State, allocate: Callable[..., Tensor]) -> State:
    """`rest`, with each note replaced by the tensor that it stands for."""
    shards: State = {}

    def make_room(note: State) -> Tensor:
        room = shards[note["shard_key"]] = allocate(note["shape"], dtype=note["dtype"])
        return room

    checkpoint: State = map_shards(rest, make_room)
    warnings.filterwarnings("ignore", ".*load in a single process")
    try:
        dcp.load(shards, checkpoint_id=path, process_group=world.group)
    except dcp.CheckpointException as error:
        sys.exit(f"Cannot read {path}: {first_cause(error)}")
    return checkpoint


def read_sharded_weights(path: Path) -> State:
    """The whole tensors, from a folder of shards."""
    rest = read_checkpoint(path / "rest.pth")
    wanted = {key: rest[key] for key in ("state_dict", "meta")}
    return read_shards(path, wanted, torch.empty)


def first_cause(error: dcp.CheckpointException) -> str:
    rank, (cause, _) = min(error.failures.items())
    return f"{cause.__context__ or cause} (on rank {rank})"


def remove_checkpoint(path: Path) -> None:
    if path.is_dir():
        # The rename comes first, so that a kill leaves no half of a checkpoint.
        shutil.rmtree(path.with_name(".outdated"), ignore_errors=True)
        shutil.rmtree(path.rename(path.with_name(".outdated")))
    path.unlink(missing_ok=True)


def peek_sharded(path: Path) -> State:
    """Each rank writes its shards into a folder; `rest.pth` there has all else."""
    if not path.is_dir():
        return read_checkpoint(path, mmap=True)
    rest = read_checkpoint(path / "rest.pth")
    for name, size in rest["shard_files"].items():
        if not (path / name).exists() or (path / name).stat().st_size != size:
            sys.exit(f"Cannot read {path / name}: it is missing or cut short.")
    return rest


def read_sharded(path: Path, model: nn.Module) -> State:
    if not path.is_dir():
        return shard_checkpoint(model, read_checkpoint(path))
    like: Any = next(model.parameters())
    empty = partial(empty_shards, device_mesh=like.device_mesh, placements=[Shard(0)])
    return read_shards(path, peek_sharded(path), empty)


def unfinished_shards() -> Path:
    return Path(args.work_dir, ".unfinished.dcp.tmp")


@contextmanager
def writing_shards(path: Path) -> Iterator[None]:
    try:
        yield
    except dcp.CheckpointException as error:
        # torch wraps the disk's own error, and only the wrapper gets this far.
        is_full = shutil.disk_usage(args.work_dir).free < 2**20
        cause = os.strerror(errno.ENOSPC) if is_full else first_cause(error)
        shutil.rmtree(unfinished_shards(), ignore_errors=True)
        sys.exit(f"Cannot write {path}: {cause}")


def complete_shards(path: Path, rest: State) -> None:
    unfinished = unfinished_shards()
    sizes = {file.name: file.stat().st_size for file in unfinished.iterdir()}
    write_checkpoint(f"{unfinished.name}/rest.pth", rest | {"shard_files": sizes})
    # A folder cannot be replaced in one step. Until then a resume finds the twin.
    twin = path.with_name(path.name.replace("_", "_0"))
    if path.exists():
        remove_checkpoint(twin)
        path.rename(twin)
    unfinished.rename(path)
    sync_folder()
    remove_checkpoint(twin)


def store_shards(path: Path, checkpoint: State) -> None:
    shards, rest = split_off_shards(checkpoint)
    unfinished = unfinished_shards()
    on_main(lambda: remove_checkpoint(unfinished))
    with writing_shards(path):
        dcp.save(shards, checkpoint_id=unfinished, process_group=world.group)
    on_main(lambda: complete_shards(path, rest))


def store_sharded(name: str, checkpoint: State, finished: bool) -> None:
    is_folder = name.endswith(".dcp")
    # The ordinary file comes first, so that a finished run always has it.
    if finished or not is_folder:
        file = "latest.pth" if is_folder else name
        gathered = map_shards(checkpoint, whole_on_main)
        on_main(lambda: store(file, to_cpu(gathered)))
    if is_folder:
        store_shards(args.work_dir / name, checkpoint)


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
    return peek_sharded(path)


def newest_whole() -> Path | None:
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
    parallel: nn.Module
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
    read = read_sharded_weights if Path(path).is_dir() else read_foreign_checkpoint
    checkpoint = read(Path(path))
    if isinstance(frozen := checkpoint.get("frozen"), dict) and frozen:
        sys.exit(f"{path} lacks {min(frozen)}: set `checkpoint.trainable_only`.")
    weights = bare_weights(model, checkpoint)
    explain_misfits(model.state_dict(), weights, path, strict)
    weights = shard_weights(model, weights)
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
    name = name if name == "best.pth" else name.replace(".pth", ".dcp")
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
    store_sharded(name, checkpoint, now.finished)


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
    start = start / "rest.pth" if start.is_dir() else start
    return f"content {zlib.crc32(np.memmap(start, mode='r').data)}"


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
    saved = read_sharded(path, run.model)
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
    # All ranks take equally many. One that only fills up has no indices.
    batches = batches + [range(0)] * (-len(batches) % world.size)
    own = batches[world.rank :: world.size]
    for indices in own:
        stop.notice_orphaning()
        if any(world.gather(stop.signalled)):
            break
        seed = f"{args.seed} evaluate {indices}"
        batch = default_collate(load_samples(dataset, seed, indices or batches[0]))
        reseed(args.seed, "predict", indices.start)
        yield indices, to_device(batch, world.device)
    if any(world.gather(stop.signalled)):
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
        elif world.rank == 0:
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
