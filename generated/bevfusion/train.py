# /// script
# requires-python = ">=3.10"
# dependencies = ["numpy", "torch>=2.4"]
# ///
"""Train bevfusion.

    python train.py
    torchrun --nproc-per-node N train.py

Kill it at any time: the same command continues from the last checkpoint, and ends with
the weights of an unbroken run.
Rendered from bevfusion.yaml. To keep edits of this file, use `specgen render --merge`.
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
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from difflib import unified_diff
from functools import cache, cached_property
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
from torch.nn.functional import cross_entropy, embedding, nll_loss, pad
from torch.nn.parallel import DistributedDataParallel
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

from examples.shape_models import Fusion, WeightNorm
from examples.shapes import FadingNoise, Shapes

BATCH_SIZE = 4
VAL_BATCH_SIZE = 1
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
MOMENTUM_CYCLIC_TIMES = 1
MOMENTUM_GAMMA = 1
MOMENTUM_STEP_RATIO_UP = 0.4
MOMENTUM_TARGET_RATIO = [0.8947368421052632, 1]
ACCUMULATE = 2
GRAD_MAX_NORM = 35
BROADCAST_BUFFERS = False
FIND_UNUSED_PARAMETERS = True
LOSS_SCALE = {"init_scale": 512}
EVAL_EVERY_EPOCHS = 1
LOG_EVERY_ITERS = 5  # changes no result

RANK = int(os.getenv("RANK", "0"))
RANKS = int(os.getenv("WORLD_SIZE", "1"))
SOURCE = Path(__file__).read_bytes()  # as it was when this run started
args = argparse.Namespace()  # filled by parse_flags
cleanup = ExitStack()  # what to undo when main ends


def build_model() -> nn.Module:
    return Fusion()


def build_train_set() -> Any:
    return FadingNoise(clean_from=2, count=50)


def build_val_set() -> Any:
    return Shapes(count=13, seed=1)


def build_hooks() -> list[Any]:
    return [
        WeightNorm(),
    ]


def parameter_groups(model: nn.Module) -> list[dict[str, Any]]:
    """One group for each pair of factors on the learning rate and the weight decay."""
    groups = defaultdict(list)
    # The parameters that are frozen stand last. A hook may let them train later.
    named = sorted(model.named_parameters(), key=lambda item: not item[1].requires_grad)
    for name, parameter in named:
        owner, _, kind = name.rpartition(".")
        module = model.get_submodule(owner)
        lr_mult = decay_mult = 1
        if is_norm(module):
            decay_mult = NORM_DECAY_MULT
        elif kind == "bias" and not in_deformable_conv(model, owner):
            lr_mult = BIAS_LR_MULT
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


def momentum_at(base: float, iteration: int, iterations: int) -> float:
    return base * cyclic(
        cosine,
        iteration,
        iterations,
        MOMENTUM_TARGET_RATIO,
        MOMENTUM_CYCLIC_TIMES,
        MOMENTUM_STEP_RATIO_UP,
        MOMENTUM_GAMMA,
    )


def train(model: nn.Module) -> nn.Module:
    optimizer = build_optimizer(model)
    scaler = torch.amp.GradScaler(args.device, **LOSS_SCALE)
    parallel = distribute(model)
    shares = LabelShares([model], None, always=False)
    train_set = seeded(build_train_set)
    val_set = seeded(build_val_set)
    if isinstance(train_set, torch.utils.data.IterableDataset):
        sys.exit("data.train is a stream, which needs `script: full`.")
    require_classes(classes_of(train_set), val_set, "data.val")
    require_held_out(val_set, "data.val", seeded, lambda: train_set)
    steps = math.ceil(len(train_set) / (BATCH_SIZE * RANKS))  # in an epoch
    runner = Runner(model, optimizer, train_set, steps)
    hooks = Hooks(seeded(build_hooks), runner, steps)
    state = {
        "state_dict": model,
        "optimizer": optimizer,
        "scaler": scaler,
        "gradients": OnEachRank(Gradients(model)),
        "label_shares": shares,
        "hooks": OnEachRank(hooks),
    }
    # Add what else must survive a kill, as in `state["name"] = module`.
    checkpoints = Checkpoints(state, steps, train_set, val_set)
    model.train()
    done = checkpoints.resume(EPOCHS * steps, hooks.begin)
    reopen_window(parallel)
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
        for target in (model, train_set):
            reseed("set_epoch", epoch)
            set_epoch(target, epoch)
        if begins_epoch:
            hooks.call(iterations.start, "before_train_epoch")
        batches = train_batches(train_set, iterations, steps)
        for iteration, batch in enumerate(batches, iterations.start + 1):
            step = iteration - epoch * steps  # It counts from 1 too.
            for group in optimizer.param_groups:
                base = group.setdefault("initial_lr", group["lr"])  # as it was built
                group["lr"] = lr_at(base, iteration - 1, epoch)
                base = group.setdefault("initial_momentum", momentum_of(group))
                put_momentum(group, momentum_at(base, iteration - 1, EPOCHS * steps))
            hooks.call(iteration - 1, "before_train_iter")
            parallel = follow_freezing(parallel)
            updates, place = divmod(iteration - 1, ACCUMULATE)
            window = min(ACCUMULATE, last - updates * ACCUMULATE)
            ends_window = place + 1 == window
            parallel.require_backward_grad_sync = ends_window  # DDP averages only then.
            inputs, targets = batch
            with torch.autocast(args.device, torch.float16):
                losses = {"loss": cross_entropy(parallel(inputs), targets)}
            factor = shares.factor(targets, place == 0)
            scaler.scale(losses["loss"] * factor / window).backward()
            if ends_window:
                scaler.unscale_(optimizer)
                clip_grad_norm_(trained_by(optimizer), GRAD_MAX_NORM)
                scaler.step(optimizer)
                scaler.update()
            runner.set_outputs(losses, batch)
            hooks.call(iteration - 1, "after_train_iter")
            if ends_window:
                hooks.call(iteration - 1, "after_update")
            if ends_window:
                optimizer.zero_grad()  # after the hooks, which may look at gradients

            if step == steps:
                hooks.call(iteration, "after_train_epoch")
            is_last = hooks.ask_to_stop() or iteration == last
            losses = with_void_as_zero(losses, targets)
            history.append(detached(runner.added_values() | losses))
            if step % LOG_EVERY_ITERS == 0 or step == steps or is_last:
                values = mean_losses(history)
                values["lr"] = optimizer.param_groups[0]["lr"]
                values["momentum"] = momentum_of(optimizer.param_groups[0])
                log.write("train", iteration, **values)
                history.clear()
            if (step == steps and (epoch + 1) % EVAL_EVERY_EPOCHS == 0) or is_last:
                with left_as_it_was(model):
                    metrics = evaluate(model, val_set)
                runner.metrics = metrics
                log.write("val", iteration, **metrics)
                hooks.call(iteration, "after_evaluate")
                is_last |= hooks.ask_to_stop()
            if step == steps or is_last:
                checkpoints.save(iteration)
            if is_last:
                hooks.call(iteration, "after_run")
                log.last = iteration
                break
        if log.last < last:  # The run has ended early.
            break
    log.write("finished", log.reached, modules=checkpoints.modules.state_dict())
    return model


@torch.no_grad()
def evaluate(model: nn.Module, dataset: Any) -> dict[str, float]:
    copy_from_rank_0(model.buffers())  # Its BatchNorm statistics are the ones saved.
    model.eval()
    correct = total = 0
    for inputs, targets in val_batches(dataset):
        predictions = model(inputs)
        labels = true_classes(targets, predictions)
        correct += int((predictions.argmax(1) == labels).sum())
        total += int((labels != -100).sum())  # the label that cross_entropy ignores
    return {"top1": sum(gather(correct)) / sum(gather(total))}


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
        metrics = evaluate(model, dataset)
        if RANK == 0:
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


# --- Hooks ---


class Runner:
    """What a hook is called with. It has mmcv's names, and its counters start at 0."""

    def __init__(
        self, model: nn.Module, optimizer: Any, dataset: Any, steps: int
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

    def averaged(self) -> Any:
        sys.exit("runner.averaged() needs `ema` among the spec's `hooks`.")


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
    unused = FIND_UNUSED_PARAMETERS
    parallel = DistributedDataParallel(
        model,
        find_unused_parameters=unused,
        gradient_as_bucket_view=args.device == "cuda",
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
    parallel.broadcast_buffers = BROADCAST_BUFFERS
    vars(parallel)["trained"] = [p.requires_grad for p in model.parameters()]
    return parallel


def reopen_window(parallel: Any) -> None:
    """DDP averages a restored gradient only if it has seen the parameter in use."""
    used = [p for p in parallel.parameters() if p.grad is not None and p.requires_grad]
    if RANKS > 1 and used:
        parallel.require_backward_grad_sync = False
        parallel.require_forward_param_sync = False
        model = parallel.module
        parallel.module = nn.Module()
        parallel.module.forward = lambda _: no_loss(model, used)
        parallel(None).backward()
        parallel.module = model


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
    reopen_window(parallel)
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
        sampler=jobs[: 3 * ACCUMULATE] if args.smoke else jobs,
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


def val_batches(dataset: Any) -> Iterator[Any]:
    """This rank's batches. Each sample is scored once, by any number of ranks."""
    indices = range(len(dataset))
    if not indices:
        sys.exit("There is nothing to evaluate: the dataset is empty.")
    batches = [
        indices[start : start + VAL_BATCH_SIZE] for start in indices[::VAL_BATCH_SIZE]
    ]
    jobs = [(f"{args.seed} evaluate {batch}", batch) for batch in batches[RANK::RANKS]]
    for (_, indices), batch in zip(jobs, load(dataset, jobs), strict=False):
        reseed(args.seed, "predict", indices.start)
        yield batch


# --- Small helpers ---


@cache
def warn_once(text: str) -> None:
    logging.getLogger("train").warning(f"WARNING: {text}")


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
    rise = int(rise_share * period)
    fade = gamma**cycle
    peak = linear(1, ratios[0], fade)
    if position < rise:
        return curve(1, peak, position / rise)
    if rise == 0:  # mmcv then fades the last ratio instead of the first.
        return curve(ratios[0], linear(1, ratios[1], fade), position / period)
    return curve(peak, ratios[1], (position - rise) / (period - rise))


def linear_warmup(iteration: int, length: int, ratio: float) -> float:
    return ratio + (1 - ratio) * iteration / length if iteration < length else 1.0


# --- Datasets ---


def set_epoch(target: Any, epoch: int) -> None:
    """Tell a model or dataset the epoch, or else the datasets that it wraps."""
    if hasattr(target, "set_epoch"):
        target.set_epoch(epoch)
    elif hasattr(target, "dataset"):
        set_epoch(target.dataset, epoch)
    else:
        for dataset in getattr(target, "datasets", ()):
            set_epoch(dataset, epoch)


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


def option_of(criterion: Any, name: str, default: Any) -> Any:
    """The loss may be a module, or a `partial` of a function."""
    keywords = getattr(criterion, "keywords", {})
    return keywords.get(name, getattr(criterion, name, default))


def ignored_by(criterion: Any) -> Any:
    ignored = option_of(criterion, "ignore_index", None)
    return ignored if isinstance(ignored, int) else -100


def is_summed(criterion: Any) -> bool:
    return bool(option_of(criterion, "reduction", "mean") == "sum")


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


def label_weights(labels: Tensor, criterion: Any = None) -> Any:
    """Each label's share in the denominator of cross-entropy."""
    labels = labels.long()
    counted = labels != ignored_by(criterion)
    is_module = isinstance(criterion, (nn.CrossEntropyLoss, nn.NLLLoss))
    is_function = getattr(criterion, "func", None) in (cross_entropy, nll_loss)
    by_class = (
        option_of(criterion, "weight", None) if is_module or is_function else None
    )
    return counted if by_class is None else by_class[labels * counted] * counted


class LabelShares:
    """Makes an update that of all its batches joined, on all ranks, and waits for nothing.

    After each batch, the gradients are those of the batches so far joined, times
    their share of the window.
    """

    def __init__(self, trained: Iterable[Any], criterion: Any, always: bool) -> None:
        """Unless `always`, batches weigh alike until a sample has had an ignored label."""
        self.trained = nn.ModuleList(trained)
        self.criterion = criterion
        self.always = always
        self.batches = 0  # in this window
        self.labels = torch.zeros(())  # in those, on all ranks
        self.ignored = torch.zeros(())  # in the whole run

    def counts_of(self, labels: Tensor) -> tuple[Tensor, Tensor]:
        """This rank's labels, times the ranks that DDP averages over; and all ranks'."""
        own = label_weights(labels, self.criterion).sum().float()
        ignored = (labels.long() == ignored_by(self.criterion)).sum()
        totals = torch.stack([own, ignored.float()])
        if dist.is_initialized():
            dist.all_reduce(totals)
            own = own * dist.get_world_size()
        self.ignored = totals[1] + self.ignored
        return own, totals[0]

    def factor(self, labels: Any, begins_window: bool) -> Any:
        """For this batch's loss. It also scales the gradients of the earlier ones."""
        is_mean = are_labels(labels) and not is_summed(self.criterion)
        if self.always and not is_mean:
            raise ValueError(
                "`weigh_by: labels` needs class labels, and their mean loss."
            )
        if not (is_mean and (self.always or labels.dim() > 1)):
            return 1
        own, added = self.counts_of(labels)
        earlier_batches = 0 if begins_window else self.batches
        earlier = self.labels if earlier_batches else 0
        self.batches = earlier_batches + 1
        self.labels = earlier + added
        applies = (self.labels > 0) & ((self.ignored > 0) | self.always)
        if earlier_batches:
            kept = earlier * self.batches / (self.labels * earlier_batches)
            self.scale_gradients(torch.where(applies, kept, 1))
        return torch.where(applies, own * self.batches / self.labels, 1)

    def scale_gradients(self, factor: Tensor) -> None:
        for parameter in self.trained.parameters():
            if parameter.grad is not None:
                parameter.grad.mul_(factor)

    def state_dict(self) -> dict[str, Any]:
        return {"batches": self.batches, "labels": self.labels, "ignored": self.ignored}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.batches = state["batches"]
        self.labels = state["labels"]
        self.ignored = state["ignored"]


def scalars(values: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name: value
        for name, value in values.items()
        if isinstance(value, Real) or (isinstance(value, Tensor) and value.numel() == 1)
    }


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


def momentum_of(group: dict[str, Any]) -> float:
    """Adam's is the first of its `betas`."""
    if "momentum" not in group and "betas" not in group:
        sys.exit("The optimizer has no momentum to schedule.")
    return float(group["momentum"] if "momentum" in group else group["betas"][0])


def put_momentum(group: dict[str, Any], momentum: float) -> None:
    if "momentum" in group:
        group["momentum"] = momentum
    else:
        group["betas"] = (momentum, *group["betas"][1:])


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


# --- Flags, logs and checkpoints. Code from here on changes no result. ---


def parse_flags(argv: list[str] | None) -> None:
    parser = argparse.ArgumentParser(allow_abbrev=False)
    add = parser.add_argument
    add(
        "--work-dir", type=Path, default="work_dirs/bevfusion", help="folder of the run"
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
        model = self.state["state_dict"]
        if not all(p.isfinite().all() for p in model.parameters() if p.requires_grad):
            sys.exit("The weights are not finite. The last checkpoint is untouched.")
        if any(buffer.isnan().any() for buffer in model.buffers()):
            sys.exit("A buffer is not finite. The last checkpoint is untouched.")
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
