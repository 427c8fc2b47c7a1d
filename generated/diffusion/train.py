# /// script
# requires-python = ">=3.10"
# dependencies = ["numpy", "torch>=2.4"]
# ///
"""Train diffusion.

    python train.py
    torchrun --nproc-per-node N train.py

Kill it at any time: the same command continues from the last checkpoint, and ends with
the weights of an unbroken run.
Rendered from diffusion.yaml. To keep edits of this file, use `specgen render --merge`.
"""

import argparse
import ast
import copy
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
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from difflib import unified_diff
from functools import cache, cached_property, partial
from importlib import import_module
from itertools import chain
from numbers import Real
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch import distributed as dist
from torch.nn.functional import embedding, pad
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils.parametrizations import _SpectralNorm
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.utils.data import DataLoader, Dataset, default_collate, get_worker_info

if tuple(map(int, torch.__version__.split(".")[:2])) < (2, 4):
    sys.exit("This script needs torch 2.4. The spec's `torch` sets an older one.")
sys.path.insert(0, os.getcwd())  # Import from the launch folder, as `python -m` does.

from examples.diffusion import Denoiser, LogSamples, digits

BATCH_SIZE = 32
WORKERS = 0  # changes no result
EPOCHS = 40
LR = 0.003
LOG_EVERY_ITERS = 50  # changes no result
EMA_MOMENTUM = 0.005
EMA_WARM_UP = 100

RANK = int(os.getenv("RANK", "0"))
RANKS = int(os.getenv("WORLD_SIZE", "1"))
SOURCE = Path(__file__).read_bytes()  # as it was when this run started
args = argparse.Namespace()  # filled by parse_flags
cleanup = ExitStack()  # what to undo when main ends


def build_model() -> nn.Module:
    return Denoiser(width=256)


def build_train_set() -> Any:
    return digits()


def build_hooks() -> list[Any]:
    return [
        LogSamples(),
    ]


def compute_losses(model: Any, batch: Any) -> dict[str, Any]:
    outputs = call_with_batch(model, batch)
    return with_outputs(sum_losses(outputs), outputs)


def start_average(model: nn.Module) -> nn.Module:
    if any(p.dtype in (torch.float16, torch.bfloat16) for p in model.parameters()):
        sys.exit("An average of 16-bit parameters needs `script: full`.")
    averaged = seeded(build_model).to(args.device)
    averaged.load_state_dict(model.state_dict())
    return averaged


@torch.no_grad()
def update_average(averaged: nn.Module, model: nn.Module, updates: int) -> None:
    """`updates` counts the earlier ones, and `rate` is the weight of the new value."""
    rate = warmed_rate(EMA_MOMENTUM, EMA_WARM_UP, updates)
    torch._foreach_lerp_(list(averaged.parameters()), list(model.parameters()), rate)


def copy_buffers(averaged: nn.Module, model: nn.Module) -> None:
    """Buffers, such as BatchNorm's statistics, are not averaged."""
    for twin, buffer in zip(averaged.buffers(), model.buffers(), strict=True):
        twin.data = buffer.clone()
    trained = {k: p for k, p in averaged.named_parameters() if p.requires_grad}
    set_buffers(averaged, fitted_vectors(model, trained))  # of spectral norm


def train(model: nn.Module) -> nn.Module:
    optimizer = torch.optim.AdamW(model.parameters(), lr=LR, fused=args.device != "mps")
    parallel = distribute(model)
    averaged = start_average(model)  # what is scored, and shared
    train_set = seeded(build_train_set)
    if isinstance(train_set, torch.utils.data.IterableDataset):
        sys.exit("data.train is a stream, which needs `script: full`.")
    steps = math.ceil(len(train_set) / (BATCH_SIZE * RANKS))  # in an epoch
    runner = Runner(model, optimizer, train_set, steps, averaged)
    hooks = Hooks(seeded(build_hooks), runner, steps)
    state = {
        "state_dict": averaged,
        "trained": model,
        "optimizer": optimizer,
        "hooks": OnEachRank(hooks),
    }
    # Add what else must survive a kill, as in `state["name"] = module`.
    checkpoints = Checkpoints(state, steps, train_set)
    model.train()
    done = checkpoints.resume(EPOCHS * steps, hooks.begin)
    last = EPOCHS * steps
    if args.smoke:
        last = min(last, done + 3)
    if runner.should_stop:
        last = done
    log = Log(done, last, steps, checkpoints.run)
    hooks.log = log

    history = []  # since the last line of the log
    for epoch in range(done // steps, math.ceil(last / steps)):
        iterations = range(max(done, epoch * steps), min(last, (epoch + 1) * steps))
        begins_epoch = iterations.start % steps == 0  # A resumed run may be inside one.
        if begins_epoch:
            model.train()
        if begins_epoch:
            hooks.call(iterations.start, "before_train_epoch")
        batches = train_batches(train_set, iterations, steps)
        for iteration, batch in enumerate(batches, iterations.start + 1):
            step = iteration - epoch * steps  # It counts from 1 too.
            hooks.call(iteration - 1, "before_train_iter")
            parallel = follow_freezing(parallel)
            losses = compute_losses(parallel, batch)
            losses["loss"].backward()
            optimizer.step()
            runner.set_outputs(losses, batch)
            update_average(averaged, model, iteration - 1)
            hooks.call(iteration - 1, "after_train_iter")
            hooks.call(iteration - 1, "after_update")
            optimizer.zero_grad()  # after the hooks, which may look at gradients

            if step == steps:
                hooks.call(iteration, "after_train_epoch")
            is_last = hooks.ask_to_stop() or iteration == last
            losses = with_void_as_zero(losses, labels_in(batch, model))
            history.append(detached(runner.added_values() | losses))
            if step % LOG_EVERY_ITERS == 0 or step == steps or is_last:
                values = mean_losses(history)
                values["lr"] = optimizer.param_groups[0]["lr"]
                log.write("train", iteration, **values)
                history.clear()
            if step == steps or is_last:
                copy_buffers(averaged, model)
                checkpoints.save(iteration)
            if is_last:
                hooks.call(iteration, "after_run")
                log.last = iteration
                break
        if log.last < last:  # The run has ended early.
            break
    log.write("finished", log.reached, modules=checkpoints.modules.state_dict())
    return averaged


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
    set_up_process()
    model = seeded(build_model).to(args.device)
    model = train(model)
    if RANKS > 1:
        time.sleep(0.05)  # torch 2.4 deadlocks if gloo is still tidying up.
        dist.destroy_process_group()
    return model


# --- Hooks ---


class Runner:
    """What a hook is called with. It has mmcv's names, and its counters start at 0."""

    def __init__(
        self,
        model: nn.Module,
        optimizer: Any,
        dataset: Any,
        steps: int,
        twin: nn.Module,
    ) -> None:
        if not hasattr(model, "module"):
            vars(model)["module"] = model  # mmcv's model was always wrapped.
        self.model = model
        self.optimizer = optimizer
        self.data_loader = loader_for_hooks(dataset, steps, BATCH_SIZE)
        self.mode: str | None = None
        self.epoch = self.iter = self.inner_iter = 0
        self.max_epochs = EPOCHS
        self.max_iters = EPOCHS * steps
        self.rank = RANK
        self.world_size = RANKS
        self.work_dir = str(args.work_dir)
        self.logger = logging.getLogger("train")
        self.logger.setLevel("INFO" if RANK == 0 else "ERROR")
        self.logger.handlers = [logging.StreamHandler(sys.stdout)]
        self.logger.propagate = False
        cleanup.callback(self.logger.handlers.clear)
        self._records = HookRecords(args.work_dir, self.rank)
        self.log = self._records.log
        self.log_image = self._records.log_image
        self.averaged = partial(holding_average, model, twin)
        self.metrics = {}
        self.should_stop = False
        vars(self)["outputs"] = None  # until the first step

    def set_outputs(self, losses: dict[str, Any], batch: Any) -> None:
        self._latest = (losses, batch)
        vars(self).pop("outputs", None)

    @cached_property
    def outputs(self) -> dict[str, Any]:
        """Made when a hook asks, since reading a number waits for the device."""
        losses, batch = self._latest
        numbers = {name: float(value) for name, value in detached(losses).items()}
        samples = batch_length(tuple(batch) if isinstance(batch, list) else batch)
        return {"log_vars": numbers, "num_samples": samples} | losses

    def added_values(self) -> dict[str, Any]:
        """The `log_vars`, if a hook has looked at them and so may have added some."""
        seen = self.outputs["log_vars"] if "outputs" in vars(self) else {}
        return seen | self._records.take_from_step()


@contextmanager
def holding_average(model: nn.Module, averaged: nn.Module) -> Iterator[None]:
    """After the block, the model's weights, buffers and modes are as they were."""
    copy_buffers(averaged, model)
    trained = copy.deepcopy(model.state_dict())
    with left_as_it_was(model):
        model.load_state_dict(averaged.state_dict())
        try:
            yield
        finally:
            model.load_state_dict(trained)


def loader_for_hooks(dataset: Any, steps: int, batch_size: int) -> DataLoader:
    """As long as an epoch, but not the one that training reads."""
    indices = np.arange(steps * batch_size) % len(dataset)
    return DataLoader(dataset, batch_size, sampler=indices, collate_fn=default_collate)


class Hooks:
    """Calls the hooks, in order of priority, and keeps their state."""

    def __init__(self, hooks: list[Any], runner: Runner, steps: int) -> None:
        self.hooks = hooks
        self.runner = runner
        self.steps = steps
        self.log: Any = None  # until the opening stages are over
        # A vote on the GPU would wait for the step.
        self.voters: Any = dist.new_group(backend="gloo") if RANKS > 1 else None
        for group in runner.optimizer.param_groups:
            group.setdefault("initial_lr", group["lr"])

    def call(self, done: int, stage: str, among: slice = slice(None)) -> None:
        """`done` counts iterations. A hook may have `after_iter` for `after_train_iter`."""
        runner = self.runner
        runner.iter = done
        runner.epoch = done // self.steps
        if stage in ("after_train_epoch", "after_evaluate"):
            runner.epoch = max(done - 1, 0) // self.steps  # the one just trained
        if "train" in stage or stage == "after_evaluate":
            runner.mode = "train"
        if stage == "before_train_iter":
            runner.inner_iter = done % self.steps
        runner._records.is_in_step = stage.endswith(("train_iter", "update"))
        if not stage.endswith(("iter", "update")):
            reseed(args.seed, stage, done, RANK)
        general = stage.replace("train_", "").replace("val_", "")
        for hook in self.hooks[among]:
            if method := getattr(hook, stage, None) or getattr(hook, general, None):
                method(runner)
        if self.log:
            runner._records.flush(
                done, lambda mode, values: self.log.write(mode, done, **values)
            )

    def begin(
        self, done: int, restore: Callable[[], None], goes_on: bool = False
    ) -> None:
        """A resumed run repeats the opening stages, and `restore` undoes their work."""
        self.call(done, "before_run")
        restore()
        if done % self.steps != 0:
            self.call(done, "before_train_epoch")
            restore()
        if done:
            self.runner._records.forget()
        if goes_on:
            self.runner.should_stop = False

    def ask_to_stop(self) -> bool:
        """Whether a hook has set `should_stop`, on any rank."""
        if RANKS > 1:
            votes = torch.tensor(int(bool(self.runner.should_stop)))
            dist.all_reduce(votes, group=self.voters)
            self.runner.should_stop = bool(votes)
        return bool(self.runner.should_stop)

    def state_dict(self) -> dict[str, Any]:
        named = stateful_hooks(self.hooks)
        states = {name: hook.state_dict() for name, hook in named.items()}
        return {
            "states": states,
            "on_device": placement_of(states),
            "metrics": self.runner.metrics,
            "should_stop": self.runner.should_stop,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.runner.metrics = state["metrics"]
        self.runner.should_stop = state["should_stop"]
        states = placed(copy.deepcopy(state["states"]), state["on_device"], args.device)
        for name, hook in stateful_hooks(self.hooks).items():
            if name in states:
                hook.load_state_dict(states[name])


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


def distribute(model: nn.Module) -> Any:
    if RANKS == 1:
        return model
    parallel = DistributedDataParallel(
        model, gradient_as_bucket_view=args.device == "cuda"
    )
    parallel.broadcast_buffers = False  # `copy_from_rank_0` shares them when needed.
    # DDP regroups gradients after its first pass, which changes how their sums round.
    # With an empty first pass, a resumed run rounds as an unbroken one does.
    if RANKS > 2 and args.device == "cpu":
        parallel.module = nn.Module()
        parallel.module.forward = lambda _: no_loss(model, model.parameters())
        parallel(None).backward()
        parallel.module = model
        model.zero_grad()
    vars(parallel)["trained"] = [p.requires_grad for p in model.parameters()]
    return parallel


def follow_freezing(parallel: Any) -> Any:
    """DDP averages only the parameters that trained when it was made."""
    trained = [p.requires_grad for p in parallel.parameters()]
    if RANKS == 1 or trained == parallel.trained:
        return parallel
    gradients = {parameter: parameter.grad for parameter in parallel.parameters()}
    parallel.zero_grad(set_to_none=True)
    parallel = distribute(parallel.module)
    for parameter, gradient in gradients.items():
        parameter.grad = gradient
    return parallel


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


# --- Small helpers ---


@cache
def warn_once(text: str) -> None:
    logging.getLogger("train").warning(f"WARNING: {text}")


# --- Schedules ---


def warmed_rate(momentum: float, warm_up: int, updates: int) -> float:
    return min(momentum, (1 + updates) / max(warm_up + updates, 1))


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


def batch_length(value: Any) -> int:
    if isinstance(value, list) or (isinstance(value, Tensor) and value.dim() > 0):
        return len(value)
    if not isinstance(value, (Mapping, tuple)):
        return 0
    fields = value.values() if isinstance(value, Mapping) else value
    return max(map(batch_length, fields), default=0)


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


@cache
def predicts_next_token(model: nn.Module) -> bool:
    """A causal language model of Hugging Face has no loss for its first label."""
    for module in model.modules():
        inner: Any = module
        if hasattr(type(inner), "can_generate") and inner.can_generate():
            return not inner.config.is_encoder_decoder
    return False


def labels_in(batch: Any, model: nn.Module) -> Any:
    """Those of a model that takes `labels`, and gives their mean loss."""
    labels: Any = batch.get("labels") if isinstance(batch, Mapping) else None
    if not are_labels(labels):
        return None
    is_shifted = labels.dim() > 1 and predicts_next_token(model)
    return labels[..., 1:] if is_shifted else labels


def scalars(values: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name: value
        for name, value in values.items()
        if isinstance(value, Real) or (isinstance(value, Tensor) and value.numel() == 1)
    }


def call_with_batch(model: Any, batch: Any) -> Any:
    if isinstance(batch, Mapping):
        return model(**batch)
    return model(*batch) if isinstance(batch, (list, tuple)) else model(batch)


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


def with_outputs(losses: dict[str, Any], outputs: Any) -> dict[str, Any]:
    """The losses together with all else that the step returned, for hooks to see."""
    return {**outputs, **losses} if isinstance(outputs, Mapping) else losses


LOG_FIELDS = (
    "mode",
    "epoch",
    "iter",
    "step",
    "lr",
    "momentum",
    "loss",
    "num_samples",
    "grad_norm",
    "time",
    "data_time",
    "memory",
    "skipped",
)


def logged_image(image: Any) -> Any:
    """A PIL image. A tensor has its channels first, and a batch becomes a grid."""
    if hasattr(image, "save"):
        return image.copy()
    if isinstance(image, np.ndarray) and image.ndim > 2:
        image = np.moveaxis(image, -1, -3)
    pixels = torch.as_tensor(image).detach().cpu()
    if pixels.dtype != torch.uint8:
        pixels = (255 * pixels.float().clamp(0, 1)).round().byte()
    batch = pixels[(None,) * (4 - pixels.dim())]
    if pixels.dim() not in (2, 3, 4) or batch.shape[1] not in (1, 3, 4):
        raise ValueError(f"Expected 1, 3 or 4 channels first, but got {pixels.shape}.")
    if len(batch) > 1:
        batch = pad(batch, (1, 1, 1, 1), value=128)
    columns = math.ceil(math.sqrt(len(batch)))
    rows = [torch.cat(row.unbind(), -1) for row in batch.split(columns)]
    rows[-1] = pad(rows[-1], (0, rows[0].shape[-1] - rows[-1].shape[-1]), value=128)
    grid = torch.cat(rows, -2).permute(1, 2, 0).squeeze(2)
    return import_module("PIL.Image").fromarray(grid.numpy())


class HookRecords:
    """Numbers from within a step join its losses. Others get a line of their own."""

    def __init__(self, work_dir: Path, rank: int) -> None:
        self.work_dir = work_dir
        self.rank = rank
        self.is_in_step = False
        self.of_step: dict[str, Any] = {}
        self.numbers: dict[str, float] = {}
        self.images: dict[str, Any] = {}

    def log(self, /, **values: Any) -> None:
        for name, value in values.items():
            is_single = math.prod(getattr(value, "shape", ())) == 1
            if not (is_single and hasattr(value, "__float__")):
                raise ValueError(
                    f"runner.log takes numbers, but `{name}` is {value!r}."
                )
            if name in LOG_FIELDS:
                raise ValueError(f"The log has `{name}` already. Choose another name.")
            if self.is_in_step:  # A tensor is read later, so that no step waits.
                is_tensor = torch.is_tensor(value)
                self.of_step[name] = (
                    value.detach().clone() if is_tensor else float(value)
                )
            else:
                self.numbers[name] = float(value)

    def log_image(self, name: str, image: Any) -> None:
        if self.rank == 0:
            self.images[re.sub(r"[^\w-]", "_", name)] = logged_image(image)

    def take_from_step(self) -> dict[str, Any]:
        values = self.of_step
        self.of_step = {}
        return values

    def forget(self) -> None:
        self.numbers = {}
        self.images = {}

    def flush(self, step: int, write: Callable[[str, dict[str, Any]], None]) -> None:
        if self.numbers:
            write("hook", self.numbers)
        for name, image in self.images.items():
            file = self.work_dir / "visuals" / name / f"iter_{step}.png"
            file.parent.mkdir(parents=True, exist_ok=True)
            image.save(file)
            write("image", {"name": name, "file": f"visuals/{name}/{file.name}"})
        self.forget()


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


# --- Flags, logs and checkpoints. Code from here on changes no result. ---


def parse_flags(argv: list[str] | None) -> None:
    parser = argparse.ArgumentParser(allow_abbrev=False)
    add = parser.add_argument
    add(
        "--work-dir", type=Path, default="work_dirs/diffusion", help="folder of the run"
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
        record = {"mode": mode, "epoch": math.ceil(step / self.steps), "step": step}
        with own_file("train.log.json").open("a") as file:
            print(json.dumps(record | values, default=str), file=file)
        words = [f"{k} {v:.4g}" for k, v in values.items() if isinstance(v, float)]
        if mode == "train":
            pace = (time.monotonic() - self.started) / (step - self.done)
            words.append(f"{pace * (self.last - step) / 60:.1f} minutes left")
        place = f"{mode} epoch {record['epoch']}  step {step}/{self.last}"
        print(time.strftime("%X"), place, *words, sep="  ", flush=True)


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
        names = {p: name for name, p in state["trained"].named_parameters()}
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
        if RANK == 0:
            claim_work_dir()

    def save(self, iteration: int) -> None:
        model = self.state["trained"]
        if not all(p.isfinite().all() for p in model.parameters() if p.requires_grad):
            sys.exit("The weights are not finite. The last checkpoint is untouched.")
        copy_from_rank_0(model.buffers())  # as a resumed run would have them
        checkpoint = {name: part.state_dict() for name, part in self.state.items()}
        if RANK > 0:
            return
        checkpoint["meta"] = {"epoch": iteration // self.steps, "iter": iteration}
        checkpoint["meta"]["part_of_epoch"] = iteration % self.steps / self.steps
        checkpoint["meta"]["CLASSES"] = self.classes
        updates = iteration
        checkpoint["ema"] = {
            "raw": checkpoint["trained"],
            "updates": updates,
        }  # as in a full one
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
        read_checkpoint(unfinished)  # The user's state must load safely too.
        unfinished.replace(self.latest)  # A kill leaves the old file or the new one.

    def resume(self, last: int, begin: Callable[..., None]) -> int:
        """Load the last checkpoint, if there is one. Gives the iterations done."""
        path = gather(self.latest if self.latest.exists() else args.resume_from)[0]
        if not path:
            begin(0, lambda: None)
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
        checkpoint.setdefault("trained", checkpoint["state_dict"])
        meta = checkpoint["meta"]  # An epoch may have had another length.
        done = round((meta["epoch"] + meta.get("part_of_epoch", 0)) * self.steps)
        if changes and done >= last:
            sys.exit(f"{path} has nothing left to train under these changes.")
        goes_on = is_named and (changes or not is_repeat)
        begin(done, lambda: self.restore(checkpoint), goes_on)
        if path != self.latest:
            self.save(done)  # From now on, this folder has the run.
        return done

    def restore(self, checkpoint: dict[str, Any]) -> None:
        for name, part in self.state.items():
            if name in checkpoint:
                part.load_state_dict(checkpoint[name])


# --- Checks and records, which change no result ---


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
