# /// script
# requires-python = ">=3.10"
# dependencies = ["numpy", "onnx", "onnxruntime", "onnxscript", "pillow>=10.1", "safetensors", "timm", "torch>=2.14", "torchvision", "tqdm"]
# ///
"""Train timm_recipe.

    python train.py
    torchrun --nproc-per-node N train.py

Stop it at any time: the same command continues from the newest checkpoint.
Launch it by its path, from the folder that your imports and data paths start at.
Rendered from timm_recipe.yaml. To keep edits of this file, use `specgen render --merge`.
"""

import argparse
import ast
import atexit
import copy
import csv
import difflib
import faulthandler
import hashlib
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
import socket
import subprocess
import sys
import threading
import time
import traceback
import warnings
import weakref
import zlib
from bisect import bisect_right
from collections import Counter, OrderedDict, UserDict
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
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, fields, is_dataclass
from datetime import timedelta
from functools import cache, partial
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp
from typing import Any

import torch

if tuple(map(int, torch.__version__.split(".")[:2])) < (2, 14):
    sys.exit("This script needs torch 2.14. The spec's `torch` sets an older one.")

import numpy as np
from PIL import Image, ImageDraw, ImageFont
from timm import create_model
from timm.data import Mixup, create_transform
from timm.optim import create_optimizer_v2
from timm.scheduler import CosineLRScheduler
from torch import Tensor, nn
from torch import distributed as dist
from torch.nn.functional import cross_entropy, embedding
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils.parametrizations import _SpectralNorm
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.optim import Optimizer
from torch.serialization import add_safe_globals, clear_safe_globals, get_safe_globals
from torch.utils.data import (
    ConcatDataset,
    DataLoader,
    IterableDataset,
    Subset,
    default_collate,
)
from torchvision.datasets import ImageFolder
from tqdm import tqdm

sys.path.insert(0, os.getcwd())  # Import from the launch folder, as `python -m` does.


BATCH_SIZE = 32
DROP_LAST = True
WORKERS = 0  # changes no result

EVAL_SAVE_IMAGES = 8  # changes no result
LOG_EVERY_ITERS = 50  # changes no result
EMA_MOMENTUM = 0.02
EMA_WARM_UP = 0


def truth(text: str) -> bool:
    if text.lower() not in ("true", "1", "yes", "false", "0", "no"):
        raise argparse.ArgumentTypeError(f"expected true or false, not {text!r}")
    return text.lower() in ("true", "1", "yes")


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(usage="%(prog)s [options]", allow_abbrev=False)
    add = parser.add_argument
    add("--data-root", type=str, default="data/cells", help="%(default)s")
    add("--epochs", type=int, default=4, help="%(default)s")
    add("--num-classes", type=int, default=3, help="%(default)s")
    add("--size", type=int, default=64, help="%(default)s")
    add("--pretrained", type=truth, nargs="?", const=True, default=True, metavar="BOOL")
    add("--no-pretrained", dest="pretrained", action="store_false")
    add("--work-dir", default="work_dirs/timm_recipe", help="folder of the run")
    add("--seed", type=int, default=0, help="everything random follows from it")
    add("--device", default="auto", choices=["auto", "cpu", "cuda", "mps"])
    add(
        "--resume-from",
        metavar="CHECKPOINT",
        help="resume from here, even after a change",
    )
    add("--fresh", action="store_true", help="move the old run aside, and start over")
    add("--load-from", metavar="WEIGHTS", help="initial weights")
    add("--smoke", action="store_true", help="a short trial in a temporary folder")
    add("--overfit", type=int, metavar="N", help="learn N batches by heart")
    add("--no-validate", action="store_true", help="train without evaluating")
    add("--test", metavar="CHECKPOINT", help="score these weights, and train nothing")
    add(
        "--export", metavar="CHECKPOINT", help="export these weights, and train nothing"
    )
    return parser


args = make_parser().parse_args([])  # the defaults, until `read_flags`


def build_model() -> nn.Module:
    return create_model(
        model_name="resnet18.a1_in1k",
        num_classes=args.num_classes,
        pretrained=args.pretrained,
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


@cache
def build_batch_transform() -> Any:
    transform = Mixup(
        cutmix_alpha=1.0,
        label_smoothing=0.1,
        mixup_alpha=0.2,
        num_classes=args.num_classes,
    )
    return to_device(transform, world.device)


def create_optimizer(parameters: Any) -> Any:
    return create_optimizer_v2(
        parameters,
        layer_decay=0.8,
        lr=0.002,
        opt="adamw",
        weight_decay=0.05,
    )


def build_scheduler(optimizer: Optimizer) -> Any:
    return CosineLRScheduler(optimizer, t_initial=args.epochs)


def build_optimizer(model: nn.Module) -> Optimizer:
    optimizer = create_optimizer(model)
    drop_applied_scales(optimizer)
    return optimizer


def train(folder: "WorkFolder") -> nn.Module:
    model = seeded(build_model).to(world.device)
    require_wide_parameters(model)
    optimizer = build_optimizer(model)
    parallel = distribute(model)  # DDP, under torchrun
    seeded(build_batch_transform)

    train_set = seeded(build_train_set)
    val_set = None if args.no_validate else seeded(build_val_set)
    if val_set is not None:
        require_classes(classes_of(train_set), val_set, "data.val")
        require_held_out(val_set, "data.val", seeded, lambda: train_set)
    progress = Progress(
        count_samples(train_set),
        BATCH_SIZE * world.size,
        epochs=args.epochs,
        drop_last=DROP_LAST,
        is_trial=args.smoke,
    )
    reader = Reader(train_set, default_collate)
    order = partial(sample_order, progress.samples)
    loader = TrainLoader(reader, progress, order, args.seed, WORKERS)
    val_loader = None if args.no_validate else held_out_loader(val_set)

    ema = MovingAverageWithBuffers(
        model, lambda updates: warmed_rate(EMA_MOMENTUM, EMA_WARM_UP, updates)
    )
    scheduler = Scheduler(build_scheduler, optimizer)
    history = History(folder, optimizer, progress)
    # What a checkpoint holds. Each entry has `state_dict` and `load_state_dict`.
    state = {
        "state_dict": AveragedWeights(ema),
        "optimizer": OptimizerState(model, optimizer),
        "progress": progress,
        "history": history,
        "schedulers": SchedulerStates([scheduler]),
        "ema": ema,
    }
    experiment = describe_experiment(folder, train_set, val_set)
    files = CheckpointFiles(folder)
    meta = class_meta(train_set)
    checkpoints = Checkpoints(state, model, files, experiment, meta)
    if not checkpoints.resume(args.resume_from):
        load_initial_weights(model)
        ema.restart()
    if args.overfit is not None:
        overfitting = Overfitting(reader, args.overfit, history, args.seed)
        loader = overfitting.loader(progress)
        val_loader = held_out_loader(overfitting)
        checkpoints.is_off = True

    record_run(folder, vars(args), progress, experiment)
    if progress.is_complete:
        announce_end(folder, progress, experiment)
        return ema.averaged_model()
    announce_start(folder, progress)
    history.open()
    log_parameters(model, optimizer)
    warn_of_untrained(model, optimizer)
    warn_if_start_remains(ema, progress.max_iters)

    def validate() -> None:
        if args.no_validate:
            progress.awaits_evaluation = False
            return
        with checkpoints.evaluating():
            with ema.applied():
                metrics = evaluate(model, val_loader)
            history.log_evaluation(with_values(metrics))

    first_steps = FirstSteps(model)
    model.train()
    if progress.awaits_evaluation:
        validate()
        checkpoints.save()
    while not (progress.finished or stop.agreed):
        batches = train_batches(loader, progress, args.seed, history.waits)
        for inputs, targets in batches:
            inputs, targets = build_batch_transform()(inputs, targets)
            scheduler.reach(progress.epoch)
            losses = {"loss": cross_entropy(parallel(inputs), targets)}
            losses["loss"].backward()
            optimizer.step()
            optimizer.zero_grad()
            ema.update()

            history.record_step(with_void_as_zero(losses, targets))
            progress.advance()
            first_steps.count(progress.finished)
            if progress.inner_iter % LOG_EVERY_ITERS == 0 or progress.finished:
                history.log_losses()
            stop.vote(progress.iteration)  # Has a signal asked the run to stop?
        if progress.between_epochs or progress.finished:
            validate()
        checkpoints.save()

    if args.smoke:
        checkpoints.resume(None)  # Does the checkpoint load?
    if args.overfit is not None:
        overfitting.report()
    announce_end(folder, progress, experiment)
    return ema.averaged_model()


def predict(model: Any, batch: Any) -> tuple[Any, Any]:
    inputs, targets = batch
    return model(inputs), targets


def evaluate(
    model: nn.Module, loader: Any, spool: "Spool | None" = None
) -> dict[str, float]:
    dataset = loader.dataset
    hits = []
    pairs = ClassPairs(-100)
    worst = Worst(EVAL_SAVE_IMAGES, partial(judge_class, ignored=-100), dataset)
    pictures = args.work_dir / ("images" if args.test else "eval_visuals")
    with evaluation_mode(model):
        for indices, batch in loader:
            predictions, targets = predict(model, batch)
            hits += top1_hits(predictions, targets)
            pairs.add(predictions, targets)
            worst.add(indices, batch[0], predictions, targets)
            if spool:
                with spool.batch() as kept:
                    for index, prediction in zip(indices, predictions, strict=True):
                        kept[index] = class_record(index, prediction)
    worst.write(pictures)
    confused = pairs.total()
    metrics = {"top1": float(np.mean(np.concatenate(world.gather(hits))))}
    metrics |= on_main(
        lambda: score_confusion(confused, classes_of(dataset), args.work_dir, [-100])
    )
    return metrics


def test(folder: "WorkFolder") -> nn.Module:
    model = seeded(build_model).to(world.device)
    checkpoint = load_weights(model, args.test, strict=True)
    on_main(lambda: record_start(folder, vars(args)))
    folder.write_status("running")
    dataset = seeded(build_val_set)
    trained_classes = checkpoint.get("meta", {}).get("CLASSES") or []
    require_classes(trained_classes, dataset, "the test's data")
    warn_of_edits(Modules(["."]), checkpoint)
    loader = held_out_loader(dataset)
    on_main(lambda: remove_earlier_outputs(folder.path, are_numbered=False))
    spool = Spool(folder.path)
    metrics = with_values(evaluate(model, loader, spool))
    tested = {"checkpoint": os.path.abspath(args.test), "data": "data.val"}
    folder.write_json(
        "tested.json", tested | {"samples": loader.samples, "command": folder.command}
    )
    folder.write_json("metrics.json", metrics)
    log.info(f"test {describe(headline(metrics))}  (written to {folder.path})")
    spool.write()
    folder.write_status("finished")
    return model


def export(folder: "WorkFolder") -> nn.Module:
    model = seeded(build_model).to(world.device)
    checkpoint = load_weights(model, args.export, strict=True)
    warn_of_edits(Modules(["."]), checkpoint)
    on_main(lambda: record_start(folder, vars(args)))
    folder.write_status("running")
    classes = checkpoint.get("meta", {}).get("CLASSES", [])

    def rebuild() -> nn.Module:
        """As another user would: what is random is not what it was in the run."""
        reseed(args.seed, "another user")
        other = build_model().to(world.device)
        return other

    batch = first_batch(seeded(build_val_set), default_collate)
    example = Example(model, predict, batch, rebuild)
    formats = {"safetensors": export_safetensors, "onnx": export_onnx}
    target = folder.path.with_name("export")  # It holds no record of the run.
    gaps = on_main(lambda: write_export(example, formats, target))
    description = {"checkpoint": os.path.abspath(args.export), "classes": classes}
    folder.write_json("../export/exported.json", description | {"differences": gaps})
    log.info(f"The export is in {target}.")
    folder.write_status("finished")
    return model


def read_flags(argv: Sequence[str]) -> None:
    parser = make_parser()
    given = parser.parse_args(argv)
    if given.test and given.export:
        parser.error("--test and --export exclude each other")
    if given.export or given.test:
        adopt_flags(
            parser,
            given,
            given.export or given.test,
            [
                "work_dir",
                "device",
                "resume_from",
                "fresh",
                "smoke",
                "test",
                "no_validate",
                "export",
                "overfit",
                "load_from",
            ],
        )
    vars(args).update(vars(parser.parse_args(argv)))
    if args.fresh and (args.resume_from or args.export or args.test):
        parser.error("--fresh starts a new run, so it takes no checkpoint")
    if args.overfit is not None and (
        args.smoke or args.resume_from or args.export or args.test
    ):
        parser.error("--overfit is a trial of its own, from the initial weights")
    if args.fresh and args.load_from and is_run_file(args.load_from, args.work_dir):
        parser.error(
            "--fresh would move the initial weights aside. Copy them elsewhere"
        )
    if not (args.epochs >= 1):
        parser.error("--epochs must be at least 1")
    if not 0 <= args.seed < 2**32:
        parser.error("--seed must be from 0 to 4294967295")
    if args.export and args.device == "auto":
        args.device = "cpu"  # A graph stays on the device that it was traced on.


def main(argv: Sequence[Any] | None = None) -> nn.Module:
    """Takes the flags as a list, and gives the model."""
    if argv is not None and Path(__file__).read_bytes() != SOURCE:
        sys.exit(f"{__file__} has changed since it was imported. Reload it.")
    flags = sys.argv[1:] if argv is None else list(map(str, argv))
    read_flags(flags)
    stop.agreed = False
    build_batch_transform.cache_clear()
    choose_device(args.device)
    with ExitStack() as cleanup:
        join_processes(timeout=600, wait_timeout=7200)
        cleanup.push(leave_processes)
        if argv is not None or is_interactive():  # Otherwise they end with the process.
            cleanup.callback(close_loaders)
        if args.smoke or args.overfit is not None:
            args.work_dir = cleanup.enter_context(scratch_folder())
        model = run_job(cleanup, sys.argv if argv is None else [__file__, *flags])
    if stop.agreed and argv is not None:  # The caller must not take it for trained.
        raise KeyboardInterrupt(
            "The run has saved and stopped. The same call continues."
        )
    return model.eval()


def run_job(cleanup: ExitStack, command: list[str]) -> nn.Module:
    args.work_dir = Path(args.work_dir).expanduser()
    if args.export:
        job = export
        args.work_dir /= "export_logs"
    elif args.test:
        job = test
        args.work_dir /= "test"
    else:
        job = train
    secrets = Secrets(vars(args))
    with open_work_folder(
        args.work_dir, f"{job.__name__}.log", secrets, args.fresh
    ) as folder:
        folder.command = command
        if job is train:
            folder.cleanup.enter_context(stop.listening())  # A signal saves and stops.
            log_evaluations_to(folder.path / "eval.log")
        return job(folder)


# --- How this experiment uses the support code ---


def seeded(build: Callable[[], Any]) -> Any:
    """Build the same thing on every rank, whatever was built before it."""
    seed_everything(args.seed)
    return build()


def sample_order(samples: int, epoch: int) -> Any:
    return np.random.RandomState([args.seed, epoch]).permutation(samples)


def held_out_loader(dataset: Any) -> Any:
    reader = HeldOutReader(dataset, default_collate)
    return HeldOutLoader(reader, BATCH_SIZE, args.seed, WORKERS, is_trial=args.smoke)


def load_weights(model: nn.Module, path: str, strict: bool) -> Any:
    checkpoint = read_foreign_checkpoint(path)
    require_all_weights(checkpoint, path)
    weights = bare_weights(model, checkpoint)
    fill_model(model, weights, path, strict)
    return checkpoint


def load_initial_weights(model: nn.Module) -> None:
    if args.load_from:
        load_weights(model, args.load_from, strict=False)


def describe_experiment(
    folder: "WorkFolder", train_set: Any, val_set: Any
) -> "Experiment":
    """A run continues by itself only while all of this is the same."""
    settings = {
        "seed": args.seed,
        "samples in data.train": count_samples(train_set),
        "data.batch_size": BATCH_SIZE,
        "data.batch_transform": call_in(build_batch_transform),
        "data.collate": "stack",
        "data.drop_last": DROP_LAST,
        "data.shuffle": True,
        "data.train": call_in(build_train_set),
        "data.val": call_in(build_val_set),
        "epochs": args.epochs,
        "forward": "supervised",
        "lr_schedule": call_in(build_scheduler),
        "lr_schedule.every": "epochs",
        "model": call_in(build_model),
        "optimizer": call_in(create_optimizer),
        "vars.data_root": args.data_root,
        "vars.epochs": args.epochs,
        "vars.num_classes": args.num_classes,
        "vars.pretrained": args.pretrained,
        "vars.size": args.size,
    }
    options: dict[str, Any] = {
        "eval.type": ["accuracy", "confusion"],
        "hooks.1.buffers": True,
        "hooks.1.type": "ema",
        "hooks.ema.momentum": EMA_MOMENTUM,
        "hooks.ema.warm_up": EMA_WARM_UP,
        "optimizer._target_": "timm.optim.create_optimizer_v2",
    }
    datasets = describe_datasets(train_set, val_set)
    harmless = [
        "work_dir",
        "device",
        "resume_from",
        "fresh",
        "smoke",
        "test",
        "no_validate",
        "export",
        "overfit",
    ]
    flags = {k: v for k, v in vars(args).items() if k not in harmless}
    return Experiment(folder, settings, options, datasets, flags, Modules(["."]))


# Support code, from here to the end.


# --- Small helpers ---


def to_device(value: Any, device: torch.device) -> Any:
    """Move the tensors in any nesting of lists, tuples, mappings and dataclasses."""
    is_dense = type(value) is Tensor and value.layout == torch.strided
    if device.type == "cuda" and is_dense and value.is_cpu and value.is_contiguous():
        value = value.pin_memory()  # or the copy would block
    if isinstance(value, (Tensor, nn.Module)):
        return value.to(device, non_blocking=device.type == "cuda")
    # The `to` of Hugging Face's batches, which are UserDicts, would block.
    has_own_way = callable(getattr(type(value), "to", None))  # such as a PackedSequence
    if has_own_way and not isinstance(value, UserDict):
        value = copy.copy(value)
        moved = value.to(device)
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
SOURCE = Path(__file__).read_bytes()  # as it was when this run started
log = logging.getLogger("train")


class World:
    """The processes of this run, and the device of this one."""

    rank = 0
    size = 1
    device = torch.device("cpu")
    group: Any = None  # It works on the CPU, and waits longer than a step would.

    def gather(self, value: Any) -> list[Any]:
        """Every rank's `value`, on every rank."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, self.group)
        return values


world = World()


def on_main(action: Callable[[], Any]) -> Any:
    """Run `action` on rank 0. Every rank gets its result, or stops with its error."""
    if world.size == 1:
        return action()
    outcome = None
    if world.rank == 0:
        try:
            outcome = action()
        except Exception as error:
            log.exception("Rank 0 failed:")
            outcome = SystemExit(repr(error))
        except BaseException as stop:  # noqa: BLE001 - The other ranks are waiting.
            outcome = stop
    outcome = world.gather(outcome)[0]
    if isinstance(outcome, BaseException):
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


def of_this_rank(by_rank: list[Any]) -> Any:
    """The list may have been saved by another number of processes."""
    return by_rank[world.rank % len(by_rank)]


Meeting = tuple[dist.Store, int, int]  # with this process's rank, and their number


def choose_device(wish: str, gpus: Sequence[int] = (), mps: bool = True) -> None:
    """`gpus` has the ids of the GPUs to use, where that is not all of them."""
    found = "cuda" if torch.cuda.is_available() else "cpu"
    if mps and torch.backends.mps.is_available():
        found = "mps"
    world.device = torch.device(found if wish == "auto" else wish)
    if world.device.type not in ("cpu", found):
        sys.exit(f"No {wish} device was found. Try --device cpu.")
    if world.device.type == "cuda":
        count = torch.cuda.device_count()
        ids = gpus or range(count)
        index = int(os.getenv("LOCAL_RANK", "0"))
        if index >= len(ids) or max(ids) >= count:
            sys.exit(f"Too few GPUs for process {index}. Try --device cpu.")
        torch.cuda.set_device(ids[index])


def meet_on_one_node(timeout: timedelta) -> Meeting:
    store, rank, size = next(dist.rendezvous("env://", timeout=timeout))
    # A group must not find the addresses of a dead one, or of an earlier call's.
    attempt = os.getenv("TORCHELASTIC_RESTART_COUNT", "")
    call = store.add(f"{attempt} calls of {rank}", 1)
    return dist.PrefixStore(f"{attempt} {call}", store), rank, size


def join_processes(
    timeout: float,
    wait_timeout: float,
    backend: str = "",
    meet: Callable[[timedelta], Meeting] = meet_on_one_node,
) -> None:
    """A step may take `timeout` seconds; a start, a score or a save `wait_timeout`."""
    if "RANK" not in os.environ:
        return
    if world.device.type == "mps":
        sys.exit("mps serves one process: drop torchrun, or give --device cpu.")
    patience = timedelta(seconds=wait_timeout)
    store, world.rank, world.size = meet(patience)
    dist.init_process_group(
        backend or ("nccl" if world.device.type == "cuda" else "gloo"),
        timeout=timedelta(seconds=timeout),
        world_size=world.size,
        rank=world.rank,
        store=store,
    )
    world.group = dist.new_group(backend="gloo", timeout=patience)


def leave_processes(error_type: object = None, *_: object) -> None:
    """After an error the other ranks may never come, and the process ends anyway."""
    if dist.is_initialized() and (world.size == 1 or not error_type):
        world.gather(None)
        time.sleep(0.05)  # torch 2.4 deadlocks if gloo is still tidying up.
        dist.destroy_process_group()
        world.group = None  # Its threads must end before Python does.


def ceil_divide(count: int, size: int) -> int:
    """Exact for any count, as a division of floats is not."""
    return (count + size - 1) // size


class Progress:
    """How far the run has come. Data order, schedules and seeds follow from this."""

    def __init__(
        self,
        samples: int,
        batch: int,
        epochs: int = 0,
        iterations: int = 0,
        drop_last: bool = False,
        is_trial: bool = False,
    ) -> None:
        self.samples = samples  # in an epoch
        self.batch = batch  # samples in a step of all ranks
        # No batch starts at this sample or later.
        self.end = samples - batch + 1 if drop_last else samples
        if self.end <= 0:
            sys.exit(f"data.train has {samples} samples: too few for a batch.")
        sizes = world.gather(samples)
        if len(set(sizes)) > 1:
            sys.exit(f"The ranks' data.train differ in length: {sizes}.")
        self.iters_per_epoch = ceil_divide(self.end, batch)
        self.epochs = epochs  # 0 in a run that counts iterations
        self.max_iters = iterations or epochs * self.iters_per_epoch
        self.allowed = 3 if is_trial else sys.maxsize  # further iterations

        self.iteration = 0  # those that are done
        self.epoch = 0
        self.sample = 0  # within the epoch
        self.ended_early = False
        self.awaits_evaluation = False  # One is due, and has not ended.
        self.scores: dict[str, tuple[float, ...]] = {}  # that a schedule watches
        self.advance(0)

    def advance(self, steps: int = 1) -> None:
        self.iteration += steps
        self.allowed -= steps
        self.sample += steps * self.batch
        if self.sample >= self.end:
            self.epoch += 1
            self.sample = 0
        self.between_epochs = self.sample == 0
        left_in_epoch = ceil_divide(self.end - self.sample, self.batch)
        self.inner_iter = self.iters_per_epoch - left_in_epoch
        next_batch = min(self.batch, self.samples - self.sample)
        self.share = ceil_divide(next_batch, world.size)  # of each rank
        self.elapsed = self.iteration
        if self.epochs:  # This follows the data when a resume changes the batch size.
            self.elapsed = self.epoch * self.iters_per_epoch + self.inner_iter
        self.iters_left = min(self.max_iters - self.elapsed, self.allowed)
        self.finished = self.iters_left <= 0 or self.ended_early

    def end_early(self) -> None:
        self.ended_early = True
        self.finished = True

    @property
    def is_complete(self) -> bool:
        return self.finished and not self.awaits_evaluation

    def state_dict(self) -> State:
        names = ["iteration", "epoch", "sample", "batch", "ended_early"]
        if self.scores:
            names.append("scores")
        return {name: getattr(self, name) for name in names}

    def load_state_dict(self, state: State) -> None:
        if state["batch"] != self.batch:
            change = f"changes from {state['batch']} to {self.batch}"
            log.warning(f"WARNING: The global batch {change}.")
        self.iteration = state["iteration"]
        self.epoch = state["epoch"]
        self.sample = state["sample"]
        self.ended_early = state.get("ended_early", False)
        self.scores = state.get("scores", {})
        self.advance(0)


def seed_everything(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def reseed(*position: int | str) -> None:
    """Make what is drawn next depend on `position` alone, so no state needs saving."""
    seed = zlib.crc32(repr(position).encode())
    random.seed(seed)
    np.random.seed(seed ^ 1)  # NumPy and torch would draw the same bits from one seed.
    torch.default_generator.manual_seed(seed)  # far quicker than torch.manual_seed
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed_all(seed)
    elif world.device.type == "mps":
        torch.mps.manual_seed(seed)


def is_interactive() -> bool:
    """Whether this is a notebook's kernel or a prompt, which outlives the run."""
    return hasattr(sys, "ps1")


def kill_workers() -> None:
    """They ignore the SIGTERM with which Python would end them."""
    for worker in multiprocessing.active_children():
        worker.kill()


class Stop:
    """A signal only sets a flag, so that the loop can save before it ends."""

    signals = (signal.SIGTERM, signal.SIGINT, getattr(signal, "SIGUSR1", signal.SIGINT))
    signalled = False  # on this rank
    agreed = False  # by all ranks
    launcher = 0  # the process id of torchrun

    @contextmanager
    def listening(self) -> Iterator[None]:
        self.signalled = self.agreed = False
        self.next_vote = self.voted_at = 0  # iterations
        self.vote_time = -math.inf
        self.launcher = os.getppid() if "TORCHELASTIC_RUN_ID" in os.environ else 0
        # Python writes each signal's number into this socket, even if a step is stuck.
        receiver, sender = socket.socketpair()
        sender.setblocking(False)
        threading.Thread(target=self.watch, args=[receiver], daemon=True).start()
        earlier_socket = signal.set_wakeup_fd(sender.fileno())
        handlers = {number: signal.getsignal(number) for number in self.signals}
        for number in self.signals:
            signal.signal(number, self.notice_signal)
        try:
            yield
        finally:
            self.signalled = False
            for number, handler in handlers.items():
                signal.signal(number, handler)
            signal.set_wakeup_fd(earlier_socket)
            sender.shutdown(socket.SHUT_WR)
            sender.close()

    def notice_signal(self, number: int, _: object) -> None:
        if self.signalled and number == signal.SIGINT and is_interactive():
            raise KeyboardInterrupt
        self.signalled = True

    def watch(self, receiver: socket.socket) -> None:
        """Answer the first signal at once, and end the process at a second Ctrl-C."""
        first_at = None
        with receiver:
            while received := receiver.recv(1):
                number = received[0]
                if first_at is None and number in self.signals:
                    first_at = time.monotonic()
                    log.warning(
                        "The run will save and stop. Ctrl-C now ends it unsaved."
                    )
                elif is_interactive():
                    continue
                # torchrun passes one Ctrl-C on twice, within a moment.
                elif number == signal.SIGINT and time.monotonic() > (first_at or 0) + 1:
                    faulthandler.dump_traceback(2)
                    kill_workers()
                    os._exit(128 + signal.SIGINT)

    def notice_orphaning(self) -> None:
        """torchrun dies of a signal that it does not forward, such as SIGUSR1."""
        if self.launcher and os.getppid() != self.launcher:
            self.signalled = True

    def vote(self, iteration: int) -> None:
        """The ranks compare flags about once a second, since each step would be slow."""
        is_urgent = self.signalled and world.size == 1
        if iteration < self.next_vote and not is_urgent:
            return
        self.notice_orphaning()
        now = time.monotonic()
        steps = iteration - self.voted_at
        steps_per_second = int(steps / max(now - self.vote_time, 1e-6))
        stride = min(steps_per_second, 2 * steps)
        signals, strides = zip(*world.gather((self.signalled, stride)), strict=True)
        self.agreed = any(signals)
        self.next_vote = iteration + strides[0]
        self.voted_at = iteration
        self.vote_time = now


stop = Stop()


# --- Schedules ---


def warmed_rate(momentum: float, warm_up: int, updates: int) -> float:
    return min(momentum, (1 + updates) / max(warm_up + updates, 1))


class Scheduler:
    """Steps a scheduler of torch or timm until it stands where the run does."""

    def __init__(self, build: Callable[[Optimizer], Any], optimizer: Optimizer) -> None:
        built = build(optimizer)
        self.inner = built[0] if isinstance(built, tuple) else built  # timm's factory
        if "Plateau" in type(self.inner).__name__:
            sys.exit("This scheduler needs a metric: use `policy: plateau` instead.")
        self.is_timms = hasattr(self.inner, "step_update")
        self.optimizer = optimizer
        self.steps = 0
        # After a resume, torch has not seen the update that came before.
        warnings.filterwarnings("ignore", "Detected call of `lr_scheduler.step")
        self.take_rates()

    def take_rates(self) -> None:
        """torch's schedulers go on from these, so they are kept as it gave them."""
        self.rates = [group["lr"] for group in self.optimizer.param_groups]
        if not self.is_timms:  # timm has applied `lr_scale`.
            for group in self.optimizer.param_groups:
                group["lr"] = group["lr"] * group.get("lr_scale", 1)

    def reach(self, steps: int) -> None:
        while self.steps < steps:
            self.steps += 1
            for group, rate in zip(self.optimizer.param_groups, self.rates):
                group["lr"] = rate
            if self.is_timms:  # Its `t_in_epochs` decides which of the two acts.
                self.inner.step(self.steps)
                self.inner.step_update(self.steps)
            else:
                self.inner.step()
            self.take_rates()


# --- Datasets ---


def classes_of(dataset: Any, target_key: str = "") -> list[str]:
    """The class names of a dataset, or of the first one that it wraps."""
    found = [getattr(dataset, "classes", None), getattr(dataset, "CLASSES", None)]
    if isinstance(description := getattr(dataset, "metainfo", None), Mapping):
        found.append(description.get("classes"))  # mmengine's
    numbers = getattr(getattr(dataset, "reader", None), "class_to_idx", None)  # timm's
    if isinstance(numbers, dict) and sorted(numbers.values()) == [*range(len(numbers))]:
        found.append(sorted(numbers, key=numbers.__getitem__))
    columns = getattr(dataset, "features", None)  # Hugging Face's
    if isinstance(columns, dict):
        chosen = [columns[target_key]] if target_key in columns else columns.values()
        listed = [column.names for column in chosen if hasattr(column, "names")]
        if len(listed) == 1:
            found += listed
    for names in found:
        if isinstance(names, (list, tuple, np.ndarray)):
            return [str(name) for name in names]
    wrapped = getattr(dataset, "datasets", [getattr(dataset, "dataset", None)])
    if isinstance(wrapped, list) and wrapped and wrapped[0] is not None:
        return classes_of(wrapped[0], target_key)
    return []


def class_meta(dataset: Any, target_key: str = "") -> dict[str, Any]:
    """What a checkpoint's `meta` says of the classes."""
    classes = classes_of(dataset, target_key)
    return {"CLASSES": classes} if classes else {}


# --- Checks and records, which change no result ---


def require_classes(
    classes: Sequence[str],
    dataset: Any,
    key: str,
    names_of: Callable[[Any], list[str]] = classes_of,
) -> None:
    """An image folder that lacks one class, for one, numbers the others differently."""
    if isinstance(dataset, ConcatDataset):
        for part in dataset.datasets:
            require_classes(classes, part, key, names_of)
    elif type(dataset) is Subset and not hasattr(dataset, "classes"):
        require_classes(classes, dataset.dataset, key, names_of)
    elif getattr(dataset, "target_transform", None) is None:  # It may renumber them.
        for trained, own in zip(classes, names_of(dataset), strict=False):
            if str(trained) != own:
                found = (
                    f"In {key}, {own!r} has the label that training gives {trained!r}"
                )
                sys.exit(f"{found}. Give both the same classes, in the same order.")


def content_of(sample: Any) -> bytes:
    """Of its tensors, arrays and images."""
    if isinstance(sample, Mapping):
        sample = list(sample.values())
    if isinstance(sample, (list, tuple)):
        return b"".join(map(content_of, sample))
    if isinstance(sample, Tensor):
        sample = sample.detach().cpu().to_dense().double().numpy()
    return sample.tobytes() if hasattr(sample, "tobytes") else b""


def next_random_numbers() -> list[float]:
    return [random.random(), np.random.random(), torch.rand(()).item()]


def require_held_out(
    dataset: Any, key: str, seeded: Callable[..., Any], train_set: Callable[[], Any]
) -> None:
    """It has just been built, with the training set's seed, as `random_split` needs."""
    if next_random_numbers() == seeded(next_random_numbers):
        return  # Its builder has drawn nothing.
    both = [dataset, seeded(train_set)]
    if any(isinstance(each, IterableDataset) for each in both):
        return
    first = range(min(8, *map(len, both)))
    own, trained = ([content_of(each[index]) for index in first] for each in both)
    if own == trained and len(set(own)) > 1:
        sys.exit(
            f"{key} draws the samples of data.train. Give it a generator of its own."
        )


def imported_files() -> list[Path]:
    """The sources of the modules that are imported, but for installed ones."""
    modules = list(sys.modules.values())
    names = [str(getattr(each, "__dict__", {}).get("__file__")) for each in modules]
    library = re.compile(r"(site|dist)-packages|/lib/python3")
    own = [name for name in names if name.endswith(".py") and not library.search(name)]
    return [Path(os.path.abspath(name)) for name in own]


def late_imports(name: str, source: bytes) -> Iterator[str]:
    """The files that a module's functions import, which only a worker may ever do."""
    pattern = r"(?m)^[ \t]+(?:from|import) (\.?)(\w[\w.]*)"
    for dot, module in re.findall(pattern, source.decode(errors="replace")):
        package = Path(name).parent if dot else Path()
        yield f"{package.joinpath(*module.split('.')).as_posix()}.py"


def bare_code(source: bytes | str) -> ast.Module:
    """Without comments, docstrings and layout."""
    tree = ast.parse(source)
    definitions = (ast.ClassDef, ast.FunctionDef)
    blocks: list[Any] = [tree]
    while blocks:
        block = blocks.pop()
        if ast.get_docstring(block, clean=False) is not None:
            del block.body[0]
        blocks += [node for node in block.body if isinstance(node, definitions)]
    return tree


def sources_first_seen() -> dict[Path, bytes]:
    """By this process, in which a notebook may import several scripts."""
    sources: dict[Path, bytes] = vars(sys).setdefault("watched_sources", {})
    for path in filter(Path.is_file, imported_files()):
        sources.setdefault(path, path.read_bytes())
    return sources


FIRST_SOURCES = sources_first_seen()


def require_current(path: Path, source: bytes) -> None:
    """A notebook keeps running the code that it has imported."""
    if FIRST_SOURCES.setdefault(path, source) != source:
        sys.exit(f"{path} has changed since it was imported. Restart Python.")


class Modules:
    """Checksums of the modules below `folders` that the run has imported, by path."""

    def __init__(self, folders: Sequence[str]) -> None:
        self.folders = [Path(os.path.abspath(folder)) for folder in folders]
        self.sources: dict[str, bytes] = {}  # as this process has first seen them
        self.of_code: dict[int, int] = {}  # by that of the bytes, since parsing is slow
        self.notice_imports()

    def notice_imports(self) -> None:
        for path in set(imported_files()) - {Path(os.path.abspath(__file__))}:
            if path.name == "train.py" and path.with_name("manifest.json").exists():
                continue  # It is the script of another experiment.
            if folder := next(filter(path.is_relative_to, self.folders), None):
                self.watch(path.relative_to(folder).as_posix())

    def watch(self, name: str) -> None:
        for path in (folder / name for folder in self.folders):
            if name not in self.sources and path.is_file():
                self.sources[name] = path.read_bytes()
                require_current(path, self.sources[name])
                for late in late_imports(name, self.sources[name]):
                    self.watch(late)

    def checksums(self, name: str) -> list[int]:
        source = self.sources.get(name, b"")
        of_bytes = zlib.crc32(source)
        if of_bytes not in self.of_code:
            with suppress(SyntaxError):  # It may never be imported.
                source = ast.unparse(bare_code(source)).encode()
            self.of_code[of_bytes] = zlib.crc32(source)
        return [of_bytes, self.of_code[of_bytes]]

    def changed_since(self, saved: dict[str, Any]) -> list[str]:
        self.of_code.update(saved.values())
        for name in saved:  # The run may import some of them only later.
            self.watch(name)
        changed = [name for name in saved if self.checksums(name)[1] != saved[name][1]]
        return changed if self.folders else []

    def state_dict(self) -> dict[str, list[int]]:
        self.notice_imports()
        return {name: self.checksums(name) for name in sorted(self.sources)}


def warn_of_edits(modules: Modules, checkpoint: dict[str, Any]) -> None:
    run = checkpoint.get("run") if "flags" in checkpoint else {}  # or another tool's
    saved = (checkpoint if run is None else run).get("modules", {})
    if changed := modules.changed_since(saved):
        warn_once(f"{changed} have changed since the checkpoint's run.")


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


HIDDEN = "***"
URL_PASSWORD = re.compile(
    r"(://[^/\s:@]*:(?!\d*/)|https?://(?=[\w-]{20,}@))([^\s'\"@]+(?:@[^/\s'\"@]*)*)@"
)


def without_passwords(value: Any) -> Any:
    """In any nesting of lists and dicts, the password of each URL is hidden."""
    if isinstance(value, dict):
        return {key: without_passwords(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(without_passwords, value))
    if isinstance(value, (str, os.PathLike)):
        return URL_PASSWORD.sub(rf"\1{HIDDEN}@", str(value))
    return value


def usable_flags(
    parser: argparse.ArgumentParser, given: argparse.Namespace, saved: dict[str, Any]
) -> dict[str, Any]:
    """A run's flags, but for those that it has saved without their secrets."""
    for name, value in saved.items():
        default = parser.get_default(name)
        pattern = ".*".join(map(re.escape, str(value).split(HIDDEN)))
        is_unknown = HIDDEN in str(value) and not re.fullmatch(pattern, str(default))
        if is_unknown and getattr(given, name, None) == default:
            parser.error(f"The run had {name} {value}. Give it with its secret.")
    return {name: value for name, value in saved.items() if HIDDEN not in str(value)}


class Secrets:
    """The values of credentials, of environment variables, and of passwords in URLs."""

    def __init__(
        self,
        flags: Mapping[str, Any],
        credentials: Sequence[str] = (),
        variables: Sequence[str] = (),
    ) -> None:
        self.credentials = credentials
        values = [flags[name] for name in credentials]
        values += [os.getenv(name) for name in variables]
        values += [match[2] for match in URL_PASSWORD.finditer(str(dict(flags)))]
        self.values = sorted(map(str, filter(None, values)), key=len, reverse=True)

    def public(self, flags: Mapping[str, Any]) -> dict[str, Any]:
        named = flags.items()
        return {k: self.hidden(v) for k, v in named if k not in self.credentials}

    def hidden(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {key: self.hidden(item) for key, item in value.items()}
        if type(value) in (list, tuple):
            return type(value)(map(self.hidden, value))
        if isinstance(value, bytes):
            text = self.hidden(value.decode(errors="surrogateescape"))
            return text.encode(errors="surrogateescape")
        if not isinstance(value, (str, os.PathLike)):
            return value
        text = without_passwords(value)
        for secret in self.values:
            if len(secret) >= 6:
                text = text.replace(secret, HIDDEN)
            else:  # Within other text, one so short would be there by chance.
                text = re.sub(rf"(^|=){re.escape(secret)}$", rf"\1{HIDDEN}", text)
        return text


# --- Data ---


def count_samples(dataset: Any) -> int:
    if isinstance(dataset, IterableDataset):
        sys.exit(
            f"{type(dataset).__name__} is a stream: say who shares it out, in "
            "`data.split`. It takes no `sampler` and no `group_by`."
        )
    return len(dataset)


@cache
def loads_batches(kind: Any) -> bool:
    """A subclass that overrides `__getitem__` alone must not be skipped."""
    for owner in kind.__mro__:
        if vars(owner).keys() & {"__getitem__", "__getitems__"}:
            return bool(vars(owner).get("__getitems__"))
    return False


@dataclass
class Reader:
    """Turns a job, a seed and some indices, into the same batch in any process."""

    dataset: Any
    collate: Callable[[Any], Any]
    seed_dataset: Callable[..., None] | None = None  # for generators of its own
    takes_batches: bool = False  # whether `collate` takes all that `__getitems__` gives

    def load(self, seed: str, indices: Sequence[int]) -> Any:
        reseed(seed)
        if loads_batches(self.dataset.__class__):
            samples = self.dataset.__getitems__(list(indices))
            is_listed = isinstance(samples, list) and len(samples) == len(indices)
            if is_listed or self.takes_batches:
                return samples
            reseed(seed)  # That was a ready batch, and `collate` takes samples.
        samples = []
        for index in indices:
            try:
                samples.append(self.dataset[index])
            except Exception as error:
                source = f"sample {index} of {type(self.dataset).__name__}"
                raise RuntimeError(f"Cannot load {source}: {error!r}") from error
        return samples

    def samples(self, seed: str, indices: Sequence[int]) -> Any:
        if self.seed_dataset:
            self.seed_dataset(self.dataset, seed)
        return self.load(seed, indices)

    def __getitem__(self, job: Any) -> Any:
        seed, indices, _epoch = job
        return self.collate(self.samples(seed, indices))


open_loaders = weakref.WeakSet[Any]()


def ignore_stop_signals(_worker: int) -> None:
    for number in stop.signals:
        signal.signal(number, signal.SIG_IGN)


def as_it_is(batch: Any) -> Any:
    return batch


def make_loader(reader: Any, jobs: Any, workers: int, persistent: bool = False) -> Any:
    """It gives `reader[job]` for each of the jobs."""
    return DataLoader(
        reader,
        batch_size=None,
        sampler=jobs,
        num_workers=workers,
        collate_fn=as_it_is,
        pin_memory=world.device.type == "cuda",
        worker_init_fn=ignore_stop_signals,
        generator=torch.Generator(),
        persistent_workers=persistent and workers > 0,
    )


def end_workers() -> None:
    if hasattr(signal, "SIGCHLD"):  # torch would report their deaths as errors.
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    kill_workers()


@contextmanager
def signals_blocked() -> Iterator[None]:
    """New workers inherit the block, which covers them until they ignore signals."""
    if not hasattr(signal, "pthread_sigmask"):
        yield
        return
    before = signal.pthread_sigmask(signal.SIG_BLOCK, stop.signals)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def start_loading(loader: Any) -> Any:
    """An iterator over its batches."""
    if loader.num_workers == 0:  # The loader would only add its own cost.
        return (loader.dataset[job] for job in loader.sampler)
    if world.size > 1:
        time.sleep(0.005)  # Before Python 3.12, a fork can hang while gloo is busy.
    atexit.register(end_workers)
    with signals_blocked():
        loaded = iter(loader)
    open_loaders.add(loaded)
    return loaded


def close_loaders() -> None:
    """A traceback or a cycle would keep them, and so their workers, after `main`."""
    for loaded in list(open_loaders):
        loaded._shutdown_workers()
    open_loaders.clear()


class HeldOutReader(Reader):
    """Gives a batch together with the places of the samples that are not in it."""

    def __getitem__(self, job: Any) -> tuple[list[int], Any]:
        return [], self.collate(self.samples(*job))


def end_if_signalled() -> None:
    """All ranks give an evaluation up together."""
    if any(world.gather(stop.signalled)):
        stop.agreed = True
        raise InterruptedError


@dataclass
class HeldOutLoader:
    """Gives indices and their batch. The batches are the same for any count of ranks."""

    reader: Reader
    batch_size: int
    seed: int
    workers: int
    persistent: bool = True
    in_lockstep: bool = False  # whether the ranks meet at each batch
    is_trial: bool = False

    def __post_init__(self) -> None:
        self.dataset = self.reader.dataset
        self.samples = count_samples(self.dataset)
        if not self.samples:
            sys.exit("There is nothing to evaluate: the dataset is empty.")
        self.batches = [
            range(start, min(start + self.batch_size, self.samples))
            for start in range(0, self.samples, self.batch_size)
        ]
        if self.is_trial:
            del self.batches[2:]
        self.loader = make_loader(self.reader, [], self.workers, self.persistent)
        self.loaded_ahead: Iterator[Any] | None = None

    def __iter__(self) -> Iterator[Any]:
        return self.read(self.batches)

    def __len__(self) -> int:
        return len(self.batches[world.rank :: world.size])

    def load(self, jobs: list[Any]) -> Iterator[Any]:
        loaded = self.loaded_ahead
        self.loaded_ahead = None
        if loaded is None or jobs != self.loader.sampler:
            self.loader.sampler[:] = jobs  # A loader's sampler cannot be replaced.
            loaded = start_loading(self.loader)
        return loaded

    def read(self, batches: list[range]) -> Iterator[Any]:
        own = batches[world.rank :: world.size]
        if self.in_lockstep and len(own) * world.size < len(batches):
            own.append(range(0))  # It only keeps the others company, and is not scored.
        jobs = [(f"{self.seed} evaluate {each}", each or batches[0]) for each in own]
        loaded = self.load(jobs)
        for indices in own:
            stop.notice_orphaning()
            if self.in_lockstep:
                end_if_signalled()
            elif stop.signalled:
                break
            missing, batch = next(loaded)
            reseed(self.seed, "predict", indices.start)
            present = [i for place, i in enumerate(indices) if place not in missing]
            if batch is not None:
                yield present, to_device(batch, world.device)
            elif self.in_lockstep:
                raise ValueError(f"No sample of {indices} is left; all ranks need one.")
        end_if_signalled()
        if self.loader.persistent_workers:  # They begin on the next evaluation.
            self.loaded_ahead = start_loading(self.loader)


@dataclass
class Jobs:
    """A seed, this rank's indices and the epoch, for each batch to come."""

    progress: Progress
    order: Callable[[int], Any]  # of an epoch's samples
    seed: int
    spans_epochs: bool

    def __iter__(self) -> Iterator[Any]:
        ahead = copy.copy(self.progress)
        yield from self.rest_of_epoch(ahead)
        while self.spans_epochs and not ahead.finished:
            yield from self.rest_of_epoch(ahead)

    def rest_of_epoch(self, ahead: Progress) -> Iterator[Any]:
        epoch = ahead.epoch
        order = self.order(epoch)
        while ahead.epoch == epoch and not ahead.finished:
            first = ahead.sample + world.rank * ahead.share
            # The order wraps round, so that no rank's last batch is short.
            indices = order.take(np.arange(first, first + ahead.share), mode="wrap")
            seed = f"{self.seed} load {ahead.iteration} {world.rank}"
            yield seed, indices.tolist(), epoch
            ahead.advance()


class TrainLoader:
    """Iterating gives this rank's batches, from the position of `progress` on."""

    def __init__(
        self,
        reader: Reader,
        progress: Progress,
        order: Callable[[int], Any],
        seed: int,
        workers: int,
        persistent: bool = True,
        spans_epochs: bool = True,
    ) -> None:
        """With `spans_epochs`, workers load on through evaluations and saves."""
        self.jobs = Jobs(progress, order, seed, spans_epochs)
        self.loader = make_loader(reader, self.jobs, workers, persistent)
        self.loaded: Iterator[Any] | None = None

    def __iter__(self) -> Iterator[Any]:
        if self.loaded is None or not self.jobs.spans_epochs:
            self.loaded = start_loading(self.loader)
        return self.loaded

    def stand_in(self) -> Any:
        """For a batch that `collate` has emptied, the next in the order that it has not."""
        progress = self.jobs.progress
        order = np.roll(self.jobs.order(progress.epoch), -progress.sample)
        seed = f"{self.jobs.seed} stand in {progress.iteration} {world.rank}"
        for start in range(0, len(order), progress.share):
            indices = order[start : start + progress.share].tolist()
            batch = self.loader.dataset[seed, indices, progress.epoch]
            if batch is not None:
                warn_once("`data.collate` has emptied a batch. A later one stands in.")
                return batch
        return None


def train_batches(
    loader: Any, progress: Progress, seed: int, waits: list[float]
) -> Iterator[Any]:
    """The rest of the epoch, unless the run ends. `waits` gets each wait for a batch."""
    epoch = progress.epoch
    asked = time.perf_counter()
    loaded = iter(loader)
    while progress.epoch == epoch and not (progress.finished or stop.agreed):
        batch = next(loaded)
        if batch is None and isinstance(loader, TrainLoader):
            batch = loader.stand_in()
        if batch is None:
            raise ValueError("`data.collate` has left no sample to train on.")
        waits.append(time.perf_counter() - asked)
        reseed(seed, progress.iteration, world.rank)  # So a resume draws alike.
        yield to_device(batch, world.device)
        asked = time.perf_counter()


# --- Losses, parameters and wrappers ---


def buffers_of(model: nn.Module) -> dict[str, Tensor]:
    """A copy of those that a checkpoint holds, such as BatchNorm's statistics."""
    saved = model.state_dict()
    named = model.named_buffers(remove_duplicate=False)
    return {
        k: v.clone() for k, v in named if k in saved and not nn.parameter.is_lazy(v)
    }


def set_buffers(model: nn.Module, values: dict[str, Tensor]) -> None:
    for name, value in values.items():
        buffer = model.get_buffer(name)
        if buffer.shape == value.shape:
            buffer.detach().copy_(value)
        else:  # such as a table that grows with the inputs
            buffer.data = value.to(buffer.device, copy=True)


@contextmanager
def left_as_it_was(model: nn.Module) -> Iterator[None]:
    """Restores modes and buffers: a quantizer, for one, learns in eval mode too."""
    modes = {module: module.training for module in model.modules()}
    buffers = buffers_of(model)
    try:
        yield
    finally:
        model.train(modes[model])
        for module, is_training in modes.items():
            module.training = is_training
        set_buffers(model, buffers)


def are_labels(targets: Any) -> bool:
    return isinstance(targets, Tensor) and not targets.is_floating_point()


def zero_if_void(loss: Tensor, targets: Any, ignored: Any = -100) -> Tensor:
    """A copy for the log. A mean over no label is 0 / 0, though its gradient is 0."""
    if not are_labels(targets):
        return loss.detach().clone()
    return loss.detach().masked_fill((targets.long() == ignored).all(), 0)


def with_void_as_zero(losses: dict[str, Any], targets: Any, ignored: Any = -100) -> Any:
    return losses | {
        name: zero_if_void(value, targets, ignored)
        for name, value in losses.items()
        if "loss" in name and isinstance(value, Tensor)
    }


def parameters_by_name(model: nn.Module) -> dict[str, nn.Parameter]:
    """A shared parameter is there under each of its names."""
    return dict(model.named_parameters(remove_duplicate=False))


def lerp_each(starts: list[Tensor], ends: list[Tensor], weight: float) -> None:
    torch._foreach_lerp_(starts, ends, weight)


def trainable(model: nn.Module) -> list[nn.Parameter]:
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


def drop_applied_scales(optimizer: Optimizer) -> None:
    """`lr_scale` counts once, and OpenMMLab's groups have it in their learning rate already."""
    for group in optimizer.param_groups:
        if "lr_scale" in group:
            scaled = optimizer.defaults["lr"] * group["lr_scale"]
            if group["lr_scale"] != 1 and math.isclose(group["lr"], scaled):
                del group["lr_scale"]


def no_loss(model: nn.Module, parameters: Iterable[Tensor]) -> Any:
    """0, as a function of `parameters`. A sparse embedding gets a sparse gradient."""
    tables = (nn.Embedding, nn.EmbeddingBag)
    sparse = {m.weight for m in model.modules() if isinstance(m, tables) and m.sparse}
    total: Any = 0
    for parameter in parameters:
        if parameter in sparse:
            first_row = parameter.new_zeros(1, dtype=torch.long)
            parameter = embedding(first_row, parameter, sparse=True)
        total = total + 0 * parameter.sum()
    return total


def spectral_norms(model: nn.Module) -> Iterator[tuple[str, str, str, int]]:
    """The names of each one's weight and two vectors, and the axis of its outputs."""
    for name, module in model.named_modules():
        if isinstance(module, _SpectralNorm) and hasattr(module, "_u"):
            weight = f"{name.rpartition('.')[0]}.original"
            yield weight, f"{name}._u", f"{name}._v", module.dim
        for hook in module._forward_pre_hooks.values():
            if isinstance(hook, SpectralNorm):
                stem = f"{name}.{hook.name}".lstrip(".")
                yield f"{stem}_orig", f"{stem}_u", f"{stem}_v", hook.dim


def vector_names(model: nn.Module) -> list[str]:
    return [name for _, *names, _ in spectral_norms(model) for name in names]


@torch.no_grad()
def fitted_vectors(model: nn.Module, weights: Mapping[str, Any]) -> dict[str, Tensor]:
    """Those buffers for other `weights`, by power iteration from the model's own."""
    vectors: dict[str, Tensor] = {}
    for weight, left_name, right_name, axis in spectral_norms(model):
        if weight in weights:
            left = model.get_buffer(left_name)
            matrix = weights[weight].to(left.dtype).movedim(axis, 0).flatten(1)
            for _ in range(50):
                right = nn.functional.normalize(matrix.T @ left, dim=0)
                left = nn.functional.normalize(matrix @ right, dim=0)
            vectors |= {left_name: left, right_name: right}
    return vectors


# --- The training step ---


def require_wide_parameters(model: nn.Module) -> None:
    for name, parameter in model.named_parameters():
        if parameter.requires_grad and parameter.dtype in (
            torch.float16,
            torch.bfloat16,
        ):
            sys.exit(
                f"{name} is {parameter.dtype}, in which small updates are rounded away. "
                "Build the model with `dtype` float32, or set `half_parameters: true`."
            )


class FirstSteps:
    """Looks once, after a few steps, at what training does to the model."""

    def __init__(self, model: nn.Module, sees_gradients: bool = True) -> None:
        self.model = model
        self.norms_in_eval = {
            name: module
            for name, module in model.named_modules()
            if getattr(module, "track_running_stats", False) and not module.training
        }
        self.without_gradient = {
            name: parameter.register_hook(lambda _, name=name: self.notice(name))
            for name, parameter in model.named_parameters()
            if sees_gradients and parameter.requires_grad
            if not nn.parameter.is_lazy(parameter)
        }
        self.steps = 0

    def notice(self, name: str) -> None:
        self.without_gradient.pop(name).remove()

    def count(self, is_last: bool) -> None:
        self.steps += 1
        if self.steps == 1:
            self.require_frozen_statistics()
        if self.steps == 100 or (is_last and self.steps < 100):
            self.warn_of_missing_gradients()

    def require_frozen_statistics(self) -> None:
        for name, norm in self.norms_in_eval.items():
            parent = self.model.get_submodule(name.rpartition(".")[0])
            owner = norm if list(norm.parameters()) else parent
            if norm.training and list(owner.parameters()) and not trainable(owner):
                sys.exit(
                    f"{name} was built frozen and in eval mode, but training moves its "
                    "statistics. Name it in `freeze`, or build it in train mode."
                )

    def warn_of_missing_gradients(self) -> None:
        named = dict(self.model.named_parameters())
        names = [
            n for n in self.without_gradient if n in named and named[n].requires_grad
        ]
        if names:
            warn_once(
                f"{len(names)} parameters, such as {names[0]}, have had no gradient in "
                f"{self.steps} iterations, so they do not train."
            )


Optimizers = Optimizer | dict[str, Optimizer]  # one, or one for each sub-module


def groups_of(optimizer: Optimizers) -> list[State]:
    if isinstance(optimizer, dict):
        return [group for each in optimizer.values() for group in each.param_groups]
    return optimizer.param_groups


def rates_of(optimizer: Optimizers) -> State:
    """The first group's learning rate and momentum; by name for several optimizers."""
    if isinstance(optimizer, dict):
        each = {name: rates_of(own) for name, own in optimizer.items()}
        return {key: {n: each[n][key] for n in each} for key in ("lr", "momentum")}
    group = optimizer.param_groups[0]
    momentum = group.get("momentum", group.get("betas", [None])[0])
    return {"lr": group.get("lr"), "momentum": momentum}


def log_parameters(
    model: nn.Module, optimizer: Optimizers, thaws: bool = False
) -> None:
    """With `thaws`, a group's size includes the parameters that train later."""

    def count(parameters: Any) -> str:
        return f"{sum(parameter.size().numel() for parameter in parameters):,}"

    log.info(
        f"Training {count(trainable(model))} of {count(model.parameters())} parameters."
    )
    for group in groups_of(optimizer):
        size = count(p for p in group["params"] if p.requires_grad or thaws)
        base = group.get("initial_lr", group.get("lr")) or 0
        lr = base * group.get("lr_scale", 1)
        decay = group.get("weight_decay") or 0
        log.info(
            f"Training a group of {size} at lr {lr:.4g}, weight decay {decay:.4g}."
        )


def warn_of_untrained(model: nn.Module, optimizer: Optimizers) -> None:
    held = {id(p) for group in groups_of(optimizer) for p in group["params"]}
    named = model.named_parameters()
    left = [name for name, p in named if p.requires_grad and id(p) not in held]
    if modules := list(dict.fromkeys(name.partition(".")[0] for name in left)):
        warn_once(f"No optimizer trains {modules}. Give them one, or `freeze` them.")


def distribute(
    model: nn.Module,
    broadcast_buffers: bool = False,
    find_unused_parameters: bool = False,
) -> nn.Module:
    """Give every rank the weights of rank 0, and average gradients from here on."""
    if world.size == 1:
        return model
    world.gather(None)  # Slow starters are awaited under the longer timeout.
    on_cpu = world.device.type == "cpu"
    is_exact = on_cpu or torch.are_deterministic_algorithms_enabled()
    # A gradient that lies in DDP's bucket saves memory, but is divided with other rounding.
    parallel = DistributedDataParallel(
        model,
        find_unused_parameters=find_unused_parameters,
        gradient_as_bucket_view=not is_exact,
    )
    parallel.broadcast_buffers = broadcast_buffers  # after their first copy
    vars(parallel)["trained"] = [p.requires_grad for p in model.parameters()]
    if world.size > 2 and is_exact:
        # DDP regroups gradients after its first pass, which reorders sums of three or
        # more. A throwaway pass makes a resumed run add up as an unbroken one does.
        empty_pass(parallel, trainable(model))
        model.zero_grad()
    return parallel


def empty_pass(parallel: Any, parameters: list[nn.Parameter]) -> None:
    """A pass that adds 0 to the gradients of `parameters`, and needs no batch."""
    model = parallel.module
    parallel.module = nn.Module()
    parallel.module.forward = lambda _: no_loss(model, parameters)
    parallel.require_forward_param_sync = False  # It broadcasts no buffers either.
    parallel(None).backward()
    parallel.module = model


# --- Weight files ---


def load_safely(file: Any, device: Any = "cpu", mmap: bool = False) -> Any:
    return torch.load(file, device, weights_only=True, mmap=mmap)


def refused_name(error: BaseException) -> str:
    """The class or function that a safe load would not call."""
    found = re.search(r"GLOBAL (\S+)", str(error))
    return found[1] if found else ""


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


def load_beside_objects(file: Any, mmap: bool = False) -> Any:
    """Each class that a safe load refuses gets a harmless stand-in, one per attempt."""
    allowed = list(get_safe_globals())
    replaced = set()
    try:
        while True:
            try:
                content = load_safely(file, mmap=mmap)
                if not isinstance(content, Ignored):
                    return content
                break  # The file is one object, such as a whole model.
            except pickle.UnpicklingError as error:
                name = refused_name(error)
                if not name or name in replaced:
                    break
                replaced.add(name)
                add_safe_globals([stand_in(name)])
    finally:
        clear_safe_globals()
        add_safe_globals(allowed)
    return load_safely(file)  # Its refusal names the first object.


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


# --- The work folder and its logs ---


def write_file(path: Path, write: Callable[[Any], object]) -> None:
    """The file takes its name only once all of it is on the disk."""
    unfinished = path.with_name(f".unfinished{world.rank}{path.suffix}.tmp")
    try:
        with unfinished.open("wb") as file:
            write(file)
            file.flush()
            os.fsync(file.fileno())
        unfinished.replace(path)
    except OSError as error:
        sys.exit(f"Cannot write {path}: {error}")
    except RuntimeError as error:  # torch wraps the disk's error.
        sys.exit(f"Cannot write {path}: {error.__context__ or error}")
    finally:
        unfinished.unlink(missing_ok=True)


def write_bytes(path: Path, content: bytes) -> None:
    write_file(path, lambda file: file.write(content))


class Console(logging.Handler):
    """Writes above the progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        with suppress(OSError):  # A closed terminal must not cost the last save.
            tqdm.write(self.format(record))
            sys.stdout.flush()


class Discreet(logging.Formatter):
    """Hides secrets, in tracebacks too."""

    def __init__(self, secrets: Secrets) -> None:
        super().__init__("%(asctime)s %(message)s", "%F %T")
        self.secrets = secrets

    def format(self, record: logging.LogRecord) -> str:
        return str(self.secrets.hidden(super().format(record)))


@contextmanager
def logging_to(path: Path, secrets: Secrets, level: str) -> Iterator[None]:
    handlers = [Console(), logging.FileHandler(path, "a", "utf-8", delay=True)]
    for handler in handlers:
        handler.setFormatter(Discreet(secrets))
        handler.setLevel(level)
        log.addHandler(handler)
    log.setLevel("ERROR" if world.rank else "INFO")
    log.propagate = False
    try:
        yield
    finally:
        for each in list(log.handlers):
            log.removeHandler(each)
            with suppress(OSError):  # A full disk has been named already.
                each.close()
        log.setLevel(logging.NOTSET)
        log.propagate = True
        warn_once.cache_clear()


def log_evaluations_to(path: Path) -> None:
    """A further log, of the tables of scores and the lines that start with "val"."""

    def is_of_evaluation(record: logging.LogRecord) -> bool:
        return record.name != log.name or record.getMessage().startswith("val ")

    handler = logging.FileHandler(path, "a", "utf-8", delay=True)
    handler.addFilter(is_of_evaluation)
    log.addHandler(handler)


def describe(values: State) -> str:
    def show(value: Any) -> str:
        if isinstance(value, dict):
            return f"({describe(value)})"
        return f"{value:.4g}" if isinstance(value, float) else str(value)

    return "  ".join(f"{k} {show(v)}" for k, v in values.items() if v is not None)


def headline(metrics: State) -> State:
    """Names with a `/` are cells of a table."""
    return {name: value for name, value in metrics.items() if "/" not in name}


RUN_FILES = re.compile(
    r"(latest|best|(epoch|iter)_\d+)\.(pth|dcp)|(train|eval)\.log|train\.log\.json"
    r"|train(\.until_.*)?\.py|(metrics|status|modules)\.json|runs\.jsonl|uncommitted_.*"
    r"|confusion\.(csv|png)|(eval_)?visuals|val_sets|profile|tensorboard|\w+_run_id"
)
RUN_FOLDERS = {
    "test": "test.log",
    "export": "exported.json",
    "export_logs": "export.log",
}


def is_run_file(file: str, folder: str) -> bool:
    path = Path(file).expanduser()
    is_there = path.parent.resolve() == Path(folder).expanduser().resolve()
    return is_there and bool(RUN_FILES.fullmatch(path.name))


@contextmanager
def scratch_folder(parent: str | None = None) -> Iterator[Path]:
    """The same one on all ranks."""
    with TemporaryDirectory(prefix="trial_", dir=parent) as scratch:
        yield Path(world.gather(scratch)[0])


class WorkFolder:
    """A folder that this job alone writes into."""

    def __init__(self, path: Path, secrets: Secrets) -> None:
        self.path = path
        self.secrets = secrets
        self.command = sys.argv
        self.cleanup = ExitStack()  # for what must be closed when the job ends
        self.lock_file: int | None = None  # Rank 0 has it.
        self.warnings: list[str] = []  # from before the log was open

    def lock(self) -> None:
        """The system frees the lock when the process dies, and workers never hold it."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            file = os.open(self.path / ".lock", os.O_RDWR | os.O_CREAT, 0o666)
        except OSError as error:
            sys.exit(f"Cannot lock the work folder {self.path}: {error}")
        self.cleanup.callback(os.close, file)
        try:
            os.lockf(file, os.F_TLOCK, 0)
        except (BlockingIOError, PermissionError):
            holder = os.read(file, 200).decode().strip()
            sys.exit(f"A running job is using {self.path}: {holder}. Give --work-dir.")
        except (AttributeError, OSError):
            advice = "Start no second job in it."
            self.warnings.append(f"WARNING: {self.path} has no locks. {advice}")
        self.lock_file = file
        holder = f"process {os.getpid()} on {platform.node()}"
        with suppress(OSError):  # A full disk is named where it matters.
            os.write(file, holder.ljust(200).encode())

    def is_lost(self) -> bool:
        """Whether the folder has been deleted or moved, so that another job may have it."""
        if self.lock_file is None:
            return False
        try:
            return not os.path.samestat(
                os.fstat(self.lock_file), os.stat(self.path / ".lock")
            )
        except OSError:
            return True

    def own(self, name: str = "") -> Path:
        """The path of a file that is about to be written."""
        if self.is_lost():
            sys.exit(f"{self.path} was deleted or moved while this job ran. It stops.")
        return self.path / name

    def write_json(self, name: str, value: Any) -> None:
        text = f"{json.dumps(self.secrets.hidden(value), default=float)}\n"
        on_main(lambda: write_bytes(self.own(name), text.encode()))

    def write_status(self, state: str) -> None:
        self.write_json("status.json", {"state": state})

    def make_room(self) -> Path:
        """A new folder for files that would otherwise be lost."""
        return Path(mkdtemp(prefix="replaced_", dir=self.path))

    def move_run_aside(self) -> None:
        """A launcher that restarts the job repeats its flags, and --fresh with them."""
        restarts = ("TORCHELASTIC_RESTART_COUNT", "SLURM_RESTART_COUNT")
        if any(os.getenv(name, "0") != "0" for name in restarts):
            return
        found = [path for path in self.path.iterdir() if RUN_FILES.fullmatch(path.name)]
        for name, mark in RUN_FOLDERS.items():
            if (self.path / name / mark).exists() or (
                self.path / name / "metrics.json"
            ).exists():
                found.append(self.path / name)
        paths = [path for path in found if path.resolve() != Path(__file__).resolve()]
        if paths:
            aside = self.make_room()
            for path in sorted(paths):
                path.rename(aside / path.name)
            self.warnings.append(f"The old run is now in {aside}.")


def is_on_all_ranks(error: BaseException) -> bool:
    """Where this script gives up with a message, all its ranks do."""
    place = traceback.extract_tb(error.__traceback__)[-1]
    return isinstance(error, SystemExit) and place.filename == __file__


def record_failure(folder: WorkFolder, error: BaseException) -> None:
    if not is_on_all_ranks(error):
        log.error(f"Rank {world.rank} failed:", exc_info=error)
    elif world.rank == 0:
        log.error(f"Error: {error}")
    if "find_unused_parameters" in str(error):
        remedy = "set `dist.find_unused_parameters: true` in the spec, or `freeze`"
        log.error(f"Some parameters got no gradient: {remedy} them.")
    status = folder.path / "status.json"
    with suppress(OSError):
        # A refusal to start leaves the status of the run that the folder holds.
        has_ended = status.exists() and "running" not in status.read_text()
        if not (has_ended and is_on_all_ranks(error)):
            # It is written over in place: the disk may be full, and a kill must not empty it.
            status.touch()
            with status.open("r+") as file:
                print('{"state": "failed"}'.ljust(24), file=file)


@contextmanager
def open_work_folder(
    path: Path,
    log_name: str,
    secrets: Secrets,
    fresh: bool = False,
    level: str = "INFO",
) -> Iterator[WorkFolder]:
    """Lock the folder, and record there how the block ends."""
    folder = WorkFolder(path, secrets)
    with folder.cleanup:
        on_main(folder.lock)
        if fresh:
            on_main(folder.move_run_aside)
        folder.cleanup.enter_context(logging_to(path / log_name, secrets, level))
        for warning in folder.warnings:
            log.warning(warning)
        try:
            yield folder
        except BaseException as error:
            if folder.is_lost():
                raise
            record_failure(folder, error)
            is_told = isinstance(error, Exception) or is_on_all_ranks(error)
            if is_told and not is_interactive():  # There, a debugger may want it.
                sys.exit(1)
            raise


def append_record(folder: WorkFolder, record: State) -> None:
    path = folder.own("train.log.json")
    try:
        with path.open("a") as file:
            print(json.dumps(record, default=float), file=file)
    except OSError as error:
        sys.exit(f"Cannot write {path}: {error}")


def rewind_logs(folder: WorkFolder, sizes: dict[str, int]) -> None:
    """Cut off the records that came after a checkpoint, since they are about to repeat."""
    records = folder.own("train.log.json")
    paths = [path for path in (records, folder.own("eval.log")) if path.exists()]
    if not sizes and records.exists() and b'{"mode"' in records.read_bytes():
        aside = folder.make_room()  # No checkpoint here leads up to them.
        for path in paths:
            shutil.copy(path, aside)
    for path in paths:
        os.truncate(path, min(sizes.get(path.name, 0), path.stat().st_size))
    if not (records.exists() and records.stat().st_size):
        header = {"torch": str(torch.__version__), "world_size": world.size}
        append_record(folder, header)


def mean_losses(steps: list[Any]) -> dict[str, float]:
    """Over the samples. A model may count those itself, as `num_samples`."""
    totals = Counter[str]()
    counts = Counter[str]()
    for _, _, share, values in steps:
        samples = values.get("num_samples", share)
        for name, value in values.items():
            if name != "num_samples" and samples and math.isfinite(value):
                totals[name] += value * samples
                counts[name] += samples
    return {name: totals[name] / counts[name] for name in totals}


class History:
    """Keeps each step's losses until a line of the log is due, and writes the lines."""

    def __init__(
        self, folder: WorkFolder, optimizer: Optimizers, progress: Progress
    ) -> None:
        self.folder = folder
        self.optimizer = optimizer
        self.progress = progress
        self.unlogged: list[Any] = []  # an iteration, a rank, its samples and losses
        self.waits: list[float] = []  # for their batches, in seconds
        self.rates: State = {}  # of the latest step
        self.sizes: dict[str, int] = {}  # of the logs, at the checkpoint
        self.track: Callable[[State], None] | None = None
        self.observe: Callable[[list[Any]], None] | None = None  # the logged steps

    def open(self) -> None:
        on_main(lambda: rewind_logs(self.folder, self.sizes))
        self.rates = self.rates or rates_of(self.optimizer)
        done = self.progress.iteration
        total = done + self.progress.iters_left
        is_hidden = True if world.rank else None  # None: shown on a terminal alone
        self.bar = tqdm(total=total, initial=done, leave=False, disable=is_hidden)
        self.folder.cleanup.callback(self.bar.close)
        self.logged_at = time.perf_counter()

    def record_step(self, losses: State) -> None:
        """Losses stay on their device until a line is due, so no step waits for them."""
        values = {
            # A loss may share a large storage, or one that a CUDA graph overwrites.
            name: value.detach().clone() if isinstance(value, Tensor) else value
            for name, value in losses.items()
        }
        progress = self.progress
        self.unlogged.append(
            (progress.iteration + 1, world.rank, progress.share, values)
        )
        self.rates = rates_of(self.optimizer)
        self.bar.update()

    def gather_steps(self) -> list[Any]:
        """All ranks' steps since the last line, with their losses as numbers."""
        for *_, values in self.unlogged:
            values.update({name: float(value) for name, value in values.items()})
        ranks, signals = zip(
            *world.gather((self.unlogged, stop.signalled)), strict=True
        )
        if any(signals):
            stop.next_vote = 0
        return sorted(step for own in ranks for step in own)

    def require_finite(self, steps: list[Any]) -> None:
        for iteration, rank, _, values in steps:
            for name, value in values.items():
                if "loss" in name and not math.isfinite(value):
                    place = f"iteration {iteration} on rank {rank}"
                    sys.exit(f"At {place}: {name} is {value}.")

    def log_losses(self, **counts: int) -> None:
        """One line, with the means over the samples and ranks since the last one."""
        steps = self.gather_steps()
        self.require_finite(steps)
        if self.observe:
            self.observe(steps)
        values = self.rates | mean_losses(steps) | counts
        now = time.perf_counter()
        values["time"] = (now - self.logged_at) / len(self.waits)
        values["data_time"] = sum(self.waits) / len(self.waits)
        if world.device.type == "cuda":
            values["memory"] = torch.cuda.max_memory_allocated() // 2**20
        left = tqdm.format_interval(values["time"] * self.progress.iters_left)
        self.write("train", values, f"{describe(values)}  eta {left}")
        self.unlogged.clear()
        self.waits.clear()
        self.logged_at = now

    def log_evaluation(self, metrics: State) -> None:
        self.folder.write_json("metrics.json", metrics)
        self.write("val", metrics, describe(headline(metrics)))

    def write(self, mode: str, values: State, text: str = "") -> None:
        """As in mmcv's logs, `epoch` and `iter` count from 1."""
        progress = self.progress
        has_ended_epoch = progress.between_epochs and progress.iteration > 0
        epoch = progress.epoch if has_ended_epoch else progress.epoch + 1
        inner = progress.iteration
        if progress.epochs and progress.iteration:
            inner = progress.inner_iter or progress.iters_per_epoch
        if world.rank == 0:
            record = {"mode": mode, "epoch": epoch, "iter": inner}
            record |= {"step": progress.iteration, "lr": self.rates["lr"]} | values
            record = {key: value for key, value in record.items() if value is not None}
            append_record(self.folder, record)
            if self.track:
                self.track(record)
        log.info(f"{mode} epoch {epoch}  iter {inner}  {text or describe(values)}")

    def state_dict(self) -> State:
        logs = self.folder.path.glob("*.log*")
        sizes = {path.name: path.stat().st_size for path in logs}
        return {"unlogged": self.gather_steps(), "rates": self.rates, "sizes": sizes}

    def load_state_dict(self, state: State) -> None:
        if world.rank == 0:  # It takes over those of all ranks.
            self.unlogged = state.get("unlogged", [])
        self.rates = state.get("rates", {})
        self.sizes = state.get("sizes", {})


def git(*words: str) -> bytes:
    """Empty without git, or outside a repository."""
    command = ["git", "--no-optional-locks", "--literal-pathspecs", *words]
    try:
        return subprocess.check_output(command, stderr=subprocess.DEVNULL)
    except (OSError, subprocess.CalledProcessError):
        return b""


def keep_diff(folder: WorkFolder) -> str | None:
    """Write what is not committed of the imported code, as `git apply` takes it."""
    root = Path(os.fsdecode(git("rev-parse", "--show-toplevel").strip()))
    names = os.fsdecode(git("diff-index", "--name-only", "-z", "HEAD")).split("\0")
    imported = {path.resolve() for path in [Path(__file__), *imported_files()]}
    changed = [
        str(root / name) for name in names if (root / name).resolve() in imported
    ]
    if not changed:
        return None
    diff = git("diff-index", "--patch", "HEAD", "--", *changed)
    if not diff:
        return None
    name = f"uncommitted_{zlib.crc32(diff):08x}.diff"
    write_bytes(folder.own(name), folder.secrets.hidden(diff))
    return name


def warn_of_other_code(earlier: bytes, start: State) -> None:
    with suppress(ValueError, KeyError, TypeError):  # A damaged record stops no run.
        for key in ("commit", "torch"):
            was = json.loads(earlier)[key]
            if was != start[key]:
                now = f"and continues under {start[key]}"
                log.warning(f"WARNING: The run was under {key} {was}, {now}.")


def record_start(
    folder: WorkFolder,
    flags: State,
    iteration: int = 0,
    finished: bool = False,
    **details: Any,
) -> None:
    """Add a line to runs.jsonl."""
    commit = git("rev-parse", "HEAD").decode().strip() or None
    dirty = commit and bool(git("status", "--porcelain", "--untracked-files=no"))
    start = {
        "command": folder.command,
        "flags": folder.secrets.public(flags),
        "commit": commit,
        "dirty": dirty,
        "diff": keep_diff(folder) if dirty else None,
        "script": f"{zlib.crc32(SOURCE):08x}",
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "host": platform.node(),
        "world_size": world.size,
        "time": time.strftime("%Y-%m-%dT%H:%M:%S%z"),
        "iteration": iteration,
        "finished": finished,
    }
    path = folder.own("runs.jsonl")
    lines = path.read_bytes().splitlines() if path.exists() else []
    if lines and iteration and not finished:
        warn_of_other_code(lines[-1], start)
    record = folder.secrets.hidden(start | details)
    lines.append(json.dumps(record, default=str).encode())
    write_bytes(path, b"\n".join(lines) + b"\n")


def keep_source(folder: WorkFolder, iteration: int) -> None:
    path = folder.own("train.py")
    source = folder.secrets.hidden(SOURCE)
    if path.exists() and path.samefile(__file__):
        return
    if path.exists() and path.read_bytes() != source:
        earlier = path.with_name(f"train.until_iter_{iteration}.py")
        while earlier.exists():
            earlier = earlier.with_suffix(".again.py")
        path.rename(earlier)
        log.warning(f"The script has changed. What {path} held is now {earlier}.")
    write_bytes(path, source)


# --- Checkpoints ---


@cache
def parsed_script() -> ast.Module:
    return bare_code(SOURCE)


def call_in(builder: Callable[..., Any]) -> str:
    """The call that a `build_` function makes, as text with its imports spelled out."""
    paths = {}  # by the name that the script imports
    for node in parsed_script().body:
        if isinstance(node, ast.ImportFrom):
            for alias in node.names:
                paths[alias.asname or alias.name] = f"{node.module}.{alias.name}"
        elif isinstance(node, ast.FunctionDef) and node.name == builder.__name__:
            first_line = node.body[0]
    call = ast.parse(ast.unparse(getattr(first_line, "value", first_line)))
    for name in ast.walk(call):
        if isinstance(name, ast.Name):
            name.id = paths.get(name.id, name.id)
    return ast.unparse(call)


def code_checksum() -> int:
    """Of this script, but for its comments, its layout and what changes no result."""
    lines = SOURCE.splitlines()

    def is_harmless(node: ast.stmt) -> bool:
        own = lines[node.lineno - 1 : node.end_lineno]
        is_marked = any(line.endswith(b"# changes no result") for line in own)
        is_constant = isinstance(node, ast.Assign) and is_marked
        return is_constant or getattr(node, "name", "") == "make_parser"

    statements = [
        ast.unparse(node) for node in parsed_script().body if not is_harmless(node)
    ]
    return zlib.crc32(without_passwords("\n".join(statements)).encode())


def is_as_rendered() -> bool:
    """Whether the manifest beside this script vouches that nobody has edited it."""
    digest = hashlib.sha256(SOURCE.replace(b"\r\n", b"\n")).hexdigest()
    with suppress(OSError, ValueError, LookupError):
        manifest = json.loads(Path(__file__).with_name("manifest.json").read_bytes())
        return bool(manifest["files"]["train.py"] == digest)
    return False


def adopt_flags(
    parser: argparse.ArgumentParser,
    given: argparse.Namespace,
    path: str,
    others: Sequence[str],
) -> None:
    """Make the flags of the run that saved `path` the defaults, but for `others`."""
    file = Path(path).expanduser()
    try:
        checkpoint = load_safely(
            file / "rest.pth" if file.is_dir() else file, mmap=True
        )
        saved = flags_in(checkpoint)
    except Exception:  # noqa: BLE001 - It is no checkpoint of a script, or damaged.
        return
    names = sorted(saved.keys() & vars(given).keys() - set(others))
    flags = usable_flags(parser, given, {name: saved[name] for name in names})
    parser.set_defaults(**flags)
    if flags and os.getenv("RANK", "0") == "0":
        shown = without_passwords(flags)
        print(f"Unless they are given, these flags are the run's: {shown}")


def describe_datasets(train_set: Any, val_set: Any = None) -> State:
    facts: State = {"classes of data.train": classes_of(train_set)}
    if val_set is not None:
        facts["classes of data.val"] = classes_of(val_set)
    if isinstance(val_set, Sized) and not isinstance(val_set, IterableDataset):
        facts["samples in data.val"] = len(val_set)
    return facts


def differences(old: State, new: State, keys: Any) -> dict[str, str]:
    old = without_passwords(old)
    return {
        key: f"{old.get(key)} -> {new.get(key)}"
        for key in sorted(keys)
        if old.get(key) != new.get(key)
    }


class Experiment:
    """All that decides a run's result. A run continues by itself only while it is the same."""

    def __init__(
        self,
        folder: WorkFolder,
        settings: State,
        options: State,
        datasets: State,
        flags: State,
        modules: Modules,
    ) -> None:
        self.folder = folder
        self.settings = without_passwords(settings)
        self.options = without_passwords(options)
        self.datasets = datasets
        self.flags = folder.secrets.hidden(flags)
        self.modules = modules
        self.script = {"checksum": code_checksum(), "is_as_rendered": is_as_rendered()}

    def state_dict(self) -> State:
        return {
            "settings": self.settings,
            "options": self.options,
            "datasets": self.datasets,
            "script": self.script,
            "modules": self.modules.state_dict(),
        }

    def changes_since(self, checkpoint: State) -> dict[str, str]:
        """By key. A checkpoint is held to what it has recorded."""
        run = checkpoint["run"]
        settings = run.get("settings", self.settings)
        keys = self.settings.keys() | {k for k in settings if not k.startswith("vars.")}
        changes = differences(settings, self.settings, keys)
        options = run.get("options", self.options)
        changes |= differences(options, self.options, options | self.options)
        datasets = run.get("datasets", {})  # With --no-validate, one is not built.
        changes |= differences(datasets, self.datasets, datasets.keys() & self.datasets)
        flags = flags_in(checkpoint)
        names = (flags.keys() & self.flags) - {"seed"}
        for name, change in differences(flags, self.flags, names).items():
            changes[name if name == "load_from" else f"vars.{name}"] = change
        for name in self.modules.changed_since(run.get("modules", {})):
            changes[name] = "its code has changed"
        if not changes and self.was_edited_since(run.get("script", self.script)):
            changes["train.py"] = f"its code has changed{self.edits()}"
        return changes

    def was_edited_since(self, script: State) -> bool:
        """Two scripts as `specgen render` wrote them differ in their settings alone."""
        are_renders = script["is_as_rendered"] and self.script["is_as_rendered"]
        return script["checksum"] != self.script["checksum"] and not are_renders

    def edits(self) -> str:
        """The start of a diff from the work folder's copy of the script."""
        copy = self.folder.path / "train.py"
        old = copy.read_bytes() if copy.exists() else SOURCE
        texts = [text.decode(errors="replace").splitlines() for text in (old, SOURCE)]
        lines = list(difflib.unified_diff(texts[0], texts[1], n=0, lineterm=""))
        return "".join(f"\n    {line}" for line in lines[2:60])

    def go_on_from(self, checkpoint: State) -> None:
        """Keep watching what the run has met, and this start has not yet."""
        self.datasets = checkpoint["run"].get("datasets", {}) | self.datasets
        for name in checkpoint["run"].get("modules", {}):
            self.modules.watch(name)


def explain_unreadable(path: str | Path, error: Exception) -> str:
    if unsafe := refused_name(error):
        hint = (
            "Weights beside such objects load with --load-from; a whole model does not."
        )
        return f"Cannot read {path}: loading it would run {unsafe}. {hint}"
    return f"Cannot read {path}: {error!r}"


def read_checkpoint(
    path: str | Path, load: Callable[..., Any] = load_safely, mmap: bool = False
) -> State:
    """With `mmap`, the tensors stay on the disk until they are used."""
    try:
        return dict(load(Path(path).expanduser(), mmap=mmap))
    except Exception as error:  # noqa: BLE001 - A damaged file can raise anything.
        sys.exit(explain_unreadable(path, error))


def read_foreign_checkpoint(path: str | Path, mmap: bool = False) -> State:
    """Also opens a file that holds other objects, such as a run's arguments."""
    return read_checkpoint(path, load_beside_objects, mmap)


def require_all_weights(checkpoint: State, path: str | Path) -> None:
    frozen = checkpoint.get("frozen")
    if isinstance(frozen, dict) and frozen:
        sys.exit(f"{path} lacks {min(frozen)}: set `checkpoint.trainable_only`.")


def explain_misfits(own: State, weights: State, path: str, strict: bool) -> None:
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


def fill_model(model: nn.Module, weights: State, path: str, strict: bool) -> None:
    """Unless `strict`, the model may have weights that the file lacks."""
    own = model.state_dict(keep_vars=True)
    if own and not own.keys() & weights.keys():
        first = list(weights)[:3]
        sys.exit(f"No weight in {path} fits the model; it starts with {first}.")
    try:  # A module may give its buffers their shapes as it loads them.
        missing, unexpected = model.load_state_dict(weights, strict=False)
    except RuntimeError as error:
        explain_misfits(own, weights, path, strict)
        sys.exit(f"{path} does not fit. {error}")
    loaded = {id(own[name]) for name in own.keys() & weights.keys()}
    missing = [name for name in missing if id(own.get(name)) not in loaded]  # or tied
    if missing and (strict or len(unexpected) == len(weights)):
        sys.exit(f"{path} lacks the weights {missing}.")
    report = log.warning if missing or unexpected else log.info
    report(f"Loaded {path}. Missing keys: {missing}. Unexpected keys: {unexpected}.")


def differing_buffers(model: nn.Module) -> list[State]:
    """For each rank, the buffers in which it differs from rank 0."""
    ranks = gather_on_main(to_cpu(buffers_of(model)))
    return [
        {k: v for k, v in own.items() if not v.to_dense().equal(ranks[0][k].to_dense())}
        for own in ranks
    ]


def tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, Mapping):
        yield from tensors_in(list(value.values()))
    elif isinstance(value, (list, tuple)):
        for item in value:
            yield from tensors_in(item)


def parameters_outside(state: State, model: nn.Module) -> list[Tensor]:
    """Those that the optimizer trains, and that are in no module of `state`."""
    modules = [model, *(part for part in state.values() if hasattr(part, "parameters"))]
    held = {id(parameter) for module in modules for parameter in module.parameters()}
    groups = groups_of(state["optimizer"].optimizer)
    trained = [p for group in groups for p in group["params"] if p.requires_grad]
    return [parameter for parameter in trained if id(parameter) not in held]


def require_all_saved(state: State, model: nn.Module) -> None:
    """A resume would reset a trained parameter that no entry of `state` saves."""
    outside = parameters_outside(state, model)
    if not outside:
        return
    others = [
        part for name, part in state.items() if name not in ("state_dict", "optimizer")
    ]
    saved = list(tensors_in([part.state_dict() for part in others]))

    def compare() -> None:
        for parameter in outside:
            value = parameter.detach().cpu()
            alike = [t.cpu().to(value.dtype) for t in saved if t.shape == value.shape]
            if not any(map(value.equal, alike)):
                sys.exit(
                    f"The optimizer trains a parameter of shape {list(value.shape)} that "
                    "no checkpoint would hold. Add its module to `state` in train()."
                )

    on_main(compare)


def matched_by_name(saved: State, names: list[str | None]) -> dict[int, Any]:
    """The saved states of the parameters with these names, under their new numbers."""
    places = {name or index: index for index, name in enumerate(saved["names"])}
    found = {index: places.get(name or index) for index, name in enumerate(names)}
    return {i: saved["state"][old] for i, old in found.items() if old in saved["state"]}


def take_scheduled_values(group: State, saved: State) -> None:
    """They are set before each step, but a resumed run may save before it takes one."""
    if "initial_lr" in saved and saved["initial_lr"] == group.get("lr"):
        group.update(lr=saved["lr"], initial_lr=saved["initial_lr"])
    if "initial_momentum" in saved:
        keys = saved.keys() & {"initial_momentum", "momentum", "betas"}
        group.update({key: saved[key] for key in keys})


def match_layouts(optimizer: Optimizer) -> None:
    """Fused updates assume that a state is laid out in memory as its parameter is."""
    for parameter, state in optimizer.state.items():
        for key, value in state.items():
            is_dense = torch.is_tensor(value) and not value.is_sparse
            if is_dense and value.dim() > 1 and value.shape == parameter.shape:
                state[key] = torch.empty_like(parameter, dtype=value.dtype).copy_(value)


@dataclass
class OptimizerState:
    """Each parameter's state is found by its name. The groups stay this script's."""

    model: nn.Module
    optimizer: Optimizer

    def parameter_names(self) -> list[str | None]:
        known = {
            id(parameter): name for name, parameter in self.model.named_parameters()
        }
        groups = self.optimizer.param_groups
        return [known.get(id(p)) for group in groups for p in group["params"]]

    def state_dict(self) -> State:
        labels = {
            "type": type(self.optimizer).__name__,
            "names": self.parameter_names(),
        }
        return self.optimizer.state_dict() | labels

    def load_state_dict(self, saved: State) -> None:
        kind = type(self.optimizer).__name__
        if saved.get("type") != kind:
            log.warning(f"{kind} starts with a fresh state.")
            return
        own = self.optimizer.state_dict()
        own["state"] |= matched_by_name(saved, self.parameter_names())
        self.optimizer.load_state_dict(own)
        match_layouts(self.optimizer)
        for group, values in zip(
            self.optimizer.param_groups, saved.get("param_groups", [])
        ):
            take_scheduled_values(group, values)


def each_optimizer(saved: State) -> list[State]:
    """The states in a checkpoint's `optimizer`, be it of one or of several."""
    return [saved] if "state" in saved else list(saved.values())


def record_run(
    folder: WorkFolder,
    flags: State,
    progress: Progress,
    experiment: Experiment,
    **details: Any,
) -> None:
    """From the settings, `specgen results` tells in what runs differ."""
    details["settings"] = experiment.settings | experiment.options | experiment.datasets
    details["settings"]["train.py"] = f"{experiment.script['checksum']:08x}"
    details["is_as_rendered"] = experiment.script["is_as_rendered"]
    position = (progress.iteration, progress.finished)
    on_main(lambda: record_start(folder, flags, *position, **details))


def announce_start(folder: WorkFolder, progress: Progress) -> None:
    on_main(lambda: keep_source(folder, progress.iteration))
    folder.write_status("running")
    log.info("The model and the loader are ready.")
    devices = f"{world.size} x {world.device.type}, global batch {progress.batch}"
    log.info(f"Training in {folder.path} on {devices}.")


def announce_end(
    folder: WorkFolder, progress: Progress, experiment: Experiment
) -> None:
    """`specgen sweep` tells from modules.json whether the user's code has changed since."""
    state = "finished" if progress.is_complete else "stopped"
    folder.write_json("modules.json", experiment.modules.state_dict())
    folder.write_status(state)
    log.info(f"The run has {state} at iteration {progress.iteration}.")


def write_checkpoint(path: Path, checkpoint: State) -> None:
    """Refuses what could not be read again, while the run can still be mended."""

    def write(file: Any) -> None:
        torch.save(checkpoint, file)
        file.flush()
        try:
            load_safely(file.name, mmap=True)
        except pickle.UnpicklingError as error:
            unsafe = refused_name(error) or "an object"
            sys.exit(f"{path.name} would not load safely, since it holds {unsafe}.")

    write_file(path, write)


def sync_folder(path: Path) -> None:
    """New names must outlast a power cut too."""
    with suppress(OSError):  # Not every system opens or syncs a folder.
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


class CheckpointFiles:
    """Writes and finds a run's checkpoints. It keeps the newest `keep`, or all for 0."""

    suffix = ".pth"

    def __init__(self, folder: WorkFolder, keep: int = 0) -> None:
        self.folder = folder
        self.keep = max(keep, 0)

    def store(self, name: str, checkpoint: State, is_last: bool) -> None:
        """All ranks call this together."""
        on_main(lambda: self.write(name, to_cpu(checkpoint)))

    def finish(self) -> None:
        """Wait until all that was stored is on the disk, as it is here at once."""

    def write(self, name: str, checkpoint: State) -> None:
        write_checkpoint(self.folder.own(name), checkpoint)
        if name in ("best.pth", "latest.pth"):
            return
        self.link_latest(name)
        sync_folder(self.folder.path)
        for outdated in checkpoint["run"]["files"][: -self.keep]:
            if outdated != "latest.pth":  # A run may have started from that file.
                self.folder.own(outdated).unlink(missing_ok=True)

    def link_latest(self, name: str) -> None:
        latest = self.folder.own("latest.pth")
        link = latest.with_name(".latest.tmp")
        link.unlink(missing_ok=True)
        try:
            link.symlink_to(name)
            link.replace(latest)
        except OSError:  # This file system has no links.
            with latest.with_name(name).open("rb") as source:
                write_file(latest, lambda file: shutil.copyfileobj(source, file))

    def read(self, path: Path) -> State:
        return read_checkpoint(path)

    def adopt(self, checkpoint: State) -> State:
        """Make one that was converted from another format ready to load."""
        return checkpoint

    def peek(self, path: Path) -> State:
        """A checkpoint whose tensors stay on the disk. A damaged one raises."""
        if path.is_dir():
            sys.exit(f"{path} needs `dist: fsdp`. Give another --work-dir.")
        return dict(load_safely(path, mmap=True))

    def checksum(self, path: Path) -> str:
        return f"content {zlib.crc32(np.memmap(path, mode='r').data)}"

    def numbered(self, unit: str) -> list[Path]:
        """Those that are named after epochs or iterations, the newest first."""
        pattern = re.compile(rf"{unit}_\d+\.(pth|dcp)")
        paths = [p for p in self.folder.path.iterdir() if pattern.fullmatch(p.name)]
        return sorted(paths, key=lambda path: -int(path.stem.split("_")[1]))

    def unnumbered(self, *stems: str) -> list[Path]:
        """Those of these checkpoints that are files, and not links."""
        paths = [self.folder.path / f"{stem}.pth" for stem in stems]
        return [path for path in paths if path.is_file() and not path.is_symlink()]

    def iteration_of(self, path: Path) -> int | None:
        """None for a damaged checkpoint."""
        try:
            return int(self.peek(path).get("meta", {}).get("iter", 0))
        except Exception as error:  # noqa: BLE001 - A damaged file can raise anything.
            log.warning(explain_unreadable(path, error))
            return None

    def newest(self) -> Path | None:
        """A damaged checkpoint gives way to the one before it."""
        series = [
            self.numbered("epoch"),
            self.numbered("iter"),
            self.unnumbered("latest"),
        ]
        iterations = {}
        for paths in series:
            for path in paths:
                iteration = self.iteration_of(path)
                if iteration is not None:
                    iterations[path] = iteration
                    break
        if any(series) and not iterations:
            sys.exit(f"No checkpoint in {self.folder.path} can be read.")
        return max(iterations, key=iterations.__getitem__, default=None)

    def set_aside(self, keep: list[str], iteration: int) -> None:
        """Move away what a run that starts at `iteration` would write over."""
        paths = self.numbered("epoch") + self.numbered("iter")
        for path in self.unnumbered("best", "latest"):
            if not keep or (self.iteration_of(path) or 0) > iteration:
                paths.append(path)
        paths = [path for path in paths if path.name not in keep]
        if not paths:
            return
        aside = self.folder.make_room()
        for path in self.folder.path.glob("*.log*"):
            shutil.copy(path, aside)
        for path in paths:
            path.rename(aside / path.name)
        latest = self.folder.path / "latest.pth"
        if latest.is_symlink() and not latest.exists():  # Its file has just been moved.
            latest.unlink()
            if keep:
                self.link_latest(keep[-1])
        log.warning(f"The checkpoints that this run replaces are now in {aside}.")


def by_rank(state: Any) -> list[Any]:
    """A plain script for one process saves its own state, and not a list."""
    return state if isinstance(state, list) else [state]


def plain_optimizer(saved: State, layout: Any) -> State:
    if isinstance(layout, dict):
        return {name: plain_optimizer(own, layout[name]) for name, own in saved.items()}
    kind, *groups = layout
    names = [name for group in groups for name, _ in group]
    return {"state": saved["state"], "type": kind, "names": names}


def plain_average(plain: State) -> State:
    """A plain script's `state_dict` is the average, beside the `trained` model."""
    raw = {
        name: value
        for name, value in plain["trained"].items()
        if torch.is_tensor(value) and not value.is_sparse
        if not value.equal(plain["state_dict"][name])
    }
    return {"raw": raw, "updates": plain["ema"]["updates"]}


def plain_hooks(plain: State) -> State:
    ranks = by_rank(plain["hooks"])
    optimizers = each_optimizer(plain["optimizer"])
    groups = [group for each in optimizers for group in each["param_groups"]]
    return {
        "ranks": [own["states"] for own in ranks],
        "on_device": [own["on_device"] for own in ranks],
        "metrics": ranks[0]["metrics"],
        "initial_rates": [{"initial_lr": group.get("initial_lr")} for group in groups],
        "rates": [{"lr": group["lr"]} for group in groups],
    }


def plain_progress(plain: State, progress: Progress) -> State:
    meta = plain["meta"]
    steps = round(meta.get("part_of_epoch", 0) * progress.iters_per_epoch)
    evaluations = plain.get("evaluations", {}).get("metrics", [])
    names = evaluations[0] if evaluations else []
    return {
        "iteration": meta["iter"],
        "epoch": meta["epoch"],
        "sample": steps * progress.batch,
        "batch": progress.batch,
        "scores": {name: tuple(each[name] for each in evaluations) for name in names},
    }


def from_plain(plain: State, progress: Progress, averages: bool) -> State:
    """The same state, as this script would have saved it."""
    saved = plain | {
        "optimizer": plain_optimizer(plain["optimizer"], plain["layout"]),
        "gradients": by_rank(plain.get("gradients", [])),
        "loss": by_rank(plain.get("loss", {})),
        "progress": plain_progress(plain, progress),
        "history": {},
        "run": {"format": 1},
    }
    if "trained" in plain and averages:
        saved["ema"] = plain_average(plain)
    elif "trained" in plain:
        saved["state_dict"] = plain["trained"]
    if "hooks" in plain:
        saved["hooks"] = plain_hooks(plain)
    return saved


class Checkpoints:
    """Saves and restores each entry of `state`. All ranks call it together.

    An entry has `state_dict` and `load_state_dict`. It starts afresh if it also has
    `is_outdated_by`, and that holds for a key whose value has changed.
    """

    def __init__(
        self,
        state: State,
        model: nn.Module,
        files: CheckpointFiles,
        experiment: Experiment,
        meta: State,
        unit: str = "epoch",
    ) -> None:
        self.state = state
        self.model = model
        self.files = files
        self.experiment = experiment
        self.meta = meta
        self.unit = unit  # what a checkpoint at an epoch's end is named after
        self.progress = state["progress"]
        self.is_off = False  # in a trial that nobody will resume
        self.folder = files.folder.path
        self.names: list[str] = []  # of this run's checkpoints, the oldest first
        self.origins: list[str] = []  # the paths and checksums of where it has started

    def collect(self) -> State:
        checkpoint = {name: part.state_dict() for name, part in self.state.items()}
        checkpoint["rank_buffers"] = differing_buffers(self.model)
        position = {"epoch": self.progress.epoch, "iter": self.progress.iteration}
        checkpoint["meta"] = without_passwords(self.meta) | position
        checkpoint["flags"] = self.experiment.flags
        checkpoint["run"] = self.experiment.state_dict() | {
            "format": 1,
            "files": list(self.names),
            "origins": self.origins,
            "evaluation_owed": self.progress.awaits_evaluation,
        }
        return checkpoint

    def require_sound_state(self) -> None:
        history = self.state["history"]
        history.require_finite(history.gather_steps())
        names = {id(p): name for name, p in self.model.named_parameters()}
        groups = groups_of(self.state["optimizer"].optimizer)
        trained = {id(p): p for p in self.model.parameters()}
        trained |= {id(p): p for group in groups for p in group["params"]}
        broken = [
            names.get(key, "a parameter outside of the model")
            for key, parameter in trained.items()
            if parameter.requires_grad and not parameter.isfinite().all()
        ]
        if anywhere := max(world.gather(broken)):
            sys.exit(f"Not saving: an update has made {anywhere[0]} non-finite.")
        require_all_saved(self.state, self.model)

    def save(self, unit: str = "") -> None:
        if self.is_off:
            return
        self.require_sound_state()
        stem = f"iter_{self.progress.iteration}"
        if (unit or self.unit) == "epoch" and self.progress.between_epochs:
            stem = f"epoch_{self.progress.epoch}"
        name = stem + self.files.suffix
        self.names = [*(other for other in self.names if other != name), name]
        self.files.store(name, self.collect(), self.progress.finished)
        self.names = self.names[-self.files.keep :]

    def save_best(self) -> None:
        if self.is_off:
            return
        self.require_sound_state()
        checkpoint = self.collect()
        checkpoint["run"]["evaluation_owed"] = False  # It comes of this evaluation.
        self.files.store("best.pth", checkpoint, self.progress.finished)

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """If a signal or an error cuts the block short, the resumed run repeats it."""
        self.progress.awaits_evaluation = True
        try:
            on_main(self.files.folder.own)
            yield
        except InterruptedError:
            return
        except BaseException as error:
            if is_on_all_ranks(error) or world.size == 1:  # Saving takes all ranks.
                self.save()
            raise
        self.progress.awaits_evaluation = False

    def is_here(self, path: Path) -> bool:
        return path.resolve().parent == self.folder.resolve()

    def spellings(self, path: Path) -> list[str]:
        """The second stays the same when the project is moved."""
        return [os.path.abspath(path), os.path.relpath(path, self.folder)]

    def started_from(self, path: Path, origins: list[str]) -> bool:
        """Whether a run with these origins began at this file, as it is now."""
        if not set(self.spellings(path)) & set(origins):
            return False
        checksums = [origin for origin in origins if origin.startswith("content ")]
        if self.is_here(path) or not (checksums and path.exists()):
            return True  # The run's own files change as it goes on.
        return self.files.checksum(path) in checksums

    def starting_point(self, given: str, planned: str) -> tuple[Path | None, bool]:
        """The checkpoint to resume from, and whether it is the one that was named."""
        newest = self.files.newest()
        if not (given or planned):
            return newest, False
        named = Path(given or planned).expanduser()
        saved = self.files.peek(newest) if newest else {}
        if not self.started_from(named, saved.get("run", {}).get("origins", [])):
            return named, True
        if given and self.experiment.changes_since(saved):
            return named, True
        return newest, False  # The same command is given again.

    def read(self, path: Path, is_named: bool) -> State:
        saved = self.files.read(path)
        if "experiment" in saved:
            if not is_named:
                sys.exit(f"{path} is a plain script's. {self.ways_on(path)}")
            converted = from_plain(saved, self.progress, "ema" in self.state)
            saved = self.files.adopt(converted)
        if saved.get("run", {}).get("format") != 1:
            sys.exit(
                f"{path} holds no run to resume. Try --load-from, or `format: mmcv`."
            )
        return saved

    def ways_on(self, path: Path) -> str:
        return (
            "Give another --work-dir, or --fresh to move that run aside, "
            f"or --resume-from {path} to continue."
        )

    def resume(
        self,
        given: str | None,
        planned: str | None = None,
        convert: Callable[[Path], State | None] | None = None,
        keeps_optimizer: bool = True,
    ) -> bool:
        """Resume from this run's newest checkpoint, or else from one that is named.

        `given` is named by a flag, and `planned` by the spec. `convert` reads it if
        another tool wrote it. Gives False if there is nothing to resume from.
        """
        require_all_saved(self.state, self.model)
        path, is_named = on_main(
            lambda: self.starting_point(given or "", planned or "")
        )
        if path is None:
            on_main(lambda: self.files.set_aside([], 0))
            return False
        foreign = convert(path) if convert and is_named else None
        saved = self.files.adopt(foreign) if foreign else self.read(path, is_named)
        changes = on_main(lambda: self.experiment.changes_since(saved))
        listed = "".join(f"\n  {key}: {change}" for key, change in changes.items())
        if changes and not is_named:
            sys.exit(f"The experiment has changed:{listed}\n{self.ways_on(path)}")
        self.take_over_files(saved, path)
        if is_named:
            self.begin_at(saved, path, keeps_optimizer)
        elif path.name != "latest.pth":
            on_main(lambda: self.files.link_latest(path.name))
        self.forget_outdated(saved, list(changes))
        self.restore(saved, path)
        if changes and self.progress.is_complete:
            sys.exit(f"{path} has nothing left to train under these changes:{listed}")
        if is_named:
            self.make_room(path)
        if changes:
            log.warning(f"Continuing with new settings:{listed}")
        log.info(f"Resumed from {path} at iteration {self.progress.iteration}.")
        return True

    def take_over_files(self, saved: State, path: Path) -> None:
        self.origins = saved["run"].get("origins", [])
        if self.is_here(path):
            self.names = saved["run"].get("files") or [path.resolve().name]
        else:
            saved["history"]["sizes"] = {}  # Its logs are elsewhere.

    def begin_at(self, saved: State, path: Path, keeps_optimizer: bool) -> None:
        self.origins += [
            *self.spellings(path),
            on_main(lambda: self.files.checksum(path)),
        ]
        saved["progress"]["ended_early"] = False
        if not keeps_optimizer:
            saved["optimizer"] = {}

    def make_room(self, start: Path) -> None:
        is_here = self.is_here(start)
        keep = [*self.names, start.resolve().name] if is_here else []
        on_main(lambda: self.files.set_aside(keep, self.progress.iteration))
        if self.progress.is_complete and not is_here:  # No step is left to save.
            self.save()
            self.files.finish()

    def forget_outdated(self, saved: State, changed: list[str]) -> None:
        for name, part in self.state.items():
            is_outdated_by = getattr(part, "is_outdated_by", None)
            if is_outdated_by and any(map(is_outdated_by, changed)):
                saved.pop(name, None)
        if changed:  # The new learning rate wins.
            for optimizer in each_optimizer(saved["optimizer"]):
                optimizer.pop("param_groups", None)

    def restore(self, saved: State, path: Path) -> None:
        require_all_weights(saved, path)
        own_buffers = of_this_rank(saved.get("rank_buffers", [{}]))
        saved["state_dict"].update(own_buffers)
        for name, part in self.state.items():
            if name not in saved:
                log.info(f"`{name}` is not taken from the checkpoint, and starts over.")
                continue
            try:
                part.load_state_dict(saved[name])
            except RuntimeError as error:
                sys.exit(f"The checkpoint does not fit this model. {error}")
        # An entry may have brought back those of rank 0.
        names = own_buffers.keys() & self.model.state_dict()
        set_buffers(self.model, {name: own_buffers[name] for name in names})
        self.progress.awaits_evaluation = saved["run"].get("evaluation_owed", False)
        self.experiment.go_on_from(saved)


# --- Scorers ---


def true_classes(targets: Tensor, scores: Tensor, ignored: int = -100) -> Tensor:
    """A label for each row of `scores`, from labels, or from rows that add up to 1."""
    if scores.dim() != 2 or scores.shape[1] == 1 or scores.isnan().any():
        found = "NaN" if scores.isnan().any() else scores.shape
        raise ValueError(f"Expected a score per class, but got {found}.")
    if targets.shape == scores.shape:
        if ((targets.double().sum(1) - 1).abs() > 0.02).any():
            remedy = "set `eval.type: multilabel`"
            raise ValueError(f"A sample has several classes, or none: {remedy}.")
        targets = targets.double().argmax(1)
    labels = targets.flatten().long()
    is_class = (labels >= 0) & (labels < scores.shape[1]) | (labels == ignored)
    is_whole = labels == targets.flatten()
    if len(labels) != len(scores) or not (is_class & is_whole).all():
        expected = f"a label from 0 to {scores.shape[1] - 1} for each sample"
        raise ValueError(f"`eval.type` takes {expected}, but got {targets}.")
    return labels


def top1_hits(scores: Tensor, targets: Tensor, ignored: int = -100) -> list[bool]:
    """Whether each sample's class has the highest score. The loss ignores one label."""
    labels = true_classes(targets, scores, ignored)
    return (scores.argmax(1) == labels)[labels != ignored].tolist()


def as_batch(entries: Any) -> Tensor:
    if isinstance(entries, Tensor):
        return entries
    return torch.stack([torch.as_tensor(entry) for entry in entries])


def chosen_class(scores: Any) -> int:
    """From a score or a share for each class, or from a label."""
    scores = torch.as_tensor(scores).squeeze()
    if scores.dim() > 1 or (scores.dim() == 0 and scores % 1):
        raise ValueError(f"Expected a score per class, but got {scores.shape}.")
    return int(scores.argmax() if scores.dim() else scores)


def ranked_classes(
    predictions: Any, targets: Any, ignored: int
) -> tuple[Tensor, Tensor]:
    """For the samples that count: the classes from the best on, and the true one."""
    scores = as_batch(predictions).cpu()
    truth = as_batch(targets).cpu()
    if scores.dim() == 1 and not scores.is_floating_point():  # predicted labels
        ranked = scores.long()[:, None]
        classes = max(2, int(truth.max()) + 1)
        if truth.dim() == 2 and truth.shape[1] > 1:
            classes = truth.shape[1]
        labels = true_classes(
            truth, torch.zeros(1).expand(len(scores), classes), ignored
        )
    else:
        labels = true_classes(truth, scores, ignored)
        ranked = scores.argsort(dim=1, descending=True, stable=True)
    return ranked[labels != ignored], labels[labels != ignored]


def class_record(index: int, scores: Any) -> dict[str, Any]:
    scores = torch.as_tensor(scores)
    label = int(scores.argmax() if scores.dim() else scores)
    return {"index": index, "label": label, "scores": scores.tolist()}


def with_values(metrics: Mapping[str, float]) -> dict[str, float]:
    """A metric without ground truth has none."""
    return {name: value for name, value in metrics.items() if math.isfinite(value)}


def as_picture(image: Tensor, low: float = 0.0, high: float = 1.0) -> Image.Image:
    pixels = (image.detach().cpu().float() - low) * (255 / (high - low))
    pixels = pixels.reshape(-1, *pixels.shape[-2:]).permute(1, 2, 0).squeeze(2)
    return Image.fromarray(pixels.clamp(0, 255).round().byte().numpy())


def in_view(image: Tensor) -> Image.Image:
    """A normalised image is stretched back between black and white."""
    black = min(float(image.min()), 0)
    white = max(float(image.max()), 1)
    return as_picture(image, black, white).convert("RGB")


def save_picture(picture: Image.Image, folder: Path, name: str) -> str:
    folder.mkdir(parents=True, exist_ok=True)
    picture.save(folder / f"{name}.png")
    return f"{folder.name}/{name}.png"


# --- Evaluation ---


@contextmanager
def evaluation_mode(model: nn.Module) -> Iterator[None]:
    """No gradients in the block. After it, modes and buffers are as they were."""
    with left_as_it_was(model), torch.no_grad():
        if world.size > 1:  # A checkpoint holds those of rank 0.
            set_buffers(model, from_main(to_cpu(buffers_of(model))))
        model.eval()
        yield


score_log = log.getChild("scores")


def remove_earlier_outputs(folder: Path, are_numbered: bool = True) -> None:
    """The files of another test must not pass for this one's."""
    (folder / "predictions.json").unlink(missing_ok=True)
    for name in ("images", "arrays"):
        if are_numbered:
            for path in folder.glob(f"{name}/{'[0-9]' * 6}*"):
                path.unlink()
        else:
            shutil.rmtree(folder / name, ignore_errors=True)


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


class Spool:
    """Predictions wait on the disk, and an error with them waits for the metrics."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.batches = 0
        self.error = ""

    def file_of(self, rank: int) -> Path:
        return self.folder / f".predictions{rank}.tmp"

    @contextmanager
    def batch(self) -> Iterator[dict[int, Any]]:
        """The block fills in a record for each index."""
        records: dict[int, Any] = {}
        try:
            yield records
            with self.file_of(world.rank).open("ab" if self.batches else "wb") as file:
                pickle.dump(records, file)
            self.batches += 1
        except Exception as error:
            if not self.error:
                log.exception("Cannot keep a prediction:")
                self.error = repr(error)

    def read(self, rank: int, batches: int) -> Generator[Any, None, None]:
        if batches:
            with self.file_of(rank).open("rb") as file:
                for _ in range(batches):
                    yield from pickle.load(file).items()

    def write(self, convert: Callable[[Any], Any] = iter) -> None:
        """`convert` turns the records, in the dataset's order, into the file's entries."""
        counts, errors = zip(*world.gather((self.batches, self.error)), strict=True)

        def write_entries(file: Any) -> None:
            pairs = heapq.merge(*map(self.read, range(world.size), counts))
            separator = ""
            file.write(b"[")
            for entry in convert(record for _, record in pairs):
                file.write(f"{separator}{json.dumps(entry, default=float)}".encode())
                separator = ", "
            file.write(b"]\n")

        try:
            if any(errors):
                sys.exit(f"The metrics are written, but no predictions: {max(errors)}")
            on_main(lambda: write_file(self.folder / "predictions.json", write_entries))
        finally:
            self.file_of(world.rank).unlink(missing_ok=True)


# --- The moving average of the weights. ---


def widened(value: Tensor) -> Tensor:
    """A copy to average in. In 16 bits, most updates would be rounded away."""
    return value.detach().to(torch.promote_types(value.dtype, torch.float32), copy=True)


class MovingAverage:
    """An average of the parameters. `rate` gives the weight of each update's value."""

    def __init__(self, model: nn.Module, rate: Callable[[int], float]) -> None:
        self.model = model
        self.rate = rate
        self.raw = dict(model.named_parameters())
        self.lazy = [name for name, p in self.raw.items() if nn.parameter.is_lazy(p)]
        self.loaded: State = {}  # a checkpoint's average, which the model may round
        self.restart()

    def restart(self) -> None:
        """From the weights that the model has now."""
        self.average: State = {}
        self.updates = 0
        self.follow()

    def follow(self, *names: str) -> None:
        """Take in the parameters that have begun to train, or have got their shape."""
        for name, p in self.raw.items():
            is_due = (p.requires_grad or name in names) and not nn.parameter.is_lazy(p)
            if is_due and name not in self.average:
                self.average[name] = widened(p)

    @torch.no_grad()
    def update(self) -> None:
        if self.updates == 0:  # Resumed or not, lazy parameters join here.
            self.average = {n: a for n, a in self.average.items() if n not in self.lazy}
            self.loaded = {}
            self.follow()
        if rate := self.rate(self.updates):
            self.blend(rate)
        self.updates += 1

    def blend(self, rate: float) -> None:
        values = [self.raw[name].to(a.dtype) for name, a in self.average.items()]
        lerp_each(list(self.average.values()), values, rate)

    @torch.no_grad()
    def assign(self, values: State) -> None:
        for name in self.average.keys() & values.keys():
            self.raw[name].copy_(values[name])

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Inside the block, the model has the averaged weights."""
        trained = {name: self.raw[name].detach().clone() for name in self.average}
        fitted = self.fitted_vectors()
        live = {name: self.model.get_buffer(name).clone() for name in fitted}
        self.assign(self.average)
        set_buffers(self.model, fitted)
        try:
            yield
        finally:
            self.assign(trained)
            set_buffers(self.model, live)

    def fitted_vectors(self) -> State:
        return fitted_vectors(self.model, self.average)

    def averaged_weights(self) -> State:
        weights = self.model.state_dict()
        averages = {id(self.raw[name]): value for name, value in self.average.items()}
        for name, parameter in parameters_by_name(self.model).items():
            if id(parameter) in averages:
                weights[name] = averages[id(parameter)]
        weights.update(self.fitted_vectors())
        return weights

    def averaged_model(self) -> nn.Module:
        """Once training has ended, the model takes the average for good."""
        self.model.load_state_dict(self.averaged_weights())
        return self.model

    def state_dict(self) -> State:
        """The trained weights, since a checkpoint's own are the average."""
        raw = {name: self.raw[name].detach() for name in self.average}
        raw |= {name: self.model.get_buffer(name) for name in vector_names(self.model)}
        return {"raw": raw, "updates": self.updates}

    def load_state_dict(self, state: State) -> None:
        """It follows that of `AveragedWeights`."""
        self.updates = state["updates"]
        self.follow(*state["raw"])
        for name, average in self.average.items():
            average.copy_(self.loaded[name])
        self.assign(state["raw"])
        vectors = state["raw"].keys() & vector_names(self.model)
        set_buffers(self.model, {name: state["raw"][name] for name in vectors})
        self.loaded = {}


def warn_if_start_remains(ema: MovingAverage, updates: int) -> None:
    remaining = 1.0
    for update in range(updates):
        remaining *= 1 - ema.rate(update)
        if remaining < 0.1:
            return
    warn_once(
        f"At the end, `ema` will still be {remaining:.0%} the weights that the run began "
        "with. Raise its `momentum`, or leave that out."
    )


class MovingAverageWithBuffers(MovingAverage):
    """Also averages the floating-point buffers, but for masks that hold infinities."""

    def restart(self) -> None:
        super().restart()
        buffers = buffers_of(self.model)
        vectors = vector_names(self.model)
        self.buffers = {
            name: widened(buffer)
            for name, buffer in buffers.items()
            if buffer.is_floating_point() and not buffer.is_sparse
            if buffer.isfinite().all() and name not in vectors
        }
        named = self.model.named_buffers()
        lazy = [name for name, buffer in named if nn.parameter.is_lazy(buffer)]
        self.buffer_names = [*self.buffers, *lazy]

    def blend(self, rate: float) -> None:
        super().blend(rate)
        averages = []
        values = []
        for name in self.buffer_names:
            value = self.model.get_buffer(name)  # A module may replace or reshape it.
            if name in self.buffers and self.buffers[name].shape == value.shape:
                averages.append(self.buffers[name])
                values.append(value.to(self.buffers[name].dtype))
            else:
                self.buffers[name] = widened(value)
        if averages:
            lerp_each(averages, values, rate)

    @contextmanager
    def applied(self) -> Iterator[None]:
        live = buffers_of(self.model)
        set_buffers(self.model, self.buffers)
        try:
            with super().applied():
                yield
        finally:
            set_buffers(self.model, live)

    def averaged_weights(self) -> State:
        weights = super().averaged_weights()
        weights.update(self.buffers)
        return weights

    def state_dict(self) -> State:
        state = super().state_dict()
        state["raw"] |= {name: self.model.get_buffer(name) for name in self.buffers}
        return state

    def load_state_dict(self, state: State) -> None:
        for name, average in self.buffers.items():
            average.copy_(self.loaded[name])
        super().load_state_dict(state)
        live = state["raw"]
        set_buffers(
            self.model, {name: live[name] for name in self.buffers.keys() & live}
        )


@dataclass
class AveragedWeights:
    """A checkpoint's weights are the average, since that is what evaluation scores."""

    ema: MovingAverage

    def state_dict(self) -> State:
        return self.ema.averaged_weights()

    def load_state_dict(self, weights: State) -> None:
        self.ema.model.load_state_dict(weights)
        self.ema.restart()
        self.ema.loaded = weights


# --- `--overfit`: can the model learn a few batches by heart? ---


class Overfitting:
    """Some training samples, loaded once so that their augmentation is fixed too."""

    def __init__(
        self, reader: Reader, batches: int, history: History, seed: int
    ) -> None:
        if batches < 1:
            sys.exit("--overfit takes a number of batches, from 1 up.")
        self.dataset = reader.dataset
        self.collate = reader.collate
        self.history = history
        self.seed = seed
        self.fixed = self.load(batches * history.progress.batch)
        self.batches = math.ceil(len(self.fixed) / history.progress.batch)
        self.steps: list[Any] = []
        history.observe = self.steps.extend
        history.progress.allowed = max(200, 20 * self.batches)
        history.progress.advance(0)

    def load(self, count: int) -> list[Any]:
        reseed(self.seed, "overfit")
        if isinstance(self.dataset, IterableDataset):
            return list(itertools.islice(self.dataset, count))
        indices = np.random.permutation(len(self.dataset))[:count].tolist()
        return [self.dataset[index] for index in indices]

    def __len__(self) -> int:
        return len(self.fixed)

    def __getitem__(self, index: int) -> Any:
        return copy.deepcopy(self.fixed[index])

    def loader(self, progress: Progress) -> TrainLoader:
        order = np.arange(len(self))  # It repeats until the epoch is full.
        return TrainLoader(
            Reader(self, self.collate), progress, lambda _: order, self.seed, 0
        )

    def report(self) -> None:
        """Compares the first pass over the batches with the last one."""
        last = self.history.progress.iteration
        if last < 2 * self.batches or not self.steps:
            log.warning(f"WARNING: {last} steps are too few to tell if the loss falls.")
            return
        before = mean_losses([s for s in self.steps if s[0] <= self.batches])
        after = mean_losses([s for s in self.steps if s[0] > last - self.batches])
        names = ["loss"] if "loss" in before else [n for n in before if "loss" in n]
        for name in filter(after.__contains__, names):
            change = f"from {before[name]:.4g} to {after[name]:.4g} in {last} steps"
            if after[name] < before[name] - abs(before[name]) / 2:
                log.warning(f"The {name} fell {change} on {len(self)} samples.")
            else:
                rate = f"the learning rate, which ended at {self.history.rates['lr']}"
                log.warning(
                    f"The {name} did NOT fall by half: it went {change}. "
                    f"Check the labels, the loss, what is frozen, and {rate}. "
                    "Label smoothing or MixUp sets a floor under the loss, and a short "
                    "run ends this trial early, so look at the scores too."
                )


# --- The state of schedulers ---


@dataclass
class SchedulerStates:
    schedulers: list[Scheduler]

    def is_outdated_by(self, key: str) -> bool:
        """With any new setting, they are stepped from their start to the position."""
        return True

    def state_dict(self) -> list[State]:
        return [
            {
                "steps": each.steps,
                "rates": each.rates,
                "groups": [g | {"params": []} for g in each.optimizer.param_groups],
                "inner": each.inner.state_dict(),
            }
            for each in self.schedulers
        ]

    def load_state_dict(self, states: list[State]) -> None:
        for scheduler, state in zip(self.schedulers, states):
            scheduler.inner.load_state_dict(state["inner"])
            scheduler.steps = state["steps"]
            scheduler.rates = state["rates"]
            for group, values in zip(scheduler.optimizer.param_groups, state["groups"]):
                group.update(values, params=group["params"])


# --- The model's mistakes ---


def file_of(dataset: Any, index: int) -> Path | None:
    """The file of a sample, where the dataset lists them as torchvision's or ours do."""
    if isinstance(dataset, IterableDataset):
        return None
    if isinstance(dataset, Subset):
        return file_of(dataset.dataset, int(dataset.indices[index]))
    if isinstance(dataset, ConcatDataset):
        part = bisect_right(dataset.cumulative_sizes, index)
        first = [0, *dataset.cumulative_sizes][part]
        return file_of(dataset.datasets[part], index - first)
    for name in ("paths", "samples", "images"):
        entries = getattr(dataset, name, None)
        if isinstance(entries, list) and len(entries) == len(dataset):
            entry = entries[index]
            entry = (
                entry[0] if isinstance(entry, tuple) else getattr(entry, "path", entry)
            )
            if isinstance(entry, (str, os.PathLike)):
                return Path(entry)
    return None


class ClassPairs:
    """Samples by true and predicted class."""

    def __init__(self, ignored: int) -> None:
        self.ignored = ignored
        self.counts = Counter[tuple[int, int]]()

    def add(self, predictions: Any, targets: Any) -> None:
        ranked, labels = ranked_classes(predictions, targets, self.ignored)
        self.counts.update(zip(labels.tolist(), ranked[:, 0].tolist(), strict=True))

    def total(self) -> Counter[tuple[int, int]]:
        return sum(world.gather(self.counts), Counter())


def axis_strip(title: str, names: Sequence[str], side: int, length: int) -> Image.Image:
    """A title, and beside it a name for each `side` pixels. The columns' is turned later."""
    font = ImageFont.load_default(13)
    width = int(max(map(font.getlength, names), default=0)) + 36
    strip = Image.new("RGB", (length, width), "white")
    middle = 12 if title == "true" else width - 12
    angle = 90 if title == "true" else -90
    ImageDraw.Draw(strip).text((length / 2, middle), title, "black", font, "mm")
    strip = strip.rotate(angle, expand=True)
    for place, name in enumerate(names):
        spot = (width - 6, side * (place + 0.5))
        ImageDraw.Draw(strip).text(spot, name, "black", font, "rm")
    return strip


def draw_matrix(matrix: Any, names: Sequence[str]) -> Image.Image:
    """The darker a cell, the greater its share of its row. Many classes get no text."""
    shown = names if len(names) <= 40 else []
    side = max(48, 9 * len(str(matrix.max()))) if shown else math.ceil(800 / len(names))
    depths = np.sqrt(matrix / matrix.sum(1, keepdims=True).clip(1))
    colours = (255 - depths[..., None] * np.array([245, 190, 110])).astype(np.uint8)
    cells = Image.fromarray(colours.repeat(side, 0).repeat(side, 1))
    pen = ImageDraw.Draw(cells)
    font = ImageFont.load_default(13)
    numbered: Any = np.argwhere(matrix) if shown else []
    for row, column in numbered:
        ink = "white" if depths[row, column] > 0.6 else "black"
        middle = (side * (column + 0.5), side * (row + 0.5))
        pen.text(middle, str(matrix[row, column]), ink, font, "mm")
    rows, columns = (
        axis_strip(t, shown, side, cells.width) for t in ("true", "predicted")
    )
    picture = Image.new("RGB", (rows.width + cells.width,) * 2, "white")
    picture.paste(rows)
    picture.paste(cells, (rows.width, 0))
    picture.paste(columns.rotate(90, expand=True), (rows.width, cells.height))
    return picture


def write_matrix(matrix: Any, names: Sequence[str], folder: Path) -> None:
    rows = [[name, *map(str, row)] for name, row in zip(names, matrix, strict=True)]
    rows = [["true/predicted", *names], *rows]
    table = io.StringIO()
    csv.writer(table).writerows(rows)
    write_bytes(folder / "confusion.csv", table.getvalue().encode())
    picture = draw_matrix(matrix, names)
    write_file(folder / "confusion.png", lambda file: picture.save(file, "PNG"))
    if len(names) > 20:
        return
    widths = [max(map(len, column)) + 2 for column in zip(*rows, strict=True)]
    for row in rows:
        cells = "".join(map(str.rjust, row[1:], widths[1:]))
        score_log.info(row[0].ljust(widths[0]) + cells)


def score_confusion(
    pairs: Counter[Any],
    classes: Sequence[str],
    folder: Path,
    ignored: Sequence[int] = (),
    of_boxes: bool = False,
) -> dict[str, float]:
    """As scikit-learn's figures: over the classes that occur, with 0 for 0 / 0."""
    if not pairs:
        return {}
    if (lowest := min(map(min, pairs))) < 0:
        raise ValueError(f"`confusion` counts labels from 0, but got {lowest}.")
    count = max(len(classes), max(map(max, pairs)) + 1)
    names = [*classes, *map(str, range(len(classes), count))]
    names = [f"{n} ({i})" if names.count(n) > 1 else n for i, n in enumerate(names)]
    matrix = np.zeros((count, count), int)
    for cell, samples in pairs.items():
        matrix[cell] = samples
    write_matrix(matrix, names, folder)
    right = matrix.diagonal()
    true = matrix.sum(1)
    predicted = matrix.sum(0)
    present = np.setdiff1d(np.flatnonzero(true + predicted), ignored)
    figures = {
        "precision": right / predicted.clip(1),
        "recall": right / true.clip(1),
        "f1": 2 * right / (true + predicted).clip(1),
    }
    if of_boxes:
        # The background is no class, and `voc` has a `recall` of its own.
        present = present[present > 0]
        figures = {f"box_{name}": values for name, values in figures.items()}
    metrics = {f"macro_{k}": float(v[present].mean()) for k, v in figures.items()}
    for name, values in figures.items():
        metrics |= {f"{name}/{names[i]}": float(values[i]) for i in present}
    log_table("Confusion: the matrix is in confusion.csv and .png", "class", metrics)
    return metrics


Verdict = tuple[float, Callable[[], Image.Image]]  # the errors, and how to draw them


def side_by_side(panels: dict[str, Image.Image]) -> Image.Image:
    """Each under its title. Small ones are enlarged."""
    font = ImageFont.load_default(14)
    height = max(224, *(p.height for p in panels.values()))
    sizes = [(round(p.width * height / p.height), height) for p in panels.values()]
    widths = [max(w, int(font.getlength(t))) + 8 for t, (w, _) in zip(panels, sizes)]
    sheet = Image.new("RGB", (sum(widths), height + 28), "white")
    left = 4
    for (title, panel), size, width in zip(panels.items(), sizes, widths, strict=True):
        ImageDraw.Draw(sheet).text((left, 4), title, "black", font)
        sheet.paste(panel.resize(size, Image.Resampling.NEAREST), (left, 24))
        left += width
    return sheet


def shown_input(image: Any) -> Image.Image:
    """Of more than three channels, the first three."""
    if not isinstance(image, Tensor) or image.dim() not in (2, 3):
        found = getattr(image, "shape", type(image).__name__)
        raise ValueError(f"`eval.save_images` draws images, but an input is {found}.")
    image = image.reshape(-1, *image.shape[-2:])
    return in_view(image[:3] if len(image) >= 3 else image[:1])


def judge_class(
    image: Any, scores: Any, target: Any, dataset: Any, ignored: int
) -> Verdict:
    """The errors are how far the best of the other classes is ahead of the true one."""
    found = chosen_class(scores)
    true = found if target is None else chosen_class(target)
    errors = float(found != true)
    scores = torch.as_tensor(scores)
    if target is not None and true == ignored:
        errors = -torch.inf
    elif target is not None and scores.numel() > 1:
        others = scores[torch.arange(len(scores), device=scores.device) != true]
        errors = float(others.max() - scores[true])

    def draw() -> Image.Image:
        names = dict(enumerate(classes_of(dataset)))
        truth = "" if target is None else f"truth: {names.get(true, true)}, "
        title = f"{truth}prediction: {names.get(found, found)}"
        return side_by_side({title: shown_input(image)})

    return errors, draw


class Worst:
    """The images of the worst samples so far. Of two that tie, the earlier stays."""

    def __init__(self, count: int, judge: Callable[..., Verdict], dataset: Any) -> None:
        self.count = count
        self.judge = judge
        self.dataset = dataset
        self.drawn: dict[tuple[float, int], Any] = {}  # by errors and minus the index

    def add(self, indices: Any, images: Any, predictions: Any, targets: Any) -> None:
        if targets is None:
            targets = [None] * len(indices)
        for index, *sample in zip(indices, images, predictions, targets, strict=True):
            errors, draw = self.judge(*sample, self.dataset)
            rank = (math.inf if math.isnan(errors) else errors, -index)
            if len(self.drawn) == self.count and rank > min(self.drawn):
                del self.drawn[min(self.drawn)]
            if len(self.drawn) < self.count and errors != -math.inf:
                self.drawn[rank] = draw()

    def write(self, folder: Path) -> None:
        """Each under its own file's name, and `worst.json` with the worst first."""
        drawn = {k: v for own in world.gather(self.drawn) for k, v in own.items()}
        if world.rank > 0 or not drawn:
            return
        shutil.rmtree(folder, ignore_errors=True)
        listed = []
        for rank in sorted(drawn, reverse=True)[: self.count]:
            errors = rank[0]
            index = -rank[1]
            source = file_of(self.dataset, index)
            name = source.stem if source else f"sample_{index}"
            while (folder / f"{name}.png").exists():
                name += f"_{index}"
            save_picture(drawn[rank], folder, name)
            entry = {"picture": f"{name}.png", "index": index, "errors": errors}
            listed.append(entry | {"file": source and str(source)})
        (folder / "worst.json").write_text(f"{json.dumps(listed, indent=1)}\n")


# --- Export ---


def first_batch(dataset: Any, collate: Callable[[Any], Any]) -> Any:
    """Three samples: for fewer than two, a tracer would fix the batch size."""
    present = (sample for sample in dataset if sample is not None)
    samples = list(itertools.islice(present, 3))
    if not samples:
        sys.exit("There is no sample to check an export on.")
    three = list(itertools.islice(itertools.cycle(samples), 3))
    return to_device(collate(three), world.device)


def named_tensors(value: Any, name: str = "") -> dict[str, Tensor]:
    """Those in any nesting of lists and mappings."""
    if isinstance(value, Tensor):
        return {name or "output": value}
    if isinstance(value, (list, tuple)):
        value = dict(enumerate(value))
    found: dict[str, Tensor] = {}
    if isinstance(value, Mapping):
        for key, item in value.items():
            found |= named_tensors(item, f"{name}_{key}" if name else str(key))
    return found


class Example(nn.Module):
    """The model as `predict` calls it: tensors in, and a tensor or a dict of them out."""

    def __init__(
        self,
        model: nn.Module,
        predict: Callable[..., Any],
        batch: Any,
        rebuild: Callable[[], Any],
        select: Callable[[Any], Any] = lambda output: output,
    ) -> None:
        """`rebuild` builds the model again, and `select` picks what a graph gives."""
        super().__init__()
        self.model = model.eval()
        self.predict = predict
        self.batch = batch
        self.rebuild = rebuild
        self.select = select
        try:
            self.expected = self.predictions_of(model)
        except (TypeError, NotImplementedError) as error:
            remedy = "`select` or `eval.predict` says how to call it"
            sys.exit(f"An export is checked on the model's outputs; {remedy}. {error}")

    def predictions_of(self, model: nn.Module) -> State:
        batch = copy.deepcopy(self.batch)  # A model may change its input in place.
        with torch.no_grad():
            return named_tensors(self.predict(model.eval(), batch)[0])

    def record_call(self) -> None:
        """Find out with which arguments `predict` calls the model."""
        calls: list[Any] = []
        with self.model.register_forward_pre_hook(
            lambda _, *call: calls.append(copy.deepcopy(call)), with_kwargs=True
        ):
            self.predictions_of(self.model)
        self.arguments = calls[0][0] if calls else ()
        self.keywords = calls[0][1] if calls else {}
        given = dict(enumerate(self.arguments)) | self.keywords
        self.inputs = {k: v for k, v in given.items() if isinstance(v, Tensor)}

    def forward(self, *tensors: Tensor) -> Any:
        given = dict(zip(self.inputs, tensors, strict=True))
        arguments = [given.get(i, value) for i, value in enumerate(self.arguments)]
        keywords = {key: given.get(key, value) for key, value in self.keywords.items()}
        output = self.select(self.model(*arguments, **keywords))
        return output if isinstance(output, Tensor) else named_tensors(output)


def largest_gap(found: State, expected: State) -> float:
    """Between two sets of outputs, as a share of each output's greatest value."""
    shapes = [{k: list(v.shape) for k, v in each.items()} for each in (found, expected)]
    if shapes[0] != shapes[1] or not expected:
        raise ValueError(f"the export gives {shapes[0]}, and the model {shapes[1]}")
    gaps = [0.0]
    for name in (name for name in expected if expected[name].numel()):
        own = found[name].double().cpu()
        true = expected[name].double().cpu()
        # A masked score, such as -1e9, must not set the scale for the others.
        sizes = true.nan_to_num(0, 0, 0).abs()
        greatest = float(torch.where(sizes < 1e4, sizes, 0).max())
        differences = torch.where(own == true, 0, own - true).abs()
        gap = float(differences.max())
        gaps.append(float((differences / sizes.clamp(min=max(greatest, 1e-6))).max()))
        if not gaps[-1] <= 1e-3:
            raise ValueError(f"its `{name}` is off by {gap:.3g} from the model's")
    return max(gaps)


EARLIER_FILES = (
    *("model[.-]*", "adapter_*", "config.json", "state_dict.safetensors"),
    *("runs.jsonl", "uncommitted_*.diff", "export.log", "status.json"),
)


def export_safetensors(example: Example, folder: Path) -> float:
    from safetensors.torch import load_file, save_file

    path = folder / "model.safetensors"
    if path.exists():  # `save_pretrained` has written it, perhaps under other names.
        model = example.rebuild()
        _, unknown = model.load_state_dict(load_file(path), strict=False)
        with suppress(ValueError):
            if not unknown:
                return largest_gap(example.predictions_of(model), example.expected)
        path = folder / "state_dict.safetensors"
        log.info(
            f"model.safetensors is for `from_pretrained`. {path.name} is the model's own."
        )
    # The format knows no shared tensors, so each name gets a copy.
    state = {
        k: v.cpu().contiguous().clone() for k, v in example.model.state_dict().items()
    }
    save_file(state, path, {"format": "pt"})
    model = example.rebuild()
    model.load_state_dict(load_file(path))
    return largest_gap(example.predictions_of(model), example.expected)


def traced(example: Example) -> Any:
    """A graph for any batch size."""
    example.record_call()
    if not example.inputs:
        raise ValueError("a graph takes tensors, and the model is not called with any")
    inputs = tuple(example.inputs.values())
    for name, tensor in example.inputs.items():
        if tensor.dim() and len(tensor) != 3:
            raise ValueError(
                f"its input {name} does not have the batch as its first axis"
            )
    shapes = tuple({0: torch.export.Dim.DYNAMIC} if t.dim() else None for t in inputs)
    program = torch.export.export(example.eval(), inputs, dynamic_shapes=(shapes,))
    for symbol, sizes in program.range_constraints.items():
        # Its name starts with `u` if data decides it. A GPU's kernels set high limits.
        if str(symbol).startswith("s") and sizes.upper < 2**15:
            raise ValueError(f"the graph holds only for batches of up to {sizes.upper}")
    # The files are shared, so they get no sample and no path of this machine.
    program.example_inputs = (tuple(map(torch.zeros_like, inputs)), {})
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)
    return program


def gap_at_any_size(example: Example, run: Callable[[list[Tensor]], Any]) -> float:
    """On the whole batch, on its first sample, and on the batch twice over."""
    gaps = []
    for rows in ([0, 1, 2], [0], [0, 1, 2] * 2):
        inputs = [t[rows] if t.dim() else t for t in example.inputs.values()]
        with torch.no_grad():
            found = run([tensor.clone() for tensor in inputs])
            expected = example(*inputs)
        gaps.append(largest_gap(named_tensors(found), named_tensors(expected)))
    return max(gaps)


def export_onnx(example: Example, folder: Path) -> float:
    from onnx_ir.passes.common import NameFixPass
    from onnxruntime import InferenceSession

    program = traced(example)
    path = folder / "model.onnx"
    names = [k if isinstance(k, str) else f"input{k or ''}" for k in example.inputs]
    outputs = list(named_tensors(example(*example.inputs.values())))
    axes = tuple({0: "batch"} if t.dim() else None for t in example.inputs.values())
    converted: Any = torch.onnx.export(
        program,
        input_names=names,
        output_names=outputs,
        dynamic_shapes=(axes,),
        verbose=False,
    )
    NameFixPass()(converted.model)  # An output may be named as an operator is.
    converted.save(path)
    session = InferenceSession(path, providers=["CPUExecutionProvider"])

    def run(inputs: list[Tensor]) -> State:
        given = {name: t.cpu().numpy() for name, t in zip(names, inputs, strict=True)}
        taken = {entry.name: given[entry.name] for entry in session.get_inputs()}
        return dict(zip(outputs, map(torch.tensor, session.run(None, taken))))

    return gap_at_any_size(example, run)


def write_export(
    example: Example, formats: dict[str, Any], folder: Path
) -> dict[str, float]:
    """No file takes its place before all formats have passed their checks."""
    gaps = {}
    folder.mkdir(exist_ok=True)
    with TemporaryDirectory(prefix=".unfinished", dir=folder) as scratch:
        for name, write in formats.items():
            try:
                gaps[name] = write(example, Path(scratch))
            except Exception as error:  # noqa: BLE001 - a tracer can raise anything
                cause = "\n".join(str(error).strip().splitlines()[:30])
                sys.exit(f"Cannot export `{name}`: {type(error).__name__}: {cause}")
            log.info(f"Exported `{name}`. Its outputs are within {gaps[name]:.1e}.")
        for earlier in EARLIER_FILES:
            for path in folder.glob(earlier):
                path.unlink()
        for path in sorted(Path(scratch).iterdir()):
            if path.is_dir():
                shutil.rmtree(folder / path.name, ignore_errors=True)
            path.replace(folder / path.name)
    return gaps


if __name__ == "__main__":
    main()
