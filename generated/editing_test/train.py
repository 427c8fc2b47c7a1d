# /// script
# requires-python = ">=3.10"
# dependencies = [
#     "numpy",
#     "pillow",
#     "torch>=2.14",
#     "tqdm",
# ]
# ///
"""Test editing_test.

    python train.py --test CHECKPOINT
    torchrun --nproc-per-node N train.py --test CHECKPOINT

Launch it by its path, from the folder that your imports and data paths start at.
Rendered from editing_test.yaml: edit that, and run `specgen render` again.
"""

import argparse
import atexit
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
import zlib
from collections.abc import (
    Callable,
    Iterable,
    Iterator,
    Mapping,
    MutableMapping,
    Sequence,
)
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

import numpy as np
import torch
from PIL import Image
from torch import Generator, Tensor, nn
from torch import distributed as dist
from torch.utils.data import DataLoader, IterableDataset, default_collate
from tqdm import tqdm

sys.path.insert(0, os.getcwd())  # Import from the launch folder, as `python -m` does.

from examples.shape_models import Restorer
from examples.shapes import Blurred

VAL_BATCH_SIZE = 1
WORKERS = 0

TIMEOUT_SECONDS = 600
WAIT_TIMEOUT_SECONDS = 7200

LOG_LEVEL = "INFO"


class Args(argparse.Namespace):
    """The defaults of flags. `parse_args` lists them all."""

    work_dir: str = "work_dirs/editing_test"
    seed: int = 0
    device: str = "auto"


args = Args()


def build_model() -> nn.Module:
    return Restorer()


def build_test_set() -> Any:
    return Blurred(
        count=3,
        seed=2,
    )


def predict(model: Any, batch: Any) -> tuple[Any, Any]:
    inputs, targets = split_batch(batch)
    return self_ensemble(model, inputs), targets


def evaluate(model: nn.Module, dataset: Any, folder: Path) -> dict[str, float]:
    reader = BatchReader(dataset, default_collate)
    batches = split_into_batches(dataset, VAL_BATCH_SIZE)
    if args.smoke:
        batches = batches[:2]
    kept = {}
    pictures = folder / "images"
    with evaluation_mode(model):
        copy_from_main(saved_buffers(model).values())  # Score what a checkpoint holds.
        for indices, batch in batches_of_rank(reader, batches, args.seed, WORKERS):
            predictions, _ = predict(model, batch)
            require_one_each(predictions, indices)
            for index, prediction in zip(indices, predictions, strict=True):
                kept[index] = {
                    "index": index,
                    "file": save_image(pictures, index, prediction),
                }
    records = in_dataset_order(kept)
    path = folder / "predictions.json"
    world.on_main(lambda: write_json(path, records))
    return {}


def test(folder: Path, path: str) -> None:
    model = seeded(build_model, args.seed).to(world.device)
    checkpoint = read_checkpoint(Path(path))
    load_weights(model, checkpoint, path, strict=True)
    dataset = seeded(build_test_set, args.seed)
    world.on_main(lambda: remove_earlier_outputs(folder))
    report_test(folder, evaluate(model, dataset, folder))


def main() -> None:
    parse_args()
    if not (args.test or args.load_from):
        raise RunError("There are no weights to test. Give --test CHECKPOINT.")
    world.join(pick_device(args.device), TIMEOUT_SECONDS, WAIT_TIMEOUT_SECONDS)
    folder = smoke_folder() if args.smoke else Path(os.path.expanduser(args.work_dir))
    with work_folder(folder / "test", "test.log", LOG_LEVEL):
        test(folder / "test", args.test or args.load_from)
    world.leave()


# Support code, from here to the end.


def parse_args() -> None:
    parser = argparse.ArgumentParser(usage="%(prog)s [options]", allow_abbrev=False)
    add = parser.add_argument
    add("--work-dir", help="folder of the run")
    add("--seed", type=int, help="everything random follows from it")
    add("--device", choices=["auto", "cpu", "cuda", "mps"])
    add("--load-from", metavar="WEIGHTS", help="initial weights")
    add("--smoke", action="store_true", help="a short trial in a temporary folder")
    add("--test", metavar="CHECKPOINT", help="score these weights, and train nothing")
    parser.parse_args(namespace=args)


# --- Processes, devices and seeds ---


CPU = torch.device("cpu")
T = TypeVar("T")
State = dict[str, Any]
log = logging.getLogger("train")


class RunError(SystemExit):
    """A failure that every rank raises, and whose message needs no traceback."""


class Refusal(RunError):
    """The run never began, so its folder keeps the status that it had."""


def connect_store(timeout: timedelta) -> dist.Store:
    store, _, _ = next(dist.rendezvous("env://", timeout=timeout))
    # A restarted group must not find the addresses that the dead one left.
    return dist.PrefixStore(os.getenv("TORCHELASTIC_RESTART_COUNT", "0"), store)


class World:
    """The processes of this run, and what they do together besides training."""

    rank = 0
    size = 1
    device = CPU
    group: Any = None

    def join(
        self,
        device: torch.device,
        timeout: float,
        wait_timeout: float,
        backend: str | None = None,
        connect: Callable[[timedelta], dist.Store] = connect_store,
    ) -> None:
        self.device = device
        if "RANK" not in os.environ:
            return
        self.rank, self.size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        patience = timedelta(seconds=wait_timeout)
        dist.init_process_group(
            backend or dist.get_default_backend_for_device(device),
            store=connect(patience),
            rank=self.rank,
            world_size=self.size,
            timeout=timedelta(seconds=timeout),
        )
        # Waiting for one rank to score or save must not trip the training timeout.
        self.group = dist.new_group(backend="gloo", timeout=patience)

    def leave(self) -> None:
        if self.group:
            self.gather(None)
            dist.destroy_process_group()
            self.group = None  # Its threads end now; at exit they could abort Python.

    def gather(self, value: T) -> list[T]:
        """Every rank's `value`, on every rank."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, self.group)
        return values

    def on_main(self, action: Callable[[], T]) -> T:
        """Run `action` on rank 0, and give all ranks its result or its failure."""
        result: Any = None
        try:
            result = action() if self.rank == 0 else None
        except RunError as error:
            result = error
        except Exception as error:
            log.exception("Rank 0 failed:")
            result = RunError(repr(error))
        result = self.gather(result)[0]
        if isinstance(result, RunError):
            raise result
        return result  # type: ignore[no-any-return]


world = World()


def gather_on_main(value: T) -> list[T]:
    """Every rank's `value` on rank 0, and an empty list elsewhere."""
    values = [value] * world.size if world.rank == 0 else []
    if world.size > 1:
        dist.gather_object(value, values or None, dst=0, group=world.group)
    return values


def copy_from_main(tensors: Iterable[Tensor]) -> None:
    if world.size > 1:
        world.gather(None)  # Latecomers are awaited under the longer timeout.
        for tensor in tensors:
            shared = tensor.detach().contiguous()
            dist.broadcast(shared, src=0, group=world.group if shared.is_cpu else None)
            tensor.data.copy_(shared)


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


def describe(values: Mapping[str, Any]) -> str:
    def show(value: Any) -> str:
        if isinstance(value, Mapping):
            return f"({describe(value)})"
        return f"{value:.4g}" if isinstance(value, float) else str(value)

    return "  ".join(f"{k} {show(v)}" for k, v in values.items() if v is not None)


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


def saved_buffers(model: nn.Module) -> dict[str, Tensor]:
    state = model.state_dict()
    return {name: buffer for name, buffer in model.named_buffers() if name in state}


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


# --- Evaluation ---


@contextmanager
def evaluation_mode(model: nn.Module) -> Iterator[None]:
    """No gradients in the block; after it, modes and buffers are as they were."""
    modes = [(module, module.training) for module in model.modules()]
    buffers = {name: buffer.clone() for name, buffer in saved_buffers(model).items()}
    with torch.no_grad():
        try:
            model.eval()
            yield
        finally:
            model.train(modes[0][1])
            for module, training in modes:
                module.training = training
            for name, buffer in buffers.items():
                model.get_buffer(name).copy_(buffer)


def split_batch(batch: Any) -> tuple[Any, Any]:
    """Inputs and targets. Unlabelled data has None for its targets."""
    if isinstance(batch, Mapping):
        raise TypeError(
            f"A batch has the keys {list(batch)}: set `select` or `eval.predict`."
        )
    if not isinstance(batch, (list, tuple)):
        return batch, None
    return batch[0], batch[1] if len(batch) > 1 else None


def require_one_each(predictions: Any, indices: range) -> None:
    is_mapping = isinstance(predictions, Mapping)
    if is_mapping or len(predictions) != len(indices):
        found = f"the keys {list(predictions)}" if is_mapping else len(predictions)
        raise ValueError(
            f"Expected {len(indices)} predictions, one per sample, but got {found}: "
            "set `select.output` or `eval.predict`."
        )


def split_into_batches(dataset: Any, size: int) -> list[range]:
    """The same batches for any process count, so the score is the same too."""
    indices = range(count_samples(dataset))
    if not indices:
        raise RunError("There is nothing to evaluate: the dataset is empty.")
    return [indices[start : start + size] for start in indices[::size]]


def batches_of_rank(
    reader: BatchReader, batches: Sequence[range], seed: int, workers: int
) -> Iterator[tuple[range, Any]]:
    """This rank's share of `batches`, on the device and with their indices."""
    own = batches[world.rank :: world.size]
    jobs = [(f"{seed} evaluate {indices}", 0, indices or batches[0]) for indices in own]
    for indices, batch in zip(own, make_loader(reader, jobs, workers)(), strict=True):
        reseed(seed, "predict", indices.start)
        yield indices, to_device(batch, world.device)


def in_dataset_order(kept: dict[int, Any]) -> list[Any]:
    """What all ranks have kept by sample index, as one list on rank 0."""
    merged = {k: v for own in gather_on_main(kept) for k, v in own.items()}
    return [merged[index] for index in sorted(merged)]


def write_metrics(
    folder: Path, metrics: Mapping[str, float]
) -> tuple[dict[str, float], str]:
    """Write and return the metrics that have a value, with a line of the main ones."""
    numbers = {name: value for name, value in metrics.items() if math.isfinite(value)}
    world.on_main(lambda: write_json(folder / "metrics.json", numbers))
    return numbers, describe({k: v for k, v in numbers.items() if "/" not in k})


def remove_earlier_outputs(folder: Path) -> None:
    """The files of another test must not pass for this one's."""
    for name in ("images", "arrays"):
        for path in folder.glob(f"{name}/{'[0-9]' * 6}*"):
            path.unlink()


def report_test(folder: Path, metrics: Mapping[str, float]) -> None:
    log.info(f"test {write_metrics(folder, metrics)[1]}  (written to {folder})")
    write_status(folder, "finished")


def self_ensemble(restore: Callable[[Tensor], Tensor], images: Tensor) -> Tensor:
    """The mean output over the 8 flips and rotations, each undone again."""
    outputs = []
    for turns in range(4):
        turned = images.rot90(turns, (-2, -1))
        for output in (restore(turned), restore(turned.flip(-1)).flip(-1)):
            outputs.append(output.rot90(-turns, (-2, -1)))
    return torch.stack(outputs).mean(0)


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


if __name__ == "__main__":
    main()
