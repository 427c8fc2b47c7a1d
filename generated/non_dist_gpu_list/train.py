# /// script
# requires-python = ">=3.10"
# dependencies = [
#     "numpy",
#     "torch>=2.14",
#     "tqdm",
# ]
# ///
"""Train non_dist_gpu_list.

    python train.py

Stop it at any time: the same command goes on where it left off.
Launch it by its path, from the folder that your imports and data paths start at.
Rendered from non_dist_gpu_list.yaml: edit that, and run `specgen render` again.
"""

import argparse
import ast
import atexit
import bisect
import copy
import fcntl
import json
import logging
import math
import multiprocessing
import os
import random
import re
import shutil
import signal
import sys
import tempfile
import time
import zlib
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from numbers import Real
from pathlib import Path
from typing import Any, BinaryIO, Protocol, TypeVar

import numpy as np
import torch
from torch import Generator, Tensor, nn
from torch.nn.utils import clip_grad_norm_
from torch.optim import Optimizer
from torch.serialization import get_unsafe_globals_in_checkpoint
from torch.utils.data import DataLoader, IterableDataset, default_collate
from tqdm import tqdm

sys.path.insert(0, os.getcwd())  # Import from the launch folder, as `python -m` does.

from examples.shape_models import Classifier, batch_processor
from examples.shapes import Shapes

BATCH_SIZE = 4
DROP_LAST = False
SHUFFLE = True
WORKERS = 1

EPOCHS = 3
LR = 0.05
MOMENTUM = 0.9
PARAMWISE = {
    "bias_lr_mult": 2,
    "norm_decay_mult": 0,
}
WEIGHT_DECAY = 0.0001
LR_GAMMA = 0.1
LR_STEP_EPOCHS = [2]
LR_WARMUP_ITERS = 5
LR_WARMUP_RATIO = 0.1
GRAD_MAX_NORM = 35
GRAD_NORM_TYPE = 2

GPUS = [1, 2, 3]

CHECKPOINT_EVERY_EPOCHS = 1
LOG_EVERY_ITERS = 5
LOG_LEVEL = "INFO"


class Args(argparse.Namespace):
    """The defaults of flags. `parse_args` lists them all."""

    work_dir: str = "work_dirs/non_dist_gpu_list"
    seed: int = 0
    device: str = "auto"


args = Args()


def build_model() -> nn.Module:
    return Classifier()


def build_train_set() -> Any:
    return Shapes(
        count=50,
    )


def build_optimizer(model: nn.Module) -> Optimizer:
    optimizer = torch.optim.SGD(
        parameter_groups(model, **PARAMWISE),
        lr=LR,
        momentum=MOMENTUM,
        weight_decay=WEIGHT_DECAY,
        fused=True,
    )
    apply_multipliers(optimizer)
    start_momentum_at_zero(optimizer)
    return optimizer


def lr_at(base: float, progress: "Progress") -> float:
    lr = base * LR_GAMMA ** steps_passed(progress.epoch, LR_STEP_EPOCHS)
    return lr * linear_warmup(progress.iteration, LR_WARMUP_ITERS, LR_WARMUP_RATIO)


def compute_losses(model: Any, batch: Any) -> dict[str, Any]:
    return step_losses(batch_processor(model, batch, True))


def train(folder: Path) -> None:
    model = seeded(build_model, args.seed).to(world.device)
    optimizer = build_optimizer(model)
    parallel = spread(Apply(model), MeanParallel, GPUS)

    train_set = seeded(build_train_set, args.seed)
    samples = count_samples(train_set)
    order = partial(sample_order, samples, SHUFFLE, args.seed)
    progress = Progress(samples, BATCH_SIZE * len(GPUS), DROP_LAST, epochs=EPOCHS)
    reader = BatchReader(train_set, default_collate)
    batches = Batches(reader, order, progress, args.seed, WORKERS * len(GPUS))

    history = History(folder, progress, batches, partial(rates, optimizer))
    checkpoints = Checkpoints(folder)
    # A checkpoint holds these, and a run resumes from its newest one by itself.
    parts = [
        history,
        Weights(model),
        OptimizerState(model, optimizer),
    ]
    run = Run(checkpoints, progress, parts, guarded_settings(samples))
    resumed = run.resume(args.resume_from, accept_changes=bool(args.resume_from))
    if args.load_from and not resumed:
        load_weights(model, read_checkpoint(Path(args.load_from)), args.load_from)

    if not run.begin(limit=3 if args.smoke else None):
        return
    history.start()
    model.train()

    while not (progress.finished or stop.agreed):
        batch = to_device(batches.take(), world.device)
        reseed(args.seed, progress.iteration, world.rank)  # So a resume draws alike.
        set_lr(optimizer, lr_at, progress)
        losses = parallel(compute_losses, batch)
        losses["loss"].backward()
        losses["grad_norm"] = clip_grad_norm_(
            trained_by(optimizer), GRAD_MAX_NORM, GRAD_NORM_TYPE
        )
        optimizer.step()
        zero_grad(optimizer)
        history.add(losses)
        progress.advance()

        if every_inner_iters(progress, LOG_EVERY_ITERS):
            history.write()
        stop.vote(progress.iteration)  # Has a signal asked any rank to stop?
        if stop.agreed or every_epochs(progress, CHECKPOINT_EVERY_EPOCHS):
            run.save()

    history.bar.close()
    run.end(try_resuming=args.smoke)


def main() -> None:
    parse_args()
    stop.listen()
    world.join(pick_device(args.device, GPUS))
    folder = smoke_folder() if args.smoke else Path(os.path.expanduser(args.work_dir))
    with work_folder(folder, "train.log", LOG_LEVEL):
        warn_without_gpu(args.device)
        train(folder)


# Support code, from here to the end.


def parse_args() -> None:
    parser = argparse.ArgumentParser(usage="%(prog)s [options]", allow_abbrev=False)
    add = parser.add_argument
    add("--work-dir", help="folder of the run")
    add("--seed", type=int, help="everything random follows from it")
    add("--device", choices=["auto", "cpu", "cuda", "mps"])
    add("--resume-from", metavar="CHECKPOINT", help="go on, even with new settings")
    add("--load-from", metavar="WEIGHTS", help="initial weights")
    add("--smoke", action="store_true", help="a short trial in a temporary folder")
    parser.parse_args(namespace=args)


def guarded_settings(samples: int) -> dict[str, Any]:
    """A run resumes by itself only while these equal its checkpoint's."""
    return {
        "seed": args.seed,
        "samples in data.train": samples,
        "data.batch_size": BATCH_SIZE,
        "data.collate": "stack",
        "data.drop_last": DROP_LAST,
        "data.shuffle": SHUFFLE,
        "data.train": call_in(build_train_set),
        "epochs": EPOCHS,
        "forward": "examples.shape_models.batch_processor",
        "grad_clip.max_norm": GRAD_MAX_NORM,
        "grad_clip.norm_type": GRAD_NORM_TYPE,
        "lr_schedule.by_epoch": True,
        "lr_schedule.gamma": LR_GAMMA,
        "lr_schedule.policy": "step",
        "lr_schedule.step": LR_STEP_EPOCHS,
        "lr_schedule.warmup": "linear",
        "lr_schedule.warmup_iters": LR_WARMUP_ITERS,
        "lr_schedule.warmup_ratio": LR_WARMUP_RATIO,
        "model": call_in(build_model),
        "optimizer.lr": LR,
        "optimizer.momentum": MOMENTUM,
        "optimizer.paramwise": PARAMWISE,
        "optimizer.type": "SGD",
        "optimizer.weight_decay": WEIGHT_DECAY,
    }


# --- Processes, devices and seeds ---


CPU = torch.device("cpu")
T = TypeVar("T")
State = dict[str, Any]
Losses = dict[str, Any]
log = logging.getLogger("train")


class RunError(SystemExit):
    """A failure that every rank raises, and whose message needs no traceback."""


class Refusal(RunError):
    """The run never began, so its folder keeps the status that it had."""


class World:
    """The one process of this run."""

    rank = 0
    size = 1
    device = CPU

    def join(self, device: torch.device) -> None:
        self.device = device
        if int(os.getenv("WORLD_SIZE", "1")) > 1:
            raise RunError("This script is one process. For several, set `dist: ddp`.")

    def gather(self, value: T) -> list[T]:
        return [value]

    def on_main(self, action: Callable[[], T]) -> T:
        return action()


world = World()


def gather_on_main(value: T) -> list[T]:
    return [value]


def pick_device(kind: str, ids: Sequence[int] = ()) -> torch.device:
    found = torch.accelerator.current_accelerator(check_available=True)
    if kind == "cpu" or (kind == "auto" and not found):
        return CPU
    if not found or kind not in ("auto", found.type):
        raise RunError(f"No {kind} device was found. Try --device cpu.")
    index = int(os.getenv("LOCAL_RANK", "0"))
    ids = ids or range(torch.accelerator.device_count())
    if index >= len(ids) or max(ids) >= torch.accelerator.device_count():
        raise RunError(f"This machine has too few GPUs for process {index}.")
    torch.accelerator.set_device_index(ids[index])
    return torch.device(found.type, ids[index])


def warn_without_gpu(kind: str) -> None:
    if kind == "auto" and world.device.type == "cpu":
        log.warning("WARNING: `gpus` is set but NO GPU WAS FOUND. Running on the CPU.")


def to_device(value: Any, device: torch.device) -> Any:
    """Move the tensors in any nesting of lists, tuples and mappings."""
    if isinstance(value, (list, tuple)):
        items = [to_device(item, device) for item in value]
        return getattr(value, "_make", type(value))(items)  # _make: a named tuple
    if isinstance(value, Tensor) and value.device == device:
        return value
    if isinstance(value, (Tensor, nn.Module)):
        return value.to(device, non_blocking=device.type == "cuda")
    if isinstance(value, Mapping):
        moved = copy.copy(value) if isinstance(value, MutableMapping) else {}
        moved.update({key: to_device(item, device) for key, item in value.items()})
        return moved
    return value


def to_cpu(value: Any) -> Any:
    return to_device(value, CPU)


def reseed(*position: int | str, gpu: bool = True) -> None:
    """Make what is drawn next depend on `position` alone, so no state needs saving."""
    seed = zlib.crc32(repr(position).encode())
    random.seed(seed)
    np.random.seed(seed ^ 1)  # NumPy and torch would draw the same bits from one seed.
    torch.default_generator.manual_seed(seed)
    if not gpu or world.device == CPU:  # Quicker than asking for the device's type.
        return
    if world.device.type == "cuda":
        torch.cuda.manual_seed_all(seed)
    elif world.device.type == "mps":
        torch.mps.manual_seed(seed)


def seeded(build: Callable[[], T], seed: int) -> T:
    """Build the same thing on every rank, whatever was built before it."""
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)
    return build()


STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1)


class Stop:
    """A signal only sets a flag. The ranks compare flags about once a second."""

    signalled = False
    agreed = False
    next_vote = voted_at = 0  # iterations
    vote_time = -math.inf
    parent = os.getppid()

    def listen(self) -> None:
        for number in STOP_SIGNALS:
            signal.signal(number, lambda *_: setattr(self, "signalled", True))

    def wanted(self) -> bool:
        # torchrun dies of a signal that it does not forward, such as SIGUSR1.
        orphaned = "TORCHELASTIC_RUN_ID" in os.environ and os.getppid() != self.parent
        return self.signalled or orphaned

    def vote(self, iteration: int) -> None:
        if self.signalled and world.size == 1:
            self.agreed = True
        elif iteration >= self.next_vote:
            steps, now = iteration - self.voted_at, time.monotonic()
            per_second = int(steps / (now - self.vote_time))
            self.voted_at, self.vote_time = iteration, now
            wishes, paces = zip(*world.gather((self.wanted(), per_second)), strict=True)
            self.agreed |= any(wishes)
            self.next_vote = iteration + min(paces[0], 2 * steps)  # alike on all ranks


stop = Stop()


# --- The position in the run, and schedules ---


class Progress:
    """How far the run has come. Data order, schedules and seeds follow from this."""

    iteration = 0  # completed iterations
    epoch = 0  # completed epochs
    sample = 0  # consumed samples of this epoch, on all ranks together
    ended_early = False

    def __init__(
        self, samples: int, batch: int, drop_last: bool, epochs: int = 0, iters: int = 0
    ) -> None:
        self.samples, self.batch, self.epochs = samples, batch, epochs
        self.smallest_batch = batch if drop_last else 1
        self.iters_per_epoch = self.batches_from(0)
        if self.iters_per_epoch < 1:
            needed = f"a batch of {batch} under `drop_last`" if drop_last else "a batch"
            raise RunError(f"data.train has {samples} samples: too few for {needed}.")
        self.max_iters = self.last_iteration = iters or epochs * self.iters_per_epoch
        # The place among `max_iters`. Unlike `iteration`, it follows a new batch size.
        self.elapsed = 0

    def batches_from(self, sample: int) -> int:
        return (self.samples - sample - self.smallest_batch) // self.batch + 1

    @property
    def inner_iter(self) -> int:
        return self.iters_per_epoch - self.batches_from(self.sample)

    @property
    def finished(self) -> bool:
        return self.iteration >= self.last_iteration or self.ended_early

    def advance(self) -> None:
        self.iteration += 1
        self.elapsed += 1
        self.sample += self.batch
        if self.batches_from(self.sample) < 1:
            self.epoch, self.sample = self.epoch + 1, 0

    def save(self) -> State:
        names = ("iteration", "epoch", "sample", "batch", "ended_early")
        return {"progress": {name: getattr(self, name) for name in names}}

    def restore(self, checkpoint: State) -> None:
        saved = dict(checkpoint["progress"])
        if (batch := saved.pop("batch")) != self.batch:
            log.warning(f"The global batch changes from {batch} to {self.batch}.")
        vars(self).update(saved, elapsed=saved["iteration"])
        if self.batches_from(self.sample) < 1:
            self.epoch, self.sample = self.epoch + 1, 0
        if self.epochs:
            self.elapsed = self.epoch * self.iters_per_epoch + self.inner_iter
        self.last_iteration = self.iteration + self.max_iters - self.elapsed


def every_epochs(progress: Progress, interval: int, start: int = 0) -> bool:
    """True after each `interval` epochs, and at the end of the run."""
    since = progress.epoch - start
    due = progress.sample == 0 and since >= 0 and since % interval == 0
    return due or progress.finished


def every_inner_iters(progress: Progress, interval: int) -> bool:
    """True after each `interval` iterations of an epoch, and at the epoch's end."""
    return progress.inner_iter % interval == 0 or progress.finished


def steps_passed(position: int, milestones: Sequence[int]) -> int:
    return bisect.bisect_right(milestones, position)


def linear_warmup(iteration: int, length: int, ratio: float) -> float:
    return ratio + (1 - ratio) * iteration / length if iteration < length else 1.0


# --- Data ---


Collate = Callable[[list[Any]], Any]


def count_samples(dataset: Any) -> int:
    if isinstance(dataset, IterableDataset):
        raise RunError(
            "An iterable dataset can only be the one `data.train` of an `iters` run "
            "without `sampler`, `group_by` or an interval in epochs."
        )
    return len(dataset)


@dataclass
class BatchReader:
    """Turns (seed, epoch, indices) into the same batch in whichever process runs it."""

    dataset: Any
    collate: Collate

    def __getitem__(self, job: tuple[str, int, Sequence[int]]) -> Any:
        seed, _, indices = job
        reseed(seed, gpu=False)
        samples = []
        for index in indices:
            try:
                samples.append(self.dataset[index])
            except Exception as error:
                source = f"sample {index} of {type(self.dataset).__name__}"
                raise RuntimeError(f"Cannot load {source}: {error!r}") from error
        return self.collate(samples)


def ignore_stop_signals(_worker: int) -> None:
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)


def unchanged(batch: Any) -> Any:
    return batch


def make_loader(
    reader: Any, jobs: Any, workers: int, persistent: bool = False
) -> Callable[[], Iterator[Any]]:
    """A function that starts one pass over `jobs`."""
    if workers == 0 and world.device.type != "cuda":
        return partial(map, reader.__getitem__, jobs)
    loader = DataLoader(
        reader,
        batch_size=None,
        sampler=jobs,
        num_workers=workers,
        collate_fn=unchanged,
        pin_memory=world.device.type == "cuda",
        worker_init_fn=ignore_stop_signals,
        generator=Generator(),
        persistent_workers=persistent and workers > 0,
    )

    def start() -> Iterator[Any]:
        # New workers inherit the block, which covers them until they ignore signals.
        before = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        try:
            return iter(loader)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, before)

    return start


Order = Callable[[int], Any]


def sample_order(samples: int, shuffle: bool, seed: int, epoch: int) -> Any:
    if shuffle:
        return np.random.RandomState([seed, epoch]).permutation(samples)
    return np.arange(samples)


class Batches:
    """This rank's training batches, from wherever `progress` stands."""

    size = 0  # samples in the latest batch
    waited = 0.0  # seconds spent waiting for batches

    def __init__(
        self,
        reader: BatchReader,
        order: Order,
        progress: Progress,
        seed: int,
        workers: int,
        persistent: bool = True,
    ) -> None:
        if len(set(sizes := world.gather(progress.samples))) > 1:
            raise RunError(f"The ranks' data.train differ in length: {sizes}.")
        self.order, self.progress, self.seed = order, progress, seed
        self.start_epoch = make_loader(reader, self, workers, persistent)
        self.loaded: Iterator[Any] | None = None

    def share(self, start: int) -> int:
        """Samples per rank in the batch at `start`."""
        return -(-min(self.progress.batch, self.progress.samples - start) // world.size)

    def __iter__(self) -> Iterator[tuple[str, int, list[int]]]:
        """The reader's jobs for the rest of this epoch."""
        now = self.progress
        epoch, iteration, first = now.epoch, now.iteration, now.sample
        order = self.order(epoch)
        for step in range(now.batches_from(first)):
            start = first + step * now.batch
            count = self.share(start)
            own = start + world.rank * count
            indices = order[own : own + count]
            if len(indices) < count:  # The order wraps round, so that no rank is short.
                indices = order.take(range(own, own + count), mode="wrap")
            seed = f"{self.seed} load {iteration + step} {world.rank}"
            yield seed, epoch, indices.tolist()

    def take(self) -> Any:
        started = time.perf_counter()
        if self.loaded is None or self.progress.sample == 0:
            self.loaded = self.start_epoch()
        batch = next(self.loaded)
        self.size = self.share(self.progress.sample)
        self.waited += time.perf_counter() - started
        return batch


# --- The training step ---


def scalars(values: Mapping[str, Any]) -> Losses:
    return {
        name: value
        for name, value in values.items()
        if isinstance(value, Real) or (isinstance(value, Tensor) and value.numel() == 1)
    }


def mean_loss(value: Any) -> Any:
    if isinstance(value, (list, tuple)):
        return sum(mean_loss(member) for member in value)
    return value.mean() if isinstance(value, Tensor) else value


def sum_losses(outputs: Any) -> Losses:
    """The scalars in `outputs`. Unless it has a `loss`, that is the sum of its terms."""
    if isinstance(outputs, Tensor):
        return {"loss": outputs.mean()}
    names = list(outputs) if isinstance(outputs, Mapping) else []
    terms = {name: mean_loss(outputs[name]) for name in names if "loss" in name}
    if not terms:
        found = names or type(outputs).__name__
        raise ValueError(f"Expected a value with `loss` in its name, but got {found}.")
    if "loss" not in terms:
        terms["loss"] = sum(terms.values())
    return scalars(outputs) | terms


def step_losses(outputs: Any) -> Losses:
    """The scalars of mmcv's step result: `loss`, `log_vars` and `num_samples`."""
    if not isinstance(outputs, Mapping) or "log_vars" not in outputs:
        return sum_losses(outputs)
    return scalars(outputs["log_vars"]) | scalars(outputs)


NORM_LAYERS = (
    nn.modules.batchnorm._NormBase,  # BatchNorm and InstanceNorm
    nn.GroupNorm,
    nn.LayerNorm,
)


def parameter_groups(
    model: nn.Module,
    *,
    custom_keys: Mapping[str, Mapping[str, float]] | None = None,
    bias_lr_mult: float = 1.0,
    bias_decay_mult: float = 1.0,
    norm_decay_mult: float = 1.0,
    dwconv_decay_mult: float = 1.0,
    dcn_offset_lr_mult: float = 1.0,
    bypass_duplicate: bool = True,
) -> list[dict[str, Any]]:
    """One group for each pair of multipliers that the rules give."""
    custom_keys = custom_keys or {}
    longest_first = sorted(custom_keys, key=lambda key: (-len(key), key))
    groups: dict[tuple[float, float], list[nn.Parameter]] = {}
    seen: dict[nn.Parameter, str] = {}
    for name, parameter in model.named_parameters(remove_duplicate=bypass_duplicate):
        owner, _, own_name = name.rpartition(".")
        module = model.get_submodule(owner)
        parent = model.get_submodule(owner.rpartition(".")[0])
        in_dcn = module is not parent and "DeformConv2d" in type(parent).__name__
        is_bias = own_name == "bias" and not in_dcn
        lr_mult, decay_mult = (bias_lr_mult, bias_decay_mult) if is_bias else (1.0, 1.0)
        if keys := [key for key in longest_first if key in f"{owner}.{own_name}"]:
            lr_mult = custom_keys[keys[0]].get("lr_mult", 1.0)
            decay_mult = custom_keys[keys[0]].get("decay_mult", 1.0)
        elif isinstance(module, NORM_LAYERS):
            lr_mult, decay_mult = 1.0, norm_decay_mult
        elif in_dcn and "conv_offset" in owner:
            lr_mult = dcn_offset_lr_mult
        elif isinstance(module, nn.Conv2d) and module.groups == module.in_channels > 1:
            decay_mult = dwconv_decay_mult
        if seen.setdefault(parameter, name) != name:
            raise RunError(f"{name} is also {seen[parameter]}: see `bypass_duplicate`.")
        if parameter.requires_grad:
            groups.setdefault((lr_mult, decay_mult), []).append(parameter)
    return [
        {"params": parameters, "lr_mult": lr_mult, "decay_mult": decay_mult}
        for (lr_mult, decay_mult), parameters in groups.items()
    ]


def apply_multipliers(optimizer: Optimizer) -> None:
    for group in optimizer.param_groups:
        group["lr"] *= group.pop("lr_mult")
        if (decay_mult := group.pop("decay_mult")) != 1 and "weight_decay" in group:
            group["weight_decay"] *= decay_mult


Schedule = Callable[[float, Progress], float]


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [p for group in optimizer.param_groups for p in group["params"]]


def trained_by(optimizer: Optimizer) -> list[Tensor]:
    return [p for p in parameters_of(optimizer) if p.requires_grad]


def zero_grad(optimizer: Optimizer) -> None:
    """`optimizer.zero_grad()` without its profiler hooks, which take most of its time."""
    for parameter in parameters_of(optimizer):
        parameter.grad = None


def start_momentum_at_zero(optimizer: Optimizer) -> None:
    """Fused SGD leaves a buffer unset if its parameter misses the first update."""
    if any(map(nn.parameter.is_lazy, parameters_of(optimizer))):
        return
    for parameter in parameters_of(optimizer):
        optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)


def set_lr(optimizer: Optimizer, schedule: Schedule, progress: Progress) -> None:
    for group in optimizer.param_groups:
        group["lr"] = schedule(group.setdefault("initial_lr", group["lr"]), progress)


def rates(optimizer: Optimizer) -> dict[str, Any]:
    group = optimizer.param_groups[0]
    momentum = group.get("momentum", group.get("betas", [None])[0])
    return {"lr": group.get("lr"), "momentum": momentum}


class Apply(nn.Module):
    """Runs `function(model, ...)` as a forward pass, where a wrapper can see it."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return function(self.model, *arguments)


def merge_outputs(outputs: Sequence[Any], device: torch.device) -> Any:
    """Join the devices' outputs: scalars are averaged, and batches concatenated."""
    first = outputs[0]
    if isinstance(first, Tensor):
        tensors = [output.to(device) for output in outputs]
        return torch.cat(tensors) if first.dim() else torch.stack(tensors).mean()
    if isinstance(first, Mapping):
        merged = {
            key: merge_outputs([o[key] for o in outputs], device) for key in first
        }
        if "num_samples" in first:
            merged["num_samples"] *= len(outputs)
        return merged
    if isinstance(first, (list, tuple)):
        return [
            merge_outputs(members, device) for members in zip(*outputs, strict=True)
        ]
    return sum(outputs) / len(outputs) if isinstance(first, (int, float)) else first


class MeanParallel(nn.DataParallel[nn.Module]):
    """A DataParallel whose devices may return losses."""

    def parallel_apply(self, replicas: Any, inputs: Any, kwargs: Any) -> list[Any]:
        half_type = torch.get_autocast_dtype("cuda")

        def run(replica: nn.Module, /, *arguments: Any, **options: Any) -> Any:
            torch.set_autocast_dtype("cuda", half_type)  # A new thread would use fp16.
            return replica(*arguments, **options)

        runs: Any = [partial(run, replica) for replica in replicas]
        return super().parallel_apply(runs, inputs, kwargs)

    def gather(self, outputs: Any, output_device: Any) -> Any:
        return merge_outputs(outputs, torch.device(output_device))


def spread(
    model: nn.Module, wrapper: type[MeanParallel], ids: Sequence[int]
) -> nn.Module:
    return wrapper(model, list(ids)) if world.device.type == "cuda" else model


# --- The work folder and its logs ---


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the name `path` only once all of it is on the disk."""
    unfinished = path.with_name(f".unfinished{world.rank}{path.suffix}.tmp")
    try:
        with unfinished.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        unfinished.replace(path)
    except (OSError, RuntimeError) as error:  # torch wraps the disk's own error.
        cause = error.__context__ if isinstance(error, RuntimeError) else None
        raise RunError(f"Cannot write {path}: {cause or error}") from error
    finally:
        unfinished.unlink(missing_ok=True)


def write_json(path: Path, value: Any) -> None:
    with replacing(path) as file:
        file.write(json.dumps(value).encode() + b"\n")


def append_line(path: Path, line: str) -> None:
    try:
        with path.open("a", encoding="utf-8") as file:
            print(line, file=file)
    except OSError as error:
        raise RunError(f"Cannot write {path}: {error}") from error


def write_status(folder: Path, state: str) -> None:
    world.on_main(lambda: write_json(folder / "status.json", {"state": state}))


class Console(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        with suppress(OSError):  # A closed terminal must not cost the last save.
            tqdm.write(self.format(record))
            sys.stdout.flush()


def lock(folder: Path, stack: ExitStack) -> None:
    """The system frees this lock when the process dies, and workers never hold it."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        file = stack.enter_context((folder / ".lock").open("w"))
        fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise Refusal(f"A running job is using {folder}. Give --work-dir.") from None
    except OSError as error:
        raise Refusal(f"Cannot lock the work folder {folder}: {error}") from None


@contextmanager
def work_folder(folder: Path, log_name: str, level: str) -> Iterator[None]:
    """Hold `folder` and log into it. A failure is recorded there, and ends the job."""
    with ExitStack() as stack:
        world.on_main(lambda: lock(folder, stack))
        log.propagate = False
        log.setLevel("ERROR" if world.rank else "INFO")
        text_log = logging.FileHandler(folder / log_name, encoding="utf-8", delay=True)
        for handler in (Console(), text_log):
            handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%F %T"))
            handler.setLevel(level)
            log.addHandler(handler)
        try:
            yield
        except (RunError, Exception) as error:
            if not isinstance(error, RunError):
                log.exception(f"Rank {world.rank} failed:")
            elif world.rank == 0:
                log.error(f"Error: {error}")
            if not isinstance(error, Refusal):
                with suppress(RunError):
                    write_json(folder / "status.json", {"state": "failed"})
            sys.exit(1)
        finally:
            # Loader workers ignore the SIGTERM with which Python would end them.
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            for child in multiprocessing.active_children():
                child.kill()


def smoke_folder(parent: str | None = None) -> Path:
    folder = world.on_main(lambda: tempfile.mkdtemp(prefix="smoke_", dir=parent))
    if world.rank == 0:
        atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)


LOG_FILES = ("train.log", "train.log.json", "eval.log")


def logs_in(folder: Path) -> list[Path]:
    return [folder / name for name in LOG_FILES if (folder / name).exists()]


def rewind_logs(folder: Path, sizes: Mapping[str, int]) -> None:
    """Drop the records that came after a checkpoint, since they are about to repeat."""
    for path in logs_in(folder):
        with path.open("r+b") as file:
            size = file.seek(min(sizes.get(path.name, 0), path.stat().st_size))
            later = file.read() if path.name == "train.log" else b""  # Warnings stay.
            file.seek(size)
            file.write(re.sub(rb"(?m)^\S+ \S+ (train|val) .*\n", b"", later))
            file.truncate()
    path = folder / "train.log.json"
    if not path.exists() or not path.stat().st_size:
        header = {"torch": str(torch.__version__), "world_size": world.size}
        append_line(path, json.dumps(header))


class Means:
    """Weighted means by name. Not every batch or rank needs to give every name."""

    def __init__(self) -> None:
        self.totals: dict[str, tuple[float, float]] = {}

    def add(self, values: Mapping[str, Any], weight: float) -> None:
        weight = weight and float(values.get("num_samples", weight))
        for name, value in values.items():
            if name != "num_samples" and weight:
                total, count = self.totals.get(name, (0.0, 0.0))
                self.totals[name] = (total + float(value) * weight, count + weight)

    def result(self) -> dict[str, float]:
        return {name: total / count for name, (total, count) in self.totals.items()}


Step = tuple[int, int, int, Losses]  # iteration, rank, samples, values


def describe(values: Mapping[str, Any]) -> str:
    def show(value: Any) -> str:
        if isinstance(value, Mapping):
            return f"({describe(value)})"
        return f"{value:.4g}" if isinstance(value, float) else str(value)

    return "  ".join(f"{k} {show(v)}" for k, v in values.items() if v is not None)


class History:
    """Keeps losses on their device until a line is due, so no step waits for them."""

    def __init__(
        self, folder: Path, progress: Progress, batches: Any, rates: Callable[[], State]
    ) -> None:
        self.folder, self.progress, self.batches = folder, progress, batches
        self.read_rates, self.rates = rates, rates()
        self.trackers: list[Callable[[State], None]] = []
        self.unlogged: list[Step] = []
        self.sizes: dict[str, int] = {}  # of the logs, when the checkpoint was saved

    def start(self) -> None:
        world.on_main(lambda: rewind_logs(self.folder, self.sizes))
        self.bar = tqdm(
            total=self.progress.last_iteration,
            initial=self.progress.iteration,
            leave=False,
            disable=True if world.rank else None,  # None: shown on a terminal alone
        )
        self.timed_from = (self.progress.iteration, time.perf_counter())

    def add(self, losses: Losses) -> None:
        values = {k: v.detach() if torch.is_tensor(v) else v for k, v in losses.items()}
        step = self.progress.iteration + 1
        self.unlogged.append((step, world.rank, self.batches.size, values))
        self.rates = self.read_rates()
        self.bar.update()

    def checked_steps(self) -> list[Step]:
        """The unlogged steps of all ranks. A loss that is not finite ends the run."""
        for *_, values in self.unlogged:
            values.update({name: float(value) for name, value in values.items()})
        steps = sorted(step for own in world.gather(self.unlogged) for step in own)
        for iteration, rank, _, values in steps:
            for name, value in values.items():
                if "loss" in name and not math.isfinite(value):
                    place = f"iteration {iteration} on rank {rank}"
                    raise RunError(f"Non-finite loss at {place}: {name} is {value}.")
        stop.next_vote = 0  # The ranks are in step now, so a vote is cheap.
        return steps

    def write(self, **counts: int) -> None:
        means, now = Means(), self.progress
        for _, _, samples, values in self.checked_steps():
            means.add({k: v for k, v in values.items() if math.isfinite(v)}, samples)
        values = self.rates | means.result() | counts
        steps = now.iteration - self.timed_from[0]
        values["time"] = (time.perf_counter() - self.timed_from[1]) / steps
        values["data_time"] = self.batches.waited / steps
        if world.device.type == "cuda":
            values["memory"] = torch.cuda.max_memory_allocated() // 2**20
        self.unlogged, self.batches.waited = [], 0.0
        self.timed_from = (now.iteration, time.perf_counter())
        left = values["time"] * (now.last_iteration - now.iteration)
        text = f"{describe(values)}  eta {tqdm.format_interval(left)}"
        self.record("train", values, text)

    def record(self, mode: str, values: State, text: str) -> None:
        """Write one line to every log. As in mmcv, `epoch` and `iter` count from 1."""
        now = self.progress
        epoch = now.epoch + (now.sample > 0 or now.iteration == 0)
        inner = now.inner_iter or min(now.iters_per_epoch, now.iteration)
        place = {"epoch": epoch, "iter": inner if now.epochs else now.iteration}
        if world.rank == 0:
            log.info(f"{mode} {describe(place)}  {text}")
            record = {"mode": mode, **place, "step": now.iteration}
            record |= {k: v for k, v in values.items() if v is not None}
            line = json.dumps(record, default=float)
            append_line(self.folder / "train.log.json", line)
            for tracker in self.trackers:
                tracker(record)

    def save(self) -> State:
        sizes = {path.name: path.stat().st_size for path in logs_in(self.folder)}
        saved = {"unlogged": self.checked_steps(), "rates": self.rates, "sizes": sizes}
        return {"history": saved}

    def restore(self, checkpoint: State) -> None:
        vars(self).update(checkpoint.get("history", {}))
        if world.rank:  # Rank 0 takes over the unlogged steps of all.
            self.unlogged = []


# --- Checkpoints ---


def read_checkpoint(path: Path, mmap: bool = False) -> State:
    try:
        file = os.path.expanduser(path)
        return dict(torch.load(file, "cpu", weights_only=True, mmap=mmap))
    except Exception as error:
        unsafe = re.search(r"Unsupported global: GLOBAL (\S+)", str(error))
        hint = "If mmcv wrote it, name it under `load_from` in the spec."
        cause = f"loading it would run {unsafe[1]}. {hint}" if unsafe else repr(error)
        raise Refusal(f"Cannot read {path}: {cause}") from error


def write_checkpoint(path: Path, checkpoint: State) -> None:
    with replacing(path) as file:
        torch.save(checkpoint, file)
        file.flush()
        if unsafe := get_unsafe_globals_in_checkpoint(file.name):
            raise RunError(f"{path} would not load safely, since it holds {unsafe}.")


class Checkpoints:
    """The checkpoints of a folder. An old one goes only after a new one is safe."""

    suffix = ".pth"

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def numbered(self, unit: str) -> list[Path]:
        """The newest comes first."""
        pattern = re.compile(rf"{unit}_\d+(\.pth|\{self.suffix})")
        paths = [path for path in self.folder.iterdir() if pattern.fullmatch(path.name)]
        return sorted(paths, key=lambda path: -int(path.stem.split("_")[1]))

    def real_files(self, *stems: str) -> list[Path]:
        """Those of these checkpoints that are files, and not links."""
        paths = [self.folder / f"{stem}.pth" for stem in stems]
        return [path for path in paths if path.is_file() and not path.is_symlink()]

    def peek(self, path: Path) -> State:
        return read_checkpoint(path, mmap=True)

    def read(self, path: Path) -> State:
        return read_checkpoint(path)

    def first_whole(self, paths: list[Path]) -> tuple[Path, State] | None:
        for path in paths:
            try:
                return path, self.peek(path)
            except Refusal as error:
                log.warning(f"{error}\nLooking for an earlier checkpoint.")
        return None

    def newest(self) -> tuple[Path, State] | None:
        if self.suffix == ".pth" and (shards := next(self.folder.glob("*.dcp"), None)):
            raise Refusal(f"{shards} needs `dist: fsdp`. Give another --work-dir.")
        series = [*map(self.numbered, ("epoch", "iter")), self.real_files("latest")]
        whole = [found for found in map(self.first_whole, series) if found]
        if any(series) and not whole:
            raise Refusal(f"No checkpoint in {self.folder} can be read.")
        whole.sort(key=lambda found: -found[1].get("meta", {}).get("iter", 0))
        return whole[0] if whole else None

    def write(self, path: Path, checkpoint: State, outdated: list[str]) -> None:
        world.on_main(lambda: self.store(path, to_cpu(checkpoint), outdated))

    def store(self, path: Path, checkpoint: State, outdated: list[str]) -> None:
        write_checkpoint(path, checkpoint)
        if path.name != "best.pth":
            self.mark_latest(path)
        for name in outdated:
            (self.folder / name).unlink(missing_ok=True)

    def mark_latest(self, path: Path) -> None:
        if path.name != "latest.pth":
            link = self.folder / ".latest.tmp"
            link.unlink(missing_ok=True)
            link.symlink_to(path.name)
            link.replace(self.folder / "latest.pth")
        descriptor = os.open(self.folder, os.O_RDONLY)
        os.fsync(descriptor)  # The new name must outlast a power cut too.
        os.close(descriptor)

    def set_aside(self, keep: list[str], iteration: int) -> None:
        """Move away what a run that starts at `iteration` would write over."""
        numbered = self.numbered("epoch") + self.numbered("iter")
        paths = [path for path in numbered if path.name not in keep]
        for path in self.real_files("best", "latest"):
            if path.name in keep:
                continue
            if not keep or self.peek(path)["meta"]["iter"] > iteration:
                paths.append(path)
        if paths:
            aside = Path(tempfile.mkdtemp(prefix="replaced_", dir=self.folder))
            for path in logs_in(self.folder):
                shutil.copy(path, aside)
            for path in paths:
                path.rename(aside / path.name)
            log.warning(f"The checkpoints that this run replaces are now in {aside}.")


SOURCE = Path(__file__).read_bytes()


def call_in(builder: Callable[..., Any]) -> str:
    """The first expression of a `build_` function, with its imports spelled out."""
    paths: dict[str, str] = {}
    for node in ast.parse(SOURCE.partition(b"\n# Support code")[0]).body:
        if isinstance(node, ast.ImportFrom):
            paths |= {n.asname or n.name: f"{node.module}.{n.name}" for n in node.names}
        elif isinstance(node, ast.FunctionDef) and node.name == builder.__name__:
            first = node.body[bool(ast.get_docstring(node))]
            call = getattr(first, "value", node)
    for name in ast.walk(call):
        if isinstance(name, ast.Name):
            name.id = paths.get(name.id, name.id)
    return ast.unparse(call)


def record_source(folder: Path, iteration: int) -> None:
    path = folder / "train.py"
    if path.exists() and path.read_bytes() != SOURCE:
        earlier = folder / f"train.until_iter_{iteration}.py"
        while earlier.exists():
            earlier = earlier.with_suffix(".again.py")
        path.rename(earlier)
        log.warning(f"The script has changed. What {path} held is now {earlier}.")
    with replacing(path) as file:
        file.write(SOURCE)


CHECKPOINT_FORMAT = 1


def check_resumable(path: Path, checkpoint: State, new: State, accept: bool) -> None:
    """Refuse another format, and other settings than the `new` ones unless accepted."""
    if checkpoint.get("run", {}).get("format") != CHECKPOINT_FORMAT:
        raise Refusal(
            f"{path} holds no run that this script can resume. Use --load-from for "
            "its weights, or `resume: {from: ..., format: mmcv}` if mmcv wrote it."
        )
    old = checkpoint["run"].get("settings", new)
    keys = [key for key in sorted(old | new) if old.get(key) != new.get(key)]
    changes = "".join(f"\n  {key}: {old.get(key)} -> {new.get(key)}" for key in keys)
    if changes and not accept:
        raise Refusal(
            f"These settings differ from the checkpoint's:{changes}\nGive another "
            f"--work-dir, or --resume-from {path} to go on with the new values."
        )
    if changes:
        log.warning(f"Going on with new settings:{changes}")


class Part(Protocol):
    """Something with state. All ranks call both methods together."""

    def save(self) -> State: ...

    def restore(self, checkpoint: State) -> None: ...


@dataclass
class Run:
    """Saves the parts of a run as one checkpoint, and finds the one to go on from."""

    checkpoints: Checkpoints
    progress: Progress
    parts: Sequence[Part]
    settings: State
    meta: State = field(default_factory=dict)
    keep: int = 0  # 0: all
    by_epoch: bool = True  # whether a save at an epoch's end is named after it
    files: list[str] = field(default_factory=list)  # this run's own, oldest first
    origins: list[str] = field(default_factory=list)  # named checkpoints it began at
    evaluation_owed: bool = False
    save_as_read: dict[int, State] = field(default_factory=dict)  # by iteration

    def state(self) -> State:
        now = self.progress
        names = ("settings", "files", "origins", "evaluation_owed")
        own = {name: getattr(self, name) for name in names}
        meta = self.meta | {"epoch": now.epoch, "iter": now.iteration}
        state = {"meta": meta, "run": own | {"format": CHECKPOINT_FORMAT}}
        for part in (now, *self.parts):
            state |= part.save()
        return state | self.save_as_read.get(now.iteration, {})

    def save(self, by_epoch: bool | None = None) -> None:
        now = self.progress
        by_epoch = self.by_epoch if by_epoch is None else by_epoch
        ends_epoch = by_epoch and now.sample == 0 and now.epoch > 0
        stem = f"epoch_{now.epoch}" if ends_epoch else f"iter_{now.iteration}"
        path = self.checkpoints.folder / (stem + self.checkpoints.suffix)
        self.files = [name for name in self.files if name != path.name] + [path.name]
        outdated = self.files[: -self.keep] if self.keep > 0 else []
        self.checkpoints.write(path, self.state(), outdated)
        self.files, self.save_as_read = self.files[len(outdated) :], {}

    def restore(self, path: Path, checkpoint: State) -> None:
        saved = checkpoint["run"]
        if path.resolve().parent == self.checkpoints.folder.resolve():
            self.files = saved["files"] or [path.resolve().name]
        else:
            checkpoint.get("history", {}).pop("sizes", None)  # Its logs are not here.
        for part in (self.progress, *self.parts):
            part.restore(checkpoint)
        self.evaluation_owed, self.origins = saved["evaluation_owed"], saved["origins"]
        if self.evaluation_owed:
            # A save follows before any step has set the rates, so it repeats these.
            optimizer = {"optimizer": checkpoint["optimizer"]}
            self.save_as_read[self.progress.iteration] = optimizer

    def spellings(self, path: Path) -> list[str]:
        """One of these stays the same when the project or the work folder is moved."""
        return [os.path.abspath(path), os.path.relpath(path, self.checkpoints.folder)]

    def choose(self, named: str | None, insists: bool) -> tuple[Path | None, bool]:
        """The checkpoint to go on from, and whether it is a named starting point."""
        path, newest = self.checkpoints.newest() or (None, {})
        if not named:
            return path, False
        start, saved = Path(os.path.expanduser(named)), newest.get("run", {})
        began_there = set(self.spellings(start)) & set(saved.get("origins", []))
        if began_there and not (insists and saved["settings"] != self.settings):
            return path, False
        return start, True

    def resume(
        self,
        named: str | None,
        accept_changes: bool,
        read_named: Callable[[Path], State] | None = None,
    ) -> bool:
        """Go on from this run's newest checkpoint, or else from the named one."""
        path, is_start = world.on_main(lambda: self.choose(named, accept_changes))
        if path is None:
            world.on_main(lambda: self.checkpoints.set_aside([], 0))
            return False
        read = read_named if is_start and read_named else self.checkpoints.read
        checkpoint = read(path)
        check_resumable(path, checkpoint, self.settings, accept_changes or is_start)
        self.restore(path, checkpoint)
        iteration = self.progress.iteration
        if is_start:
            self.origins += self.spellings(path)
            self.progress.ended_early = False
            keep = [*self.files, path.resolve().name] if self.files else []
            world.on_main(lambda: self.checkpoints.set_aside(keep, iteration))
        else:
            world.on_main(lambda: self.checkpoints.mark_latest(path))
        log.info(f"Resumed from {path} at iteration {iteration}.")
        return True

    def begin(self, limit: int | None) -> bool:
        """Whether anything is left to do. `limit` cuts it down to a few iterations."""
        folder, now = self.checkpoints.folder, self.progress
        if now.finished and not self.evaluation_owed:
            self.end()
            return False
        if limit:
            now.last_iteration = min(now.last_iteration, now.iteration + limit)
        world.on_main(lambda: record_source(folder, now.iteration))
        write_status(folder, "running")
        devices = f"{world.size} x {world.device.type}"
        log.info("The model and the loader are ready.")
        log.info(f"Training in {folder} on {devices}, global batch {now.batch}.")
        return True

    def end(self, try_resuming: bool = False) -> None:
        finished = self.progress.finished and not self.evaluation_owed
        state = "finished" if finished else "stopped"
        if try_resuming:
            self.resume(None, accept_changes=False)
        write_status(self.checkpoints.folder, state)
        log.info(f"The run has {state} at iteration {self.progress.iteration}.")


def saved_buffers(model: nn.Module) -> dict[str, Tensor]:
    state = model.state_dict()
    return {name: buffer for name, buffer in model.named_buffers() if name in state}


@dataclass
class Weights:
    """The model's state. Each rank also has buffers, such as BatchNorm's, of its own."""

    model: nn.Module

    def save(self) -> State:
        named = self.model.named_parameters()
        bad = [name for name, p in named if p.requires_grad and not p.isfinite().all()]
        if bad := max(world.gather(bad)):
            raise RunError(f"Not saving: an update has made {bad[0]} non-finite.")
        ranks = gather_on_main(to_cpu(saved_buffers(self.model)))
        differing = [
            {k: v for k, v in own.items() if not torch.equal(v, ranks[0][k])}
            for own in ranks
        ]
        return {"state_dict": self.model.state_dict(), "rank_buffers": differing}

    def restore(self, checkpoint: State) -> None:
        state, ranks = checkpoint["state_dict"], checkpoint.get("rank_buffers") or [{}]
        state.update(ranks[world.rank % len(ranks)])
        try:
            self.model.load_state_dict(state)
        except RuntimeError as error:
            raise Refusal(f"The checkpoint does not fit this model. {error}") from None


@dataclass
class OptimizerState:
    """Restores by parameter name, and leaves rates and grouping to this script."""

    model: nn.Module
    optimizer: Optimizer

    def names(self) -> list[str | None]:
        names = {id(p): name for name, p in self.model.named_parameters()}
        return [names.get(id(p)) for p in parameters_of(self.optimizer)]

    def save(self) -> State:
        labels = {"type": type(self.optimizer).__name__, "names": self.names()}
        return {"optimizer": self.optimizer.state_dict() | labels}

    def restore(self, checkpoint: State) -> None:
        saved, state = checkpoint.get("optimizer", {}), self.optimizer.state_dict()
        if saved.get("type") != type(self.optimizer).__name__:
            log.warning(f"{type(self.optimizer).__name__} starts with a fresh state.")
            return
        places = {name or index: index for index, name in enumerate(saved["names"])}
        for index, name in enumerate(self.names()):
            if (place := places.get(name or index)) in saved["state"]:
                state["state"][index] = saved["state"][place]
        self.optimizer.load_state_dict(state)


def bare_weights(model: nn.Module, checkpoint: State) -> State:
    """The weights in `checkpoint`, without the prefixes of DDP and torch.compile."""
    own, weights = model.state_dict(), {}
    found = checkpoint.get("state_dict", checkpoint.get("model"))
    for name, value in (found if isinstance(found, dict) else checkpoint).items():
        while name not in own and name.startswith(("module.", "_orig_mod.")):
            name = name.partition(".")[2]
        weights[name] = value
    return weights


def load_weights(
    model: nn.Module, checkpoint: State, path: str, strict: bool = False
) -> None:
    own, weights = model.state_dict(), bare_weights(model, checkpoint)
    if own and not own.keys() & weights.keys():
        first = list(weights)[:3]
        raise Refusal(f"No weight in {path} fits the model; it starts with {first}.")
    misfits = "".join(
        f"\n  {k}: {list(v.shape)} in the file, {list(own[k].shape)} in the model"
        for k, v in weights.items()
        if isinstance(own.get(k), Tensor) and v.shape != own[k].shape
    )
    if misfits:
        remedy = "" if strict else "; `load_from.skip` leaves weights out"
        raise Refusal(f"Shapes differ in {path}{remedy}:{misfits}")
    missing, unexpected = model.load_state_dict(weights, strict=False)
    if missing and strict:
        raise Refusal(f"{path} lacks the weights {missing}.")
    report = log.warning if missing or unexpected else log.info
    report(f"Loaded {path}. Missing keys: {missing}. Unexpected keys: {unexpected}.")


if __name__ == "__main__":
    main()
