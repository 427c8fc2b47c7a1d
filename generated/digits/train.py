# /// script
# requires-python = ">=3.10"
# dependencies = ["numpy", "torch>=2.4"]
# ///
"""Train digits.

    python train.py
    torchrun --nproc-per-node N train.py

Kill it at any time: the same command continues from the last checkpoint, and ends with
the weights of an unbroken run.
Rendered from digits.yaml. To keep edits of this file, use `specgen render --merge`.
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
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from difflib import unified_diff
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch import distributed as dist
from torch.nn.functional import cross_entropy, embedding
from torch.nn.parallel import DistributedDataParallel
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

from examples.digits import DigitNet, Digits

BATCH_SIZE = 16
WORKERS = 0  # changes no result
EPOCHS = 10
LR = 0.003
LOG_EVERY_ITERS = 50  # changes no result

RANK = int(os.getenv("RANK", "0"))
RANKS = int(os.getenv("WORLD_SIZE", "1"))
SOURCE = Path(__file__).read_bytes()  # as it was when this run started
args = argparse.Namespace()  # filled by parse_flags
cleanup = ExitStack()  # what to undo when main ends


def build_model() -> nn.Module:
    return DigitNet(width=16)


def build_train_set() -> Any:
    return Digits(train=True)


def build_val_set() -> Any:
    return Digits(train=False)


def lr_at(base: float, iteration: int, iterations: int) -> float:
    fraction = iteration / iterations
    return base * (1 + math.cos(math.pi * fraction)) / 2


def train(model: nn.Module) -> nn.Module:
    optimizer = torch.optim.AdamW(model.parameters(), lr=LR, fused=args.device != "mps")
    parallel = distribute(model)
    train_set = seeded(build_train_set)
    val_set = seeded(build_val_set)
    if isinstance(train_set, torch.utils.data.IterableDataset):
        sys.exit("data.train is a stream, which needs `script: full`.")
    require_classes(classes_of(train_set), val_set, "data.val")
    require_held_out(val_set, "data.val", seeded, lambda: train_set)
    steps = math.ceil(len(train_set) / (BATCH_SIZE * RANKS))  # in an epoch
    state = {"state_dict": model, "optimizer": optimizer}
    # Add what else must survive a kill, as in `state["name"] = module`.
    checkpoints = Checkpoints(state, steps, train_set, val_set)
    done = checkpoints.resume(EPOCHS * steps)
    log = Log(done, EPOCHS * steps, steps, checkpoints.run)

    losses = []  # since the last line of the log
    for epoch in range(done // steps, EPOCHS):
        model.train()
        batches = train_batches(train_set, epoch, steps)
        for step, (inputs, targets) in enumerate(batches, 1):
            iteration = epoch * steps + step  # It counts from 1, as `step` does.
            lr = lr_at(LR, iteration - 1, EPOCHS * steps)
            for group in optimizer.param_groups:
                group["lr"] = lr
            loss = cross_entropy(parallel(inputs), targets)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()

            losses.append(zero_if_void(loss, targets))
            if step % LOG_EVERY_ITERS == 0 or step == steps or args.smoke:
                log.write("train", iteration, lr=lr, loss=mean_loss(losses))
                losses.clear()

        with left_as_it_was(model):
            metrics = evaluate(model, val_set)
        log.write("val", iteration, **metrics)
        checkpoints.save(iteration)
        if args.smoke:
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


def train_batches(dataset: Any, epoch: int, steps: int) -> Iterator[Any]:
    """This rank's share of each batch of one epoch."""
    order = np.random.RandomState([args.seed, epoch]).permutation(len(dataset))
    size = BATCH_SIZE * RANKS
    order = np.resize(order, math.ceil(len(order) / RANKS) * RANKS)  # equal shares
    jobs = []
    for step in range(steps):
        share = order[step * size : (step + 1) * size].reshape(RANKS, -1)[RANK]
        jobs.append((f"{args.seed} load {epoch * steps + step} {RANK}", share.tolist()))
    for iteration, batch in enumerate(load(dataset, jobs), epoch * steps):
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
        yield batch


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


def are_labels(targets: Any) -> bool:
    return isinstance(targets, Tensor) and not targets.is_floating_point()


def zero_if_void(loss: Tensor, targets: Any, ignored: Any = -100) -> Tensor:
    """A copy for the log. A mean over no label is 0 / 0, though its gradient is 0."""
    if not are_labels(targets):
        return loss.detach().clone()
    return loss.detach().masked_fill((targets.long() == ignored).all(), 0)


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
    add("--work-dir", type=Path, default="work_dirs/digits", help="folder of the run")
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


def mean_loss(losses: list[Tensor]) -> float:
    """Losses wait on their device until here, so no step stalls."""
    mean = sum(gather(torch.stack(losses).mean().item())) / RANKS
    if not math.isfinite(mean):
        sys.exit(f"The loss is {mean}. The last checkpoint is untouched.")
    return mean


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
        copy_from_rank_0(model.buffers())  # as a resumed run would have them
        checkpoint = {name: part.state_dict() for name, part in self.state.items()}
        if RANK > 0:
            return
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
