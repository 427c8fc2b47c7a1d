# /// script
# requires-python = ">=3.10"
# dependencies = ["numpy", "timm", "torch>=2.4", "torchvision"]
# ///
"""Train folds.

    python train.py
    torchrun --nproc-per-node N train.py

Kill it at any time: the same command continues from the last checkpoint, and ends with
the weights of an unbroken run.
Rendered from folds.yaml. To keep edits of this file, use `specgen render --merge`.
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
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from difflib import unified_diff
from fnmatch import fnmatchcase
from functools import cache, cached_property, partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from timm import create_model
from timm.data import create_transform
from torch import Tensor, nn
from torch import distributed as dist
from torch.nn.functional import cross_entropy, embedding, nll_loss
from torch.nn.parallel import DistributedDataParallel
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
from torchvision.datasets import ImageFolder

if tuple(map(int, torch.__version__.split(".")[:2])) < (2, 4):
    sys.exit("This script needs torch 2.4. The spec's `torch` sets an older one.")
sys.path.insert(0, os.getcwd())  # Import from the launch folder, as `python -m` does.


FREEZE = ["conv1", "bn1", "layer1", "layer2"]
BALANCE = True
BATCH_SIZE = 32
DROP_LAST = True
WORKERS = 0  # changes no result
EPOCHS = 1
LR = 0.0003
FC_LR_MULT = 10
LOG_EVERY_ITERS = 50  # changes no result

RANK = int(os.getenv("RANK", "0"))
RANKS = int(os.getenv("WORLD_SIZE", "1"))
SOURCE = Path(__file__).read_bytes()  # as it was when this run started
args = argparse.Namespace()  # filled by parse_flags
cleanup = ExitStack()  # what to undo when main ends


def build_model() -> nn.Module:
    return create_model(
        model_name="resnet18.a1_in1k", num_classes=3, pretrained=args.pretrained
    )


def build_whole_set(**changes: Any) -> Any:
    return partial(
        ImageFolder,
        root=args.data_root,
        transform=create_transform(
            input_size=args.size, is_training=True, scale=[0.6, 1.0]
        ),
    )(**changes)


@cache
def build_holdout() -> Any:
    return Holdout(
        build_whole_set,
        fold=args.fold,
        folds=5,
        group=partial(groups_in_file_names, "(.+)_\\d+\\.png"),
    )


def build_train_set() -> Any:
    return build_holdout().training_part()


def build_val_set() -> Any:
    return build_holdout().validation_part(
        transform=create_transform(input_size=args.size)
    )


def parameter_groups(model: nn.Module) -> list[dict[str, Any]]:
    """One group for each pair of factors on the learning rate and the weight decay."""
    groups = defaultdict(list)
    for name, parameter in model.named_parameters():
        lr_mult = decay_mult = 1
        if "fc" in name:
            lr_mult = FC_LR_MULT
        if parameter.requires_grad:
            groups[lr_mult, decay_mult].append(parameter)
    return [
        {"params": parameters, "lr_mult": lr_mult, "decay_mult": decay_mult}
        for (lr_mult, decay_mult), parameters in groups.items()
    ]


def build_optimizer(model: nn.Module) -> Optimizer:
    optimizer = torch.optim.AdamW(
        parameter_groups(model), lr=LR, fused=args.device != "mps"
    )
    apply_multipliers(optimizer)
    return optimizer


def lr_at(base: float, iteration: int, iterations: int) -> float:
    fraction = iteration / iterations
    return base * (1 + math.cos(math.pi * fraction)) / 2


def validation_losses(model: Any, batch: Any) -> dict[str, Any]:
    inputs, targets = batch
    return {"loss": cross_entropy(model(inputs), targets)}


def set_train_mode(model: nn.Module) -> None:
    model.train()
    keep_frozen_norms_in_eval(model, FREEZE)


def train(model: nn.Module) -> nn.Module:
    freeze(model, FREEZE)
    optimizer = build_optimizer(model)
    seeded(build_holdout)
    parallel = distribute(model)
    train_set = seeded(build_train_set)
    val_set = seeded(build_val_set)
    if isinstance(train_set, torch.utils.data.IterableDataset):
        sys.exit("data.train is a stream, which needs `script: full`.")
    order = BalancedOrder(train_set, BALANCE, args.seed)
    require_unaugmented(val_set, is_chosen=True)
    exact = len(train_set) / (BATCH_SIZE * RANKS)
    steps = math.floor(exact) if DROP_LAST else math.ceil(exact)
    if steps == 0:
        sys.exit(f"data.train has {len(train_set)} samples: too few for a batch.")
    state = {"state_dict": model, "optimizer": optimizer}
    # Add what else must survive a kill, as in `state["name"] = module`.
    checkpoints = Checkpoints(state, steps, train_set, val_set)
    done = checkpoints.resume(EPOCHS * steps)
    log = Log(done, EPOCHS * steps, steps, checkpoints.run)

    losses = []  # since the last line of the log
    for epoch in range(done // steps, EPOCHS):
        set_train_mode(model)
        batches = train_batches(train_set, order(epoch), epoch, steps)
        for step, (inputs, targets) in enumerate(batches, 1):
            iteration = epoch * steps + step  # It counts from 1, as `step` does.
            for group in optimizer.param_groups:
                base = group.setdefault("initial_lr", group["lr"])  # as it was built
                group["lr"] = lr_at(base, iteration - 1, EPOCHS * steps)
            loss = cross_entropy(parallel(inputs), targets)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()

            losses.append(zero_if_void(loss, targets))
            if step % LOG_EVERY_ITERS == 0 or step == steps or args.smoke:
                lr = optimizer.param_groups[0]["lr"]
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


def predict(model: Any, batch: Any) -> tuple[Any, Any]:
    inputs, targets = batch
    return model(inputs), targets


@torch.no_grad()
def evaluate(model: nn.Module, dataset: Any) -> dict[str, float]:
    copy_from_rank_0(model.buffers())  # Its BatchNorm statistics are the ones saved.
    model.eval()
    means = Means()
    correct = total = 0
    for indices, batch in val_batches(dataset):
        predictions, targets = predict(model, batch)
        losses = validation_losses(model, batch)
        means.add(losses, denominator(batch[1], indices))
        labels = true_classes(targets, predictions)
        correct += int((predictions.argmax(1) == labels).sum())
        total += int((labels != -100).sum())  # the label that cross_entropy ignores
    metrics = means.result(gather)
    metrics |= {"top1": sum(gather(correct)) / sum(gather(total))}
    return metrics


def main(argv: Sequence[Any] | None = None) -> nn.Module:
    """Takes the flags as a list, and gives the model."""
    if argv is not None and Path(__file__).read_bytes() != SOURCE:
        sys.exit(f"{__file__} has changed since it was imported. Reload it.")
    parse_flags(None if argv is None else list(map(str, argv)))
    with cleanup:
        return run().eval()


def run() -> nn.Module:
    cleanup.enter_context(hidden_in_output(without_passwords))  # A flag may be a URL.
    cleanup.callback(build_holdout.cache_clear)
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
        warn_of_edits(Modules(["."]), checkpoint)
        metrics = evaluate(model, dataset)
        if RANK == 0:
            metrics = with_values(metrics)
            print("test", json.dumps(metrics))
            (args.work_dir / "metrics.json").write_text(json.dumps(metrics))
            flags = json.dumps(without_passwords(vars(args)), default=str)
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


def train_batches(dataset: Any, order: Any, epoch: int, steps: int) -> Iterator[Any]:
    """This rank's share of each batch of one epoch."""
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
        yield indices, batch


# --- Small helpers ---


@cache
def warn_once(text: str) -> None:
    logging.getLogger("train").warning(f"WARNING: {text}")


# --- Datasets ---


def name_in(entry: Any) -> str:
    """An entry's file, or else its first text. Empty if it has neither."""
    if isinstance(entry, Mapping):
        entry = list(entry.values())
    fields = entry if isinstance(entry, (tuple, list)) else [entry]
    paths = (getattr(field, "path", field) for field in fields)
    texts = [str(path) for path in paths if isinstance(path, (str, os.PathLike))]
    return max(texts, key=lambda text: "." in text, default="")


def listings_of(dataset: Any) -> Iterator[Any]:
    """Its attributes, and the columns of its tables, that have an entry a sample."""
    owner = getattr(dataset, "reader", dataset)  # as in timm
    for value in getattr(owner, "__dict__", {}).values():
        is_table = hasattr(value, "iloc") and hasattr(value, "columns")  # of pandas
        columns = [value[name] for name in value.columns] if is_table else [value]
        for entries in columns:
            is_array = isinstance(entries, np.ndarray) or hasattr(entries, "iloc")
            is_row = isinstance(entries, (list, tuple)) or (is_array and entries.ndim)
            if is_row and len(entries) == len(dataset):
                yield entries


def sample_names(dataset: Any) -> list[str]:
    """Each sample's file or id, if the dataset keeps a list of them."""
    if isinstance(dataset, ConcatDataset):
        names = [name for part in dataset.datasets for name in sample_names(part)]
        return names if len(names) == len(dataset) else []
    if isinstance(dataset, Subset):
        whole = sample_names(dataset.dataset)
        return [whole[index] for index in dataset.indices] if whole else []
    found = []
    for entries in listings_of(dataset):
        if not all(map(name_in, entries[:100])):
            continue
        names = [name_in(entry) for entry in entries]
        are_files = all("." in name for name in names)
        distinct = len(set(names))
        if are_files or distinct == len(names):  # Other texts may be labels.
            found.append((distinct, are_files, names))
    return max(found, key=lambda listing: listing[:2])[2] if found else []


def targets_of(dataset: Any) -> Any:
    """An array with a row for each sample, or None where the dataset lists none."""
    if isinstance(dataset, ConcatDataset):
        parts = [targets_of(part) for part in dataset.datasets]
        return None if any(part is None for part in parts) else np.concatenate(parts)
    if type(dataset) is Subset:
        whole = targets_of(dataset.dataset)
        return None if whole is None else whole[np.asarray(dataset.indices)]
    with suppress(AttributeError, ValueError):  # Samples may differ in their shapes.
        targets = np.asarray(dataset.targets)
        if targets.shape[:1] == (len(dataset),) and targets.dtype != object:
            return targets
    return None


def class_numbers(targets: Any) -> Any:
    """From 0. A sample with several classes counts by its rarest. None for measures."""
    if targets is None:
        return None
    rows = targets.reshape(len(targets), -1)
    if rows.shape[1] > 1:
        if not np.isin(rows, (0, 1)).all():
            return None
        by_rarity = rows[:, np.argsort(rows.sum(0), kind="stable")]
        rows = np.where(by_rarity.any(1), by_rarity.argmax(1), -1)
    elif rows.dtype.kind == "f" and (rows % 1 != 0).any():
        return None
    return np.unique(rows.ravel(), return_inverse=True)[1]


def strata_of(dataset: Any) -> Any:
    """The classes or, for a regression, the tenths of the targets' range by count."""
    targets = targets_of(dataset)
    classes = class_numbers(targets)
    if classes is not None:
        return classes
    if targets is None or targets.size != len(dataset):
        return np.zeros(len(dataset), int)
    return np.digitize(targets.ravel(), np.quantile(targets, np.arange(1, 10) / 10))


class BalancedOrder:
    """An epoch's order. With a `strength` of 1, each class comes equally often."""

    def __init__(self, dataset: Any, strength: float, seed: int) -> None:
        self.classes = class_numbers(targets_of(dataset))
        if self.classes is None:
            sys.exit("data.balance needs data.train to list its classes as `targets`.")
        self.samples = len(dataset)
        self.seed = seed
        weights = np.bincount(self.classes)[self.classes] ** -float(strength)
        self.draws = weights * self.samples / weights.sum()  # of each, on average

    def __call__(self, epoch: int) -> Any:
        """No sample comes a second time before all of its class have come once."""
        generator = np.random.RandomState([self.seed, epoch])
        by_class = np.lexsort((generator.permutation(self.samples), self.classes))
        ends = np.cumsum(self.draws[by_class])
        points = np.arange(self.samples) + generator.random_sample()
        drawn = by_class.take(np.searchsorted(ends, points), mode="clip")
        return generator.permutation(drawn)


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


def groups_in_file_names(pattern: str, dataset: Any) -> list[str]:
    """What the pattern finds, or its first parentheses. With a `/`, it sees folders."""
    paths = [name.replace(os.sep, "/") for name in sample_names(dataset)]
    if not paths:
        sys.exit("data.val.group.pattern needs a dataset with a list of its files.")
    groups = []
    for path in paths:
        found = re.search(pattern, path if "/" in pattern else path.rpartition("/")[2])
        if not found:
            sys.exit(f"data.val.group.pattern finds nothing in {path}.")
        groups.append(found[1] if found.groups() else found[0])
    return groups


def plain_id(value: Any) -> Any:
    """Two tensors are different keys, even where they hold the same number."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if value is None or (isinstance(value, float) and np.isnan(value)):
        sys.exit(f"data.val.group gave {value} for a sample. Each one needs a group.")
    return tuple(map(plain_id, value)) if isinstance(value, (list, tuple)) else value


def deal_samples(strata: Any, fraction: float, folds: int, generator: Any) -> Any:
    """Each sample's fold. With a `fraction`, fold 0 is that share, and fold 1 the rest."""
    ranks = generator.permutation(strata.max() + 1)[strata]
    in_turn = np.lexsort((generator.permutation(len(strata)), ranks))
    places = np.argsort(in_turn)
    if folds:
        return places % folds
    held_before = np.floor(places * fraction + 0.5)
    return np.where(np.floor((places + 1) * fraction + 0.5) > held_before, 0, 1)


def deal_groups(
    strata: Any, groups: Any, shares: Sequence[float], generator: Any
) -> Any:
    """Each sample's fold. A group goes to the fold that most lacks its classes."""
    pairs = Counter(zip(groups.tolist(), strata.tolist(), strict=True))
    spread = Counter(stratum for _, stratum in pairs)
    contents: dict[int, dict[int, int]] = defaultdict(dict)
    totals = Counter[int]()
    for (group, stratum), count in pairs.items():
        kind = stratum if spread[stratum] > 1 else -1  # One group cannot be shared out.
        contents[group][kind] = contents[group].get(kind, 0) + count
        totals[kind] += count
    sizes = np.bincount(groups)
    # Large groups go first, so that small ones can even the folds out.
    in_turn = np.lexsort((generator.permutation(len(sizes)), -np.frexp(sizes)[1]))
    held = [dict.fromkeys(totals, 0) for _ in shares]
    filled = [0] * len(shares)
    fold_of = np.zeros(len(sizes), int)
    # Else each class is rounded alone, and all may be rounded the same way.
    size_weight = 3 * len(totals) / len(groups) ** 2
    for turn, group in enumerate(in_turn.tolist()):
        own = contents[group].items()
        size = int(sizes[group])
        is_needed = filled.count(0) >= len(sizes) - turn  # by a fold that is empty
        costs = []
        for fold, share in enumerate(shares):
            cost = sum(n * (held[fold][k] + n / 2) / totals[k] ** 2 for k, n in own)
            cost += size_weight * size * (filled[fold] + size / 2)
            if not (is_needed and filled[fold]):
                costs.append((cost / share, fold))
        chosen = min(costs)[1]
        fold_of[group] = chosen
        for kind, count in own:
            held[chosen][kind] += count
            filled[chosen] += count
    return fold_of[groups]


class SplitPart(Subset[Any]):
    """Some samples of a dataset. It passes on what the script asks of that."""

    __getitems__: Any = None  # The dataset's own would give what `collate` cannot take.
    dataset: Any

    @cached_property
    def targets(self) -> Any:
        return np.asarray(self.dataset.targets)[self.indices]

    @cached_property
    def flag(self) -> Any:
        return np.asarray(self.dataset.flag)[self.indices]

    @property
    def use_classes(self) -> Any:
        return self.dataset.use_classes

    @property
    def category_by_label(self) -> Any:
        return self.dataset.category_by_label


def some_of(dataset: Any, indices: Any) -> Any:
    """Datasets that were joined stay apart, since each has annotations of its own."""
    if type(dataset) is not ConcatDataset:
        return SplitPart(dataset, indices.tolist())
    parts = []
    start = 0
    for part, end in zip(dataset.datasets, dataset.cumulative_sizes, strict=True):
        own = indices[(start <= indices) & (indices < end)]
        parts.append(some_of(part, own - start))
        start = end
    return ConcatDataset(parts)


class Holdout:
    """Splits a dataset by its own `seed`, and in the order of the files' names."""

    def __init__(
        self,
        build: Callable[..., Any],
        fraction: float = 0.0,
        folds: int = 0,
        fold: int = 0,
        seed: int = 0,
        group: Callable[[Any], Any] | None = None,
    ) -> None:
        if folds and fold >= folds:
            sys.exit(f"data.val.fold counts from 0, so {folds} folds have no {fold}.")
        self.build = build
        self.seed = seed
        self.whole = self.built()
        if isinstance(self.whole, IterableDataset) or len(self.whole) < 2:
            sys.exit("`holdout` needs data.train to be an indexed set of samples.")
        self.names = sample_names(self.whole)
        order = sorted(range(len(self.names)), key=self.names.__getitem__)
        self.order = np.array(order or range(len(self.whole)))
        self.is_held_out = self.folds_of(fraction, folds, group) == fold
        if self.is_held_out.all() or not self.is_held_out.any():
            found = f"`holdout` leaves one part of {len(self.whole)} samples empty"
            sys.exit(f"{found}: there are too few samples, files or groups.")

    def built(self, **changes: Any) -> Any:
        """A builder may shuffle, and that must not follow the run's seed either."""
        random.seed(self.seed)
        np.random.seed(self.seed)
        torch.manual_seed(self.seed)
        return self.build(**changes)

    def folds_of(self, fraction: float, folds: int, group: Any) -> Any:
        strata = strata_of(self.whole)[self.order]
        generator = np.random.RandomState(self.seed)
        if not group and len(set(self.names)) == len(self.names):
            return deal_samples(strata, fraction, folds, generator)
        ids = group(self.whole) if group else self.names  # A file stays on one side.
        if len(ids) != len(strata):
            sys.exit(f"data.val.group gave {len(ids)} ids for {len(strata)} samples.")
        numbers: dict[Any, int] = {}
        listed = [plain_id(each) for each in ids]
        groups = [numbers.setdefault(listed[i], len(numbers)) for i in self.order]
        shares = [1 / folds for _ in range(folds)] or [fraction, 1 - fraction]
        return deal_groups(strata, np.array(groups), shares, generator)

    def training_part(self) -> Any:
        return some_of(self.whole, self.order[~self.is_held_out])

    def validation_part(self, **changes: Any) -> Any:
        """It is built again, so that nothing done to the training set reaches it."""
        other = self.built(**changes)
        if len(other) != len(self.whole) or sample_names(other) != self.names:
            sys.exit("With data.val.with, data.train must list the same samples.")
        return some_of(other, self.order[self.is_held_out])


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


def option_of(criterion: Any, name: str, default: Any) -> Any:
    """The loss may be a module, or a `partial` of a function."""
    keywords = getattr(criterion, "keywords", {})
    return keywords.get(name, getattr(criterion, name, default))


def ignored_by(criterion: Any) -> Any:
    ignored = option_of(criterion, "ignore_index", None)
    return ignored if isinstance(ignored, int) else -100


def zero_if_void(loss: Tensor, targets: Any, ignored: Any = -100) -> Tensor:
    """A copy for the log. A mean over no label is 0 / 0, though its gradient is 0."""
    if not are_labels(targets):
        return loss.detach().clone()
    return loss.detach().masked_fill((targets.long() == ignored).all(), 0)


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


def denominator(targets: Any, indices: Sequence[int], criterion: Any = None) -> float:
    """The weight of an evaluation batch in the whole set's loss."""
    if not (indices and isinstance(targets, Tensor) and targets.dim()):
        return len(indices)
    if are_labels(targets):
        return float(label_weights(targets, criterion).sum())
    function = (
        cross_entropy if criterion is None else getattr(criterion, "func", criterion)
    )
    is_torchs = str(getattr(function, "__module__", "")).startswith("torch.nn.")
    by_element = is_torchs and option_of(criterion, "reduction", "mean") == "mean"
    return targets.numel() if by_element else len(targets)


def parameters_by_name(model: nn.Module) -> dict[str, nn.Parameter]:
    """A shared parameter is there under each of its names."""
    return dict(model.named_parameters(remove_duplicate=False))


def apply_multipliers(optimizer: Optimizer) -> None:
    for group in optimizer.param_groups:
        group["lr"] *= group.pop("lr_mult")
        if (decay_mult := group.pop("decay_mult")) != 1 and "weight_decay" in group:
            group["weight_decay"] *= decay_mult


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


def matches(name: str, *patterns: str) -> bool:
    """Whether a pattern fits `name` or a module that holds it."""
    return any(fnmatchcase(name, p) or fnmatchcase(name, f"{p}.*") for p in patterns)


def matching(model: nn.Module, patterns: Sequence[str], key: str) -> list[nn.Parameter]:
    named = parameters_by_name(model)
    for pattern in patterns:
        if not any(matches(name, pattern) for name in named):
            modules = ", ".join(dict(model.named_children()))
            sys.exit(f"{key}: {pattern!r} fits no parameter. Modules: {modules}.")
    return [parameter for name, parameter in named.items() if matches(name, *patterns)]


def freeze(model: nn.Module, patterns: Sequence[str]) -> None:
    for parameter in matching(model, patterns, "freeze"):
        parameter.requires_grad_(False)


def keep_frozen_norms_in_eval(model: nn.Module, patterns: Sequence[str]) -> None:
    for name, module in model.named_modules():
        if isinstance(module, NORM_LAYERS) and matches(f"{name}.weight", *patterns):
            module.eval()


# --- Scorers ---

Gather = Callable[[Any], list[Any]]


def alone(value: Any) -> list[Any]:
    """Gathers `value` from all processes, where there is only this one."""
    return [value]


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


def truth(text: str) -> bool:
    if text.lower() not in ("true", "1", "yes", "false", "0", "no"):
        raise argparse.ArgumentTypeError(f"expected true or false, not {text!r}")
    return text.lower() in ("true", "1", "yes")


def parse_flags(argv: list[str] | None) -> None:
    parser = argparse.ArgumentParser(allow_abbrev=False)
    add = parser.add_argument
    add("--data-root", type=str, default="data/cells/train", help="%(default)s")
    add("--fold", type=int, default=0, help="%(default)s")
    add("--size", type=int, default=48, help="%(default)s")
    add("--pretrained", type=truth, nargs="?", const=True, default=True, metavar="BOOL")
    add("--no-pretrained", dest="pretrained", action="store_false")
    add("--work-dir", type=Path, default="work_dirs/folds", help="folder of the run")
    add("--seed", type=int, default=0, help="everything random follows from it")
    add("--device", default="auto", choices=["auto", "cpu", "cuda", "mps"])
    add("--resume-from", type=Path, help="resume from here, even after a change")
    add("--fresh", action="store_true", help="move the old run aside, and start over")
    add("--smoke", action="store_true", help="a short trial in a temporary folder")
    add("--test", type=Path, help="score this checkpoint, and train nothing")
    if tested := parser.parse_args(argv).test:
        flags = flags_in(read_checkpoint(tested))
        flags = usable_flags(parser, parser.parse_args(argv), flags)
        parser.set_defaults(**flags)
        print(f"Unless they are given, these flags are the tested run's: {flags}")
    vars(args).update(vars(parser.parse_args(argv)))
    if args.fresh and args.resume_from:
        parser.error("Give --fresh or --resume-from, and not both.")
    if not (args.fold >= 0):
        parser.error("--fold must be at least 0")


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
        flags = without_passwords(vars(args))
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
        self.flags = {
            k: v for k, v in without_passwords(vars(args)).items() if k not in harmless
        }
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


def content_of(sample: Any) -> bytes:
    """Of its tensors, arrays and images."""
    if isinstance(sample, Mapping):
        sample = list(sample.values())
    if isinstance(sample, (list, tuple)):
        return b"".join(map(content_of, sample))
    if isinstance(sample, Tensor):
        sample = sample.detach().cpu().to_dense().double().numpy()
    return sample.tobytes() if hasattr(sample, "tobytes") else b""


def require_unaugmented(dataset: Any, is_chosen: bool) -> None:
    """A holdout has the training set's transform, unless the spec has chosen another."""
    places = range(0, len(dataset), max(len(dataset) // 16, 1))
    if any(content_of(dataset[i]) != content_of(dataset[i]) for i in places):
        found = "The samples of data.val are augmented: they differ from load to load."
        if not is_chosen:
            sys.exit(f"{found} Give it a transform of its own, in `data.val.with`.")
        warn_once(found)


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


class DiscreetStream:
    """Stands in for stdout or stderr, so that no print or traceback shows a secret."""

    def __init__(self, stream: Any, hide: Callable[[str], str]) -> None:
        self.stream = stream
        self.hide = hide

    def write(self, text: str) -> Any:
        return self.stream.write(self.hide(text))

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)


@contextmanager
def hidden_in_output(hide: Callable[[str], str]) -> Iterator[None]:
    sys.stdout = out = DiscreetStream(sys.stdout, hide)
    sys.stderr = err = DiscreetStream(sys.stderr, hide)
    yield  # After an error they stay, since its traceback is still to come.
    sys.stdout = out.stream
    sys.stderr = err.stream


if __name__ == "__main__":
    main()
