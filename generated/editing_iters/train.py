# /// script
# requires-python = ">=3.10"
# dependencies = ["numpy", "pillow>=10.1", "torch>=2.4"]
# ///
"""Train editing_iters.

    python train.py
    torchrun --nproc-per-node N train.py

Kill it at any time: the same command continues from the last checkpoint, and ends with
the weights of an unbroken run.
Rendered from editing_iters.yaml. To keep edits of this file, use `specgen render --merge`.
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
import shutil
import sys
import time
import zlib
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence, Sized
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from difflib import unified_diff
from functools import cache
from itertools import chain
from numbers import Real
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from torch import distributed as dist
from torch.nn.functional import interpolate, pad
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

from examples.shape_models import Restorer
from examples.shapes import Blurred

BATCH_SIZE = 4
WORKERS = 0  # changes no result
ITERS = 30
DISCRIMINATOR_LR = 0.001
GENERATOR_LR = 0.005
EVAL_CHANNEL = "rgb"
EVAL_CROP_BORDER = 0
EVAL_DATA_RANGE = 1.0
EVAL_EVERY_ITERS = 10
EVAL_QUANTIZE = True
CHECKPOINT_EVERY_ITERS = 10  # changes no result
LOG_EVERY_ITERS = 5  # changes no result
VISUAL_BGR = False  # changes no result
VISUAL_DIR = "visuals"  # changes no result
VISUAL_EVERY_ITERS = 10  # changes no result
VISUAL_NAMES = ["blurred", "output", "sharp"]  # changes no result
VISUAL_RANGE = [0, 1]  # changes no result
RESUME_OPTIMIZER = (
    False  # changes no result  # under --resume-from; a killed run always gets it back
)

RANK = int(os.getenv("RANK", "0"))
RANKS = int(os.getenv("WORLD_SIZE", "1"))
SOURCE = Path(__file__).read_bytes()  # as it was when this run started
args = argparse.Namespace()  # filled by parse_flags
cleanup = ExitStack()  # what to undo when main ends


def build_model() -> nn.Module:
    return Restorer()


def build_train_set() -> Any:
    return Blurred(count=48)


def build_val_set() -> Any:
    return Blurred(count=3, seed=1)


def build_discriminator_optimizer(model: nn.Module) -> Optimizer:
    model = model.get_submodule("discriminator")
    return torch.optim.Adam(
        model.parameters(), lr=DISCRIMINATOR_LR, fused=args.device != "mps"
    )


def build_generator_optimizer(model: nn.Module) -> Optimizer:
    model = model.get_submodule("generator")
    return torch.optim.Adam(
        model.parameters(), lr=GENERATOR_LR, fused=args.device != "mps"
    )


def compute_losses(model: Any, batch: Any, optimizer: Any) -> dict[str, Any]:
    outputs = model.train_step(batch, optimizer)
    return with_outputs(step_losses(outputs), outputs)


def train(model: nn.Module) -> nn.Module:
    optimizers = Optimizers()
    optimizers["discriminator"] = build_discriminator_optimizer(model)
    optimizers["generator"] = build_generator_optimizer(model)
    copy_from_rank_0(chain(model.parameters(), model.buffers()))
    if RANKS > 1:  # The model calls backward, and steps right after it.
        after_each_backward(model, average_gradients)
    train_set = seeded(build_train_set)
    val_set = seeded(build_val_set)
    if isinstance(train_set, torch.utils.data.IterableDataset):
        sys.exit("data.train is a stream, which needs `script: full`.")
    require_classes(classes_of(train_set), val_set, "data.val")
    require_held_out(val_set, "data.val", seeded, lambda: train_set)
    steps = math.ceil(len(train_set) / (BATCH_SIZE * RANKS))  # in an epoch
    state = {
        "state_dict": model,
        "optimizer": optimizers,
        "gradients": OnEachRank(Gradients(model)),
    }
    # Add what else must survive a kill, as in `state["name"] = module`.
    checkpoints = Checkpoints(state, steps, train_set, val_set)
    done = checkpoints.resume(ITERS)
    last = ITERS
    if args.smoke:
        last = min(last, done + 3)
    log = Log(done, last, steps, checkpoints.run)

    history = []  # since the last line of the log
    for epoch in range(done // steps, math.ceil(last / steps)):
        iterations = range(max(done, epoch * steps), min(last, (epoch + 1) * steps))
        model.train()
        batches = train_batches(train_set, iterations, steps)
        for iteration, batch in enumerate(batches, iterations.start + 1):
            # The model calls backward and steps its optimizers itself.
            losses = compute_losses(model, batch, optimizers)

            is_last = iteration == last
            history.append(detached(losses))
            if iteration % LOG_EVERY_ITERS == 0 or is_last:
                values = mean_losses(history)
                for name, optimizer in optimizers.items():
                    values[f"lr.{name}"] = optimizer.param_groups[0]["lr"]
                log.write("train", iteration, **values)
                history.clear()
            if RANK == 0 and (iteration % VISUAL_EVERY_ITERS == 0 or is_last):
                folder = args.work_dir / VISUAL_DIR
                save_grid(
                    folder, iteration, losses, VISUAL_NAMES, VISUAL_RANGE, VISUAL_BGR
                )
            if iteration % EVAL_EVERY_ITERS == 0 or is_last:
                with left_as_it_was(model):
                    metrics = evaluate(model, val_set)
                log.write("val", iteration, **metrics)
            if iteration % CHECKPOINT_EVERY_ITERS == 0 or is_last:
                checkpoints.save(iteration)
    log.write("finished", log.reached, modules=checkpoints.modules.state_dict())
    return model


def predict(model: Any, batch: Any) -> tuple[Any, Any]:
    inputs, targets = split_batch(batch)
    return model(inputs), targets


@torch.no_grad()
def evaluate(model: nn.Module, dataset: Any) -> dict[str, float]:
    copy_from_rank_0(model.buffers())  # Its BatchNorm statistics are the ones saved.
    model.eval()
    means = Means()
    pixels = Pixels(EVAL_DATA_RANGE, EVAL_CROP_BORDER, EVAL_CHANNEL, EVAL_QUANTIZE)
    pictures = args.work_dir / ("images" if args.test else "eval_visuals")
    for indices, batch in val_batches(dataset):
        predictions, targets = predict(model, batch)
        require_one_each(predictions, indices)
        for pair in pixels.pairs(predictions, targets):
            means.add({"psnr": psnr(*pair), "ssim": ssim(*pair)}, 1)
        for index, prediction in zip(indices, predictions, strict=True):
            save_image(pictures, index, prediction, EVAL_DATA_RANGE)
    return means.result(gather)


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
    if args.test:
        args.work_dir /= "test"
    args.work_dir.mkdir(parents=True, exist_ok=True)
    set_up_process()
    model = seeded(build_model).to(args.device)
    if args.test:
        checkpoint = read_checkpoint(args.test)
        model.load_state_dict(checkpoint.get("state_dict", checkpoint))
        dataset = seeded(build_val_set)
        trained_classes = checkpoint.get("meta", {}).get("CLASSES") or []
        require_classes(trained_classes, dataset, "the test's data")
        warn_of_edits(Modules(["."]), checkpoint)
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
    else:
        model = train(model)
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


def copy_from_rank_0(tensors: Iterator[Tensor]) -> None:
    if RANKS > 1:
        for tensor in tensors:
            dist.broadcast(tensor.data, 0)


def average_gradients(parameters: list[Tensor]) -> None:
    """DDP follows one backward pass in an iteration. This serves for several."""
    if RANKS > 1:
        has_gradient = [int(p.grad is not None) for p in parameters]
        users = torch.tensor(has_gradient, device=args.device)
        dist.all_reduce(users)
        average_used_gradients(parameters, users.tolist())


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


LOADERS = {}  # by the id of their dataset, so that workers stay between passes


def load(dataset: Any, jobs: list[tuple[str, Any]]) -> Iterator[Any]:
    if WORKERS:  # Before Python 3.12, a fork can hang while gloo is busy.
        time.sleep(0.005)
    if id(dataset) not in LOADERS:
        cleanup.callback(LOADERS.clear)
        LOADERS[id(dataset)] = DataLoader(
            Reader(dataset),
            batch_size=None,
            sampler=[],
            num_workers=WORKERS,
            collate_fn=default_collate,
            pin_memory=args.device == "cuda",
            persistent_workers=WORKERS > 0,
        )
    loader = LOADERS[id(dataset)]
    # A loader's sampler cannot be replaced, so its list is filled for each pass.
    loader.sampler[:] = jobs[:3] if args.smoke else jobs
    return (moved(batch, args.device) for batch in loader)


def train_batches(dataset: Any, iterations: range, steps: int) -> Iterator[Any]:
    """This rank's share of each batch of one epoch, or of a part of it."""
    epoch = iterations.start // steps
    order = np.random.RandomState([args.seed, epoch]).permutation(len(dataset))
    size = BATCH_SIZE * RANKS
    order = np.resize(order, math.ceil(len(order) / RANKS) * RANKS)  # equal shares
    jobs = []
    for iteration in iterations:
        start = iteration % steps * size
        indices = order[start : start + size].reshape(RANKS, -1)[RANK]
        jobs.append((f"{args.seed} load {iteration} {RANK}", indices.tolist()))
    for iteration, batch in enumerate(load(dataset, jobs), iterations.start):
        reseed(args.seed, iteration, RANK)
        yield batch


def val_batches(dataset: Any) -> Iterator[Any]:
    """This rank's batches. Each sample is scored once, by any number of ranks."""
    indices = range(len(dataset))
    if not indices:
        sys.exit("There is nothing to evaluate: the dataset is empty.")
    batches = [indices[start : start + BATCH_SIZE] for start in indices[::BATCH_SIZE]]
    jobs = [(f"{args.seed} evaluate {batch}", batch) for batch in batches[RANK::RANKS]]
    for (_, indices), batch in zip(jobs, load(dataset, jobs), strict=False):
        reseed(args.seed, "predict", indices.start)
        yield indices, batch


# --- Small helpers ---


@cache
def warn_once(text: str) -> None:
    logging.getLogger("train").warning(f"WARNING: {text}")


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


def with_outputs(losses: dict[str, Any], outputs: Any) -> dict[str, Any]:
    """The losses together with all else that the step returned, for hooks to see."""
    return {**outputs, **losses} if isinstance(outputs, Mapping) else losses


def average_used_gradients(parameters: Sequence[Tensor], users: Sequence[int]) -> None:
    """`users` counts, for each parameter, the ranks on which it has a gradient."""
    gradients = []
    for parameter, count in zip(parameters, users, strict=True):
        if count:
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
            gradients.append(parameter.grad)
    if gradients:
        flat = torch.cat([gradient.flatten() for gradient in gradients])
        flat /= dist.get_world_size()
        dist.all_reduce(flat)
        means = flat.split([gradient.numel() for gradient in gradients])
        for gradient, mean in zip(gradients, means, strict=True):
            gradient.copy_(mean.view_as(gradient))


def on_gradient(parameter: Tensor, action: Callable[[Tensor], None]) -> None:
    parameter.register_post_accumulate_grad_hook(action)


def after_each_backward(model: nn.Module, action: Callable[[Any], None]) -> None:
    """Call `action` with the model's parameters, once a backward pass has ended."""
    parameters = [
        p for p in model.parameters() if p.is_floating_point() or p.requires_grad
    ]
    is_queued = False

    def finish() -> None:
        nonlocal is_queued
        is_queued = False
        action(parameters)

    def queue(_: Tensor) -> None:
        nonlocal is_queued
        if not is_queued:
            is_queued = True
            torch.autograd.Variable._execution_engine.queue_callback(finish)

    for parameter in parameters:
        trains = parameter.requires_grad
        parameter.requires_grad_()  # A frozen one takes no hook, but may train later.
        on_gradient(parameter, queue)
        parameter.requires_grad_(trains)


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


# --- Scorers ---

Gather = Callable[[Any], list[Any]]


def alone(value: Any) -> list[Any]:
    """Gathers `value` from all processes, where there is only this one."""
    return [value]


@dataclass
class Pixels:
    """Which pixels of an image are scored, on a scale from 0 to 255."""

    data_range: float
    crop_border: int
    channel: str
    quantize: bool

    def of(self, image: Tensor) -> Tensor:
        """The axes of the result are frame, channel, row and column."""
        pixels = image.cpu().double() * (255 / self.data_range)
        pixels = pixels.reshape(-1, *(1, *image.shape)[-3:])
        if self.quantize:
            pixels = pixels.clamp(0, 255).round()
        if self.channel == "y" and pixels.shape[1] == 3:
            red, green, blue = pixels.split(1, dim=1)
            pixels = 16 + (65.481 * red + 128.553 * green + 24.966 * blue) / 255
        border = self.crop_border
        height, width = pixels.shape[-2:]
        if 2 * border >= min(height, width):
            raise ValueError(f"`eval.crop_border` leaves nothing of {image.shape}.")
        return pixels[..., border : height - border, border : width - border]

    def require_in_range(self, target: Tensor) -> None:
        """Clamping and rounding would spoil an image that has another range."""
        is_outside = (target / self.data_range - 0.5).abs().max() > 0.75
        is_dim = target.max() <= 1 < self.data_range / 100 and (target % 1).any()
        if self.quantize and (is_outside or is_dim):
            raise ValueError(
                f"A target runs from {target.min():g} to {target.max():g}. "
                "Set `eval.data_range`, or `eval.quantize: false`."
            )

    def pairs(self, predictions: Any, targets: Any) -> Iterator[tuple[Tensor, Tensor]]:
        for prediction, target in zip(predictions, targets, strict=True):
            if prediction.shape != target.shape:
                raise ValueError(
                    f"The output is {prediction.shape}, the target {target.shape}."
                )
            self.require_in_range(target)
            yield self.of(prediction), self.of(target)


def psnr(output: Tensor, target: Tensor) -> float:
    """At most 100 dB, so that one identical image does not make the mean infinite."""
    errors = (output - target).square().mean((1, 2, 3)) / 255**2
    return float(-10 * errors.clamp(min=1e-10).log10().mean())


def ssim(output: Tensor, target: Tensor) -> float:
    """With an 11 x 11 Gaussian window of sigma 1.5, wherever all of it fits."""
    if min(output.shape[-2:]) < 11:
        raise ValueError(
            f"SSIM needs 11 x 11 pixels, but has {list(output.shape[-2:])}."
        )
    window = (-torch.arange(-5, 6).double().square() / (2 * 1.5**2)).softmax(0)

    def blur(image: Tensor) -> Tensor:
        for axis in (-2, -1):  # `conv2d` is several times slower in float64.
            length = image.shape[axis] - 10
            total = image.narrow(axis, 0, length) * window[0]
            for shift in range(1, 11):
                total.add_(
                    image.narrow(axis, shift, length), alpha=float(window[shift])
                )
            image = total
        return image

    output_mean = blur(output)
    target_mean = blur(target)
    product = output_mean * target_mean
    squares = output_mean**2 + target_mean**2
    covariance = blur(output * target) - product
    variances = blur(output**2 + target**2) - squares
    c1 = (0.01 * 255) ** 2
    c2 = (0.03 * 255) ** 2
    luminance = (2 * product + c1) / (squares + c1)
    structure = (2 * covariance + c2) / (variances + c2)
    return float((luminance * structure).mean())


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


def save_grid(
    folder: Path,
    iteration: int,
    outputs: Mapping[str, Any],
    names: Sequence[str],
    limits: Sequence[float],
    bgr: bool,
) -> None:
    """A row for each of the first 8 samples, and a column for each name."""
    found = {**outputs.get("results", {}), **outputs}  # mmedit nests them in `results`.
    if missing := [name for name in names if name not in found]:
        raise KeyError(
            f"The visual hook needs {missing}, but a step gives {list(found)}."
        )
    batches = [found[name][:8].detach().float().cpu() for name in names]
    batches = [batch[:, None] if batch.dim() == 3 else batch for batch in batches]
    size = max(batch.shape[-2:] for batch in batches)
    columns = [interpolate(batch, size).expand(-1, 3, -1, -1) for batch in batches]
    framed = [pad(column, (1, 1, 1, 1), value=sum(limits) / 2) for column in columns]
    grid = torch.cat(torch.cat(framed, -1).unbind(), -2)
    save_picture(
        as_picture(grid.flip(0) if bgr else grid, *limits), folder, f"iter_{iteration}"
    )


# --- Flags, logs and checkpoints. Code from here on changes no result. ---


def parse_flags(argv: list[str] | None) -> None:
    parser = argparse.ArgumentParser(allow_abbrev=False)
    add = parser.add_argument
    add(
        "--work-dir",
        type=Path,
        default="work_dirs/editing_iters",
        help="folder of the run",
    )
    add("--seed", type=int, default=0, help="everything random follows from it")
    add("--device", default="auto", choices=["auto", "cpu", "cuda", "mps"])
    add("--resume-from", type=Path, help="resume from here, even after a change")
    add("--fresh", action="store_true", help="move the old run aside, and start over")
    add("--smoke", action="store_true", help="a short trial in a temporary folder")
    add("--test", type=Path, help="score this checkpoint, and train nothing")
    if tested := parser.parse_args(argv).test:
        flags = flags_in(read_checkpoint(tested))
        parser.set_defaults(**flags)
        print(f"Unless they are given, these flags are the tested run's: {flags}")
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
    for name, number in chain(*gather(numbers)):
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
        if RANK > 0:
            return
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


class Optimizers(dict[str, Optimizer]):
    """One for each sub-module, by its name."""

    def state_dict(self) -> dict[str, Any]:
        return {name: optimizer.state_dict() for name, optimizer in self.items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, optimizer in self.items():
            optimizer.load_state_dict(state[name])


@dataclass
class Gradients:
    """What has been accumulated when a checkpoint falls between two updates."""

    model: nn.Module

    def state_dict(self) -> dict[str, Tensor]:
        named = self.model.named_parameters()
        return {name: p.grad for name, p in named if p.grad is not None}

    def load_state_dict(self, gradients: dict[str, Tensor]) -> None:
        for name, gradient in gradients.items():
            self.model.get_parameter(name).grad = gradient.to(args.device)


@dataclass
class OnEachRank:
    """Saves a part whose state differs from rank to rank."""

    part: Any

    def state_dict(self) -> list[Any]:
        return gather(moved(self.part.state_dict(), "cpu"))

    def load_state_dict(self, states: list[Any]) -> None:
        self.part.load_state_dict(states[RANK % len(states)])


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
    return {"code": lines, "datasets": facts, "ranks": RANKS}


OWN_FILES = r"(latest|best|(epoch|iter)_\d+)\.pth|(train\.log|metrics|status)\.json|(eval_)?visuals"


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
    counts = ("TORCHELASTIC_RESTART_COUNT", "SLURM_RESTART_COUNT")
    if args.fresh and all(os.getenv(name, "0") == "0" for name in counts):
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
        self.experiment += [f"flags {self.flags}", f"{RANKS} ranks"]
        self.modules = Modules(["."])
        names = {p: name for name, p in state["state_dict"].named_parameters()}
        self.layout: Any = {}  # An optimizer's state fits only the same parameters.
        for module, optimizer in state["optimizer"].items():
            self.layout[module] = [type(optimizer).__name__]
            for group in optimizer.param_groups:
                own = [(names.get(p), p.data.stride()) for p in group["params"]]
                self.layout[module].append(own)
        modules = nn.ModuleList(p for p in state.values() if isinstance(p, nn.Module))
        groups = [g for each in state["optimizer"].values() for g in each.param_groups]
        trained = {p for g in groups for p in g["params"]}
        if not trained <= set(modules.parameters()):
            sys.exit(
                "A resume would reset a trained parameter. Add its module to `state`."
            )
        self.classes = classes_of(datasets[0])
        if RANK == 0:
            claim_work_dir()

    def save(self, iteration: int) -> None:
        model = self.state["state_dict"]
        if not all(p.isfinite().all() for p in model.parameters() if p.requires_grad):
            sys.exit("The weights are not finite. The last checkpoint is untouched.")
        copy_from_rank_0(model.buffers())  # as a resumed run would have them
        checkpoint = {name: part.state_dict() for name, part in self.state.items()}
        if RANK > 0:
            return
        checkpoint["meta"] = {"epoch": iteration // self.steps, "iter": iteration}
        checkpoint["meta"]["part_of_epoch"] = iteration % self.steps / self.steps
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
        path = gather(self.latest if self.latest.exists() else args.resume_from)[0]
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
        if is_named and (changes or not is_repeat) and not RESUME_OPTIMIZER:
            del checkpoint["optimizer"]
        elif checkpoint["layout"] != self.layout:
            sys.exit("Another optimizer, or other parameters, need `script: full`.")
        elif changes:  # The new learning rate wins.
            for name, ours in self.state["optimizer"].state_dict().items():
                checkpoint["optimizer"][name]["param_groups"] = ours["param_groups"]
        done = checkpoint["meta"]["iter"]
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


if __name__ == "__main__":
    main()
