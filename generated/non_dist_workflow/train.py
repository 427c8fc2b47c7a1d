# /// script
# requires-python = ">=3.10"
# dependencies = ["numpy", "torch>=2.4"]
# ///
"""Train non_dist_workflow.

    python train.py

Kill it at any time: the same command continues from the last checkpoint, and ends with
the weights of an unbroken run.
Rendered from non_dist_workflow.yaml. To keep edits of this file, use `specgen render --merge`.
"""

import argparse
import ast
import json
import logging
import math
import os
import platform
import random
import re
import sys
import time
import zlib
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from difflib import unified_diff
from functools import cache
from numbers import Real
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils import clip_grad_norm_
from torch.optim import Optimizer
from torch.utils.data import (
    ConcatDataset,
    DataLoader,
    Dataset,
    IterableDataset,
    Subset,
    default_collate,
    get_worker_info,
)

if tuple(map(int, torch.__version__.split(".")[:2])) < (2, 4):
    sys.exit("This script needs torch 2.4. The spec's `torch` sets an older one.")
sys.path.insert(0, os.getcwd())  # Import from the launch folder, as `python -m` does.

from examples.shape_models import Classifier, batch_processor
from examples.shapes import Shapes

BATCH_SIZE = 4
WORKERS = 1  # changes no result
EPOCHS = 3
LR = 0.05
MOMENTUM = 0.9
BIAS_LR_MULT = 2
NORM_DECAY_MULT = 0
WEIGHT_DECAY = 0.0001
LR_GAMMA = 0.1
LR_STEP_EPOCHS = [2]
LR_WARMUP_ITERS = 5
LR_WARMUP_RATIO = 0.1
GRAD_MAX_NORM = 35
GPUS = 2  # changes no result
LOSS_SCALE = 512
LOG_EVERY_ITERS = 5  # changes no result

SOURCE = Path(__file__).read_bytes()  # as it was when this run started
args = argparse.Namespace()  # filled by parse_flags
cleanup = ExitStack()  # what to undo when main ends


def build_model() -> nn.Module:
    return Classifier()


def build_train_set() -> Any:
    return Shapes(count=50)


def build_val_set() -> Any:
    return Shapes(count=13, seed=1)


def parameter_groups(model: nn.Module) -> list[dict[str, Any]]:
    """One group for each pair of factors on the learning rate and the weight decay."""
    groups = defaultdict(list)
    for name, parameter in model.named_parameters():
        owner, _, kind = name.rpartition(".")
        module = model.get_submodule(owner)
        lr_mult = decay_mult = 1
        if is_norm(module):
            decay_mult = NORM_DECAY_MULT
        elif kind == "bias" and not in_deformable_conv(model, owner):
            lr_mult = BIAS_LR_MULT
        if parameter.requires_grad:
            groups[lr_mult, decay_mult].append(parameter)
    return [
        {"params": parameters, "lr_mult": lr_mult, "decay_mult": decay_mult}
        for (lr_mult, decay_mult), parameters in groups.items()
    ]


def build_optimizer(model: nn.Module) -> Optimizer:
    optimizer = torch.optim.SGD(
        parameter_groups(model),
        lr=LR,
        momentum=MOMENTUM,
        weight_decay=WEIGHT_DECAY,
        fused=args.device != "mps",
    )
    apply_multipliers(optimizer)
    start_momentum_at_zero(optimizer)
    return optimizer


def lr_at(base: float, iteration: int, epoch: int) -> float:
    lr = base * LR_GAMMA ** bisect_right(LR_STEP_EPOCHS, epoch)
    return lr * linear_warmup(iteration, LR_WARMUP_ITERS, LR_WARMUP_RATIO)


def compute_losses(model: Any, batch: Any) -> dict[str, Any]:
    return step_losses(batch_processor(model, batch, True))


def validation_losses(model: Any, batch: Any) -> dict[str, Any]:
    return step_losses(batch_processor(model, batch, False))


def train(model: nn.Module) -> nn.Module:
    optimizer = build_optimizer(model)
    scaler = torch.amp.GradScaler(args.device, init_scale=LOSS_SCALE)
    parallel = distribute(Apply(model))
    train_set = seeded(build_train_set)
    val_set = seeded(build_val_set)
    if isinstance(train_set, torch.utils.data.IterableDataset):
        sys.exit("data.train is a stream, which needs `script: full`.")
    require_classes(classes_of(train_set), val_set, "data.val")
    require_held_out(val_set, "data.val", seeded, lambda: train_set)
    steps = math.ceil(len(train_set) / (BATCH_SIZE * GPUS))  # in an epoch
    state = {"state_dict": model, "optimizer": optimizer, "scaler": scaler}
    # Add what else must survive a kill, as in `state["name"] = module`.
    checkpoints = Checkpoints(state, steps, train_set, val_set)
    done = checkpoints.resume(EPOCHS * steps)
    log = Log(done, EPOCHS * steps, steps, checkpoints.run)

    history = []  # since the last line of the log
    for epoch in range(done // steps, EPOCHS):
        model.train()
        batches = train_batches(train_set, epoch, steps)
        for step, batch in enumerate(batches, 1):
            iteration = epoch * steps + step  # It counts from 1, as `step` does.
            for group in optimizer.param_groups:
                base = group.setdefault("initial_lr", group["lr"])  # as it was built
                group["lr"] = lr_at(base, iteration - 1, epoch)
            with torch.autocast(args.device, torch.float16):
                losses = parallel(compute_losses, batch)
            scaler.scale(losses["loss"]).backward()
            scaler.unscale_(optimizer)
            clip_grad_norm_(trained_by(optimizer), GRAD_MAX_NORM)
            scaler.step(optimizer)
            optimizer.zero_grad()
            scaler.update(float(LOSS_SCALE))

            history.append(detached(losses))
            if step % LOG_EVERY_ITERS == 0 or step == steps or args.smoke:
                values = mean_losses(history)
                values["lr"] = optimizer.param_groups[0]["lr"]
                log.write("train", iteration, **values)
                history.clear()

        with left_as_it_was(model):
            val_losses = val_phase(model, val_set)
        log.write("val", iteration, **val_losses)
        checkpoints.save(iteration)
        if args.smoke:
            break
    log.write("finished", log.reached, modules=checkpoints.modules.state_dict())
    return model


@torch.no_grad()
def val_phase(model: nn.Module, dataset: Any) -> dict[str, float]:
    """The loss on the validation set."""
    model.eval()
    means = Means()
    for indices, batch in val_batches(dataset):
        losses = validation_losses(model, batch)
        means.add(losses, len(indices))
    return means.result()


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
    args.work_dir.mkdir(parents=True, exist_ok=True)
    set_up_device()
    model = seeded(build_model).to(args.device)
    model = train(model)
    return model


# --- Devices ---


def set_up_device() -> None:
    if int(os.getenv("WORLD_SIZE", "1")) > 1:
        sys.exit("This script is one process. For several, set `dist: ddp`.")
    if args.device == "auto":
        args.device = "cuda" if torch.cuda.is_available() else "cpu"
        if torch.backends.mps.is_available():
            args.device = "mps"
        if args.device == "cpu":
            print("WARNING: `gpus` is set but NO GPU WAS FOUND. Running on the CPU.")


def distribute(model: nn.Module) -> nn.Module:
    """Split each batch over the GPUs."""
    if args.device != "cuda":
        return model
    return MeanParallel(model, list(range(GPUS)))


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
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed_all(seed)
    elif get_worker_info() is None and args.device == "mps":
        torch.mps.manual_seed(seed)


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


LOADERS = {}  # by the id of their dataset, so that workers stay between passes


def load(dataset: Any, jobs: list[tuple[str, Any]]) -> Iterator[Any]:
    if id(dataset) not in LOADERS:
        cleanup.callback(LOADERS.clear)
        LOADERS[id(dataset)] = DataLoader(
            Reader(dataset),
            batch_size=None,
            sampler=[],
            num_workers=WORKERS * GPUS,
            collate_fn=default_collate,
            pin_memory=args.device == "cuda",
            persistent_workers=WORKERS > 0,
        )
    loader = LOADERS[id(dataset)]
    # A loader's sampler cannot be replaced, so its list is filled for each pass.
    loader.sampler[:] = jobs[:3] if args.smoke else jobs
    return (moved(batch, args.device) for batch in loader)


def train_batches(dataset: Any, epoch: int, steps: int) -> Iterator[Any]:
    """The batches of one epoch."""
    order = np.random.RandomState([args.seed, epoch]).permutation(len(dataset))
    size = BATCH_SIZE * GPUS
    jobs = []
    for step in range(steps):
        share = order[step * size : (step + 1) * size]
        jobs.append((f"{args.seed} load {epoch * steps + step} 0", share.tolist()))
    for iteration, batch in enumerate(load(dataset, jobs), epoch * steps):
        reseed(args.seed, iteration, 0)
        yield batch


def val_batches(dataset: Any) -> Iterator[Any]:
    indices = range(len(dataset))
    if not indices:
        sys.exit("There is nothing to evaluate: the dataset is empty.")
    batches = [indices[start : start + BATCH_SIZE] for start in indices[::BATCH_SIZE]]
    jobs = [(f"{args.seed} evaluate {batch}", batch) for batch in batches]
    for (_, indices), batch in zip(jobs, load(dataset, jobs), strict=False):
        reseed(args.seed, "predict", indices.start)
        yield indices, batch


# --- Small helpers ---


@cache
def warn_once(text: str) -> None:
    logging.getLogger("train").warning(f"WARNING: {text}")


# --- Schedules ---


def linear_warmup(iteration: int, length: int, ratio: float) -> float:
    return ratio + (1 - ratio) * iteration / length if iteration < length else 1.0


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


class MeanParallel(nn.DataParallel):  # type: ignore[type-arg]
    """A DataParallel whose devices may return losses."""

    def gather(self, outputs: Any, output_device: Any) -> Any:
        return merge_outputs(outputs, torch.device(output_device))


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


def step_losses(outputs: Any) -> dict[str, Any]:
    """The scalars of mmcv's step result: `loss`, `log_vars` and `num_samples`."""
    if not isinstance(outputs, Mapping) or "log_vars" not in outputs:
        return sum_losses(outputs)
    return scalars(outputs["log_vars"]) | scalars(outputs)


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


class Apply(nn.Module):
    """Runs `function(model, ...)` as a forward pass, where a wrapper can see it."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return function(self.model, *arguments)


NORM_LAYERS = (nn.modules.batchnorm._NormBase, nn.GroupNorm, nn.LayerNorm)


def in_deformable_conv(model: nn.Module, owner: str) -> bool:
    """mmcv's rules for biases leave the offset layer of these alone."""
    parent = model.get_submodule(owner.rpartition(".")[0])
    return bool(owner) and "DeformConv2d" in type(parent).__name__


def is_norm(module: nn.Module) -> bool:
    """timm and transformers have many of their own, which share only a kind of name."""
    names = [kind.__name__ for kind in type(module).__mro__]
    if isinstance(module, NORM_LAYERS) or names[0].endswith(("RMSNorm", "LayerNorm")):
        return True
    is_named = any(re.search(r"Norm|GRN$", name) for name in names)
    sizes = [parameter.shape for parameter in module.parameters(recurse=False)]
    has_no_matrix = all(sum(side > 1 for side in size) <= 1 for size in sizes)
    is_layer = isinstance(module, (nn.Linear, nn.modules.conv._ConvNd))
    return is_named and has_no_matrix and not is_layer


# --- Scorers ---

Gather = Callable[[Any], list[Any]]


def alone(value: Any) -> list[Any]:
    """Gathers `value` from all processes, where there is only this one."""
    return [value]


class Means:
    """Weighted means by name. Not every batch or rank needs to give every name."""

    def __init__(self, sums_loss: bool = False) -> None:
        self.sums_loss = sums_loss  # Its batches' losses are sums, and so is the set's.
        self.totals: Any = Counter[str]()
        self.counts = Counter[str]()

    def add(self, values: Mapping[str, Any], weight: Any) -> None:
        weight = weight and float(values.get("num_samples", weight))
        for name, value in values.items():
            if name == "loss" and self.sums_loss and weight:
                self.totals[name] += float(value)
            elif name != "num_samples" and weight:
                self.totals[name] += float(value) * weight
                self.counts[name] += weight

    def result(self, gather: Gather = alone) -> dict[str, float]:
        totals = Counter[str]()
        counts = Counter[str]()
        for own_totals, own_counts in gather((self.totals, self.counts)):
            totals.update(own_totals)
            counts.update(own_counts)
        return {name: totals[name] / counts.get(name, 1) for name in totals}


def with_values(metrics: Mapping[str, float]) -> dict[str, float]:
    """A metric without ground truth has none."""
    return {name: value for name, value in metrics.items() if math.isfinite(value)}


# --- Flags, logs and checkpoints. Code from here on changes no result. ---


def parse_flags(argv: list[str] | None) -> None:
    parser = argparse.ArgumentParser(allow_abbrev=False)
    add = parser.add_argument
    add(
        "--work-dir",
        type=Path,
        default="work_dirs/non_dist_workflow",
        help="folder of the run",
    )
    add("--seed", type=int, default=0, help="everything random follows from it")
    add("--device", default="auto", choices=["auto", "cpu", "cuda", "mps"])
    add("--resume-from", type=Path, help="resume from here, even after a change")
    add("--fresh", action="store_true", help="move the old run aside, and start over")
    add("--smoke", action="store_true", help="a short trial in a temporary folder")
    vars(args).update(vars(parser.parse_args(argv)))
    if args.fresh and args.resume_from:
        parser.error("Give --fresh or --resume-from, and not both.")


def detached(losses: dict[str, Any]) -> dict[str, Any]:
    """Losses wait on their device until a line of the log is due, so no step stalls."""
    values = scalars(losses)
    values.pop("num_samples", None)
    return {
        k: v.detach().clone() if torch.is_tensor(v) else v for k, v in values.items()
    }


def mean_losses(history: list[dict[str, Any]]) -> dict[str, float]:
    numbers = [(name, float(step[name])) for step in history for name in step]
    by_name = defaultdict(list)
    for name, number in numbers:
        if "loss" in name and not math.isfinite(number):
            sys.exit(f"`{name}` is {number}. The last checkpoint is untouched.")
        by_name[name].append(number)
    return {name: sum(own) / len(own) for name, own in by_name.items()}


class Log:
    """Prints lines, and adds them to train.log.json. After a kill, steps repeat."""

    def __init__(self, done: int, last: int, steps: int, run: dict[str, Any]) -> None:
        self.done = done
        self.last = last
        self.steps = steps
        self.started = time.monotonic()
        flags = vars(args)
        script = [__file__, zlib.crc32(SOURCE)]
        self.write("start", done, script=script, flags=flags, **run)

    def write(self, mode: str, step: int, /, **values: Any) -> None:
        self.reached = step
        if mode == "val":
            values = with_values(values)
            own_file("metrics.json").write_text(json.dumps(values))
        record = {"mode": mode, "epoch": math.ceil(step / self.steps), "step": step}
        with own_file("train.log.json").open("a") as file:
            print(json.dumps(record | values, default=str), file=file)
        words = [f"{k} {v:.4g}" for k, v in values.items() if isinstance(v, float)]
        if mode == "train":
            pace = (time.monotonic() - self.started) / (step - self.done)
            words.append(f"{pace * (self.last - step) / 60:.1f} minutes left")
        place = f"{mode} epoch {record['epoch']}  step {step}/{self.last}"
        print(time.strftime("%X"), place, *words, sep="  ", flush=True)


def read_checkpoint(path: Path) -> Any:
    try:
        return torch.load(path, "cpu", weights_only=True)
    except Exception as error:  # noqa: BLE001 - A damaged file can raise anything.
        sys.exit(f"Cannot read {path}: {error!r}")


def describe_run(datasets: Sequence[Any]) -> dict[str, Any]:
    """A run resumes by itself only while this, its flags and its modules are the same."""
    code = SOURCE.decode("utf-8-sig").partition("\n# --- Flags")[0]
    code = re.sub(r"(?m)^\w+ = .*# changes no result", "", code)
    facts = []
    for key, dataset in zip(["data.train", "data.val"], datasets, strict=False):
        facts.append(f"samples in {key}: {len(dataset)}")
        facts.append(f"classes of {key}: {classes_of(dataset)}")
    lines = ast.unparse(bare_code(code)).splitlines()
    return {"code": lines, "datasets": facts}


OWN_FILES = r"(latest|best|(epoch|iter)_\d+)\.pth|(train\.log|metrics|status)\.json"


@cache
def lock_file() -> int:
    lock = os.open(args.work_dir / ".lock", os.O_RDWR | os.O_CREAT, 0o666)
    cleanup.callback(os.close, lock)
    cleanup.callback(lock_file.cache_clear)
    return lock


def own_file(name: str) -> Path:
    """A path to write to. Once the lock's file is gone, another job may have the folder."""
    lock = args.work_dir / ".lock"
    if not (lock.exists() and os.path.samestat(lock.stat(), os.fstat(lock_file()))):
        sys.exit(f"{args.work_dir} was deleted or moved while this job ran.")
    return args.work_dir / name


def claim_work_dir() -> None:
    lock = lock_file()
    try:
        os.lockf(lock, os.F_TLOCK, 0)  # It lasts until it is closed, or a kill.
    except (BlockingIOError, PermissionError):
        sys.exit(f"{args.work_dir} is in use by {os.read(lock, 99).decode().strip()}.")
    except (AttributeError, OSError):
        print(f"WARNING: {args.work_dir} has no locks. Start no second job in it.")
    os.write(lock, f"process {os.getpid()} on {platform.node()}".ljust(99).encode())
    # A launcher that restarts the job repeats its flags, and --fresh with them.
    if args.fresh and os.getenv("SLURM_RESTART_COUNT", "0") == "0":
        aside = args.work_dir / f"replaced_{time.time_ns()}"
        aside.mkdir()
        for path in list(args.work_dir.iterdir()):
            if re.fullmatch(OWN_FILES, path.name):
                path.rename(aside / path.name)
        if (args.work_dir / "test/metrics.json").exists():
            (args.work_dir / "test").rename(aside / "test")
        print(f"The old run is now in {aside}.")


class Checkpoints:
    """Saves and restores each part of `state`. They all have a state_dict."""

    def __init__(self, state: dict[str, Any], steps: int, *datasets: Any) -> None:
        self.state = state
        self.steps = steps
        self.latest = args.work_dir / "latest.pth"
        harmless = ["work_dir", "device", "resume_from", "fresh", "smoke", "test"]
        self.flags = {k: v for k, v in vars(args).items() if k not in harmless}
        self.run = describe_run(datasets)
        self.experiment = [*self.run["code"], *self.run["datasets"]]
        self.experiment += [f"flags {self.flags}"]
        self.modules = Modules(["."])
        names = {p: name for name, p in state["state_dict"].named_parameters()}
        self.layout: Any = [type(state["optimizer"]).__name__]  # what its state fits
        for group in state["optimizer"].param_groups:
            own = [(names.get(p), p.data.stride()) for p in group["params"]]
            self.layout.append(own)
        modules = nn.ModuleList(p for p in state.values() if isinstance(p, nn.Module))
        trained = {p for g in state["optimizer"].param_groups for p in g["params"]}
        if not trained <= set(modules.parameters()):
            sys.exit(
                "A resume would reset a trained parameter. Add its module to `state`."
            )
        self.classes = classes_of(datasets[0])
        claim_work_dir()

    def save(self, iteration: int) -> None:
        model = self.state["state_dict"]
        if not all(p.isfinite().all() for p in model.parameters() if p.requires_grad):
            sys.exit("The weights are not finite. The last checkpoint is untouched.")
        checkpoint = {name: part.state_dict() for name, part in self.state.items()}
        checkpoint["meta"] = {"epoch": iteration // self.steps, "iter": iteration}
        checkpoint["meta"]["CLASSES"] = self.classes
        checkpoint["experiment"] = self.experiment
        checkpoint["modules"] = self.modules.state_dict()
        checkpoint["layout"] = self.layout
        checkpoint["flags"] = self.flags
        checkpoint["resumed_from"] = str(args.resume_from)
        unfinished = own_file("latest.tmp")
        with unfinished.open("wb") as file:
            torch.save(checkpoint, file)
            file.flush()
            os.fsync(file.fileno())
        unfinished.replace(self.latest)  # A kill leaves the old file or the new one.

    def resume(self, last: int) -> int:
        """Load the last checkpoint, if there is one. Gives the iterations done."""
        path = self.latest if self.latest.exists() else args.resume_from
        if not path:
            return 0
        checkpoint = read_checkpoint(path)
        remedy = "Give another --work-dir, or --fresh to move that run aside"
        if "experiment" not in checkpoint:
            sys.exit(f"{path} needs `script: full`, or is no checkpoint. {remedy}.")
        is_named = args.resume_from and args.resume_from.resolve() == path.resolve()
        # A run that began with --resume-from continues when that command is repeated.
        is_repeat = str(args.resume_from) == checkpoint["resumed_from"]
        if args.resume_from and not (is_named or is_repeat):
            sys.exit(f"That would overwrite {path}. Give another --work-dir.")
        lines = unified_diff(checkpoint["experiment"], self.experiment, n=0)
        changes = "".join(f"{line}\n" for line in list(lines)[2:] if line[0] != "@")
        for name in self.modules.changed_since(checkpoint["modules"]):
            changes += f"{name} has changed\n"
        if changes and not is_named:
            remedy += f", or --resume-from {path} to continue"
            sys.exit(f"The experiment has changed:\n{changes}{remedy}.")
        if changes:
            print(f"Continuing after these changes:\n{changes}")
        if checkpoint["layout"] != self.layout:
            sys.exit("Another optimizer, or other parameters, need `script: full`.")
        if changes:  # The new learning rate wins.
            ours = self.state["optimizer"].state_dict()
            checkpoint["optimizer"]["param_groups"] = ours["param_groups"]
        done = checkpoint["meta"]["epoch"] * self.steps
        if changes and done >= last:
            sys.exit(f"{path} has nothing left to train under these changes.")
        for name, part in self.state.items():
            if name in checkpoint:
                part.load_state_dict(checkpoint[name])
        if path != self.latest:
            self.save(done)  # From now on, this folder has the run.
        return done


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


if __name__ == "__main__":
    main()
