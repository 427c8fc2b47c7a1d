# /// script
# requires-python = ">=3.10"
# dependencies = ["numpy", "pillow", "torch>=2.4", "tqdm"]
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
import subprocess
import sys
import time
import traceback
import zlib
from collections import OrderedDict
from collections.abc import (
    Callable,
    Generator,
    Iterator,
    Mapping,
    MutableMapping,
    Sequence,
    Sized,
)
from contextlib import contextmanager, suppress
from dataclasses import fields, is_dataclass
from datetime import timedelta
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

if tuple(map(int, torch.__version__.split(".")[:2])) < (2, 4):
    sys.exit("This script needs torch 2.4. The spec's `torch` sets an older one.")

import numpy as np
from PIL import Image
from torch import Tensor, nn
from torch import distributed as dist
from torch.serialization import add_safe_globals, clear_safe_globals, get_safe_globals
from torch.utils.data import IterableDataset, default_collate
from tqdm import tqdm

sys.path.insert(0, os.getcwd())  # Import from the launch folder, as `python -m` does.

from examples.shape_models import Restorer
from examples.shapes import Blurred

VAL_BATCH_SIZE = 1

parser = argparse.ArgumentParser(usage="%(prog)s [options]", allow_abbrev=False)
add = parser.add_argument
add("--work-dir", default="work_dirs/editing_test", help="folder of the run")
add("--seed", type=int, default=0, help="everything random follows from it")
add("--device", default="auto", choices=["auto", "cpu", "cuda", "mps"])
add("--load-from", metavar="WEIGHTS", help="initial weights")
add("--smoke", action="store_true", help="a short trial in a temporary folder")
add("--test", metavar="CHECKPOINT", help="score these weights, and train nothing")
args = parser.parse_args([])  # The defaults, until `main` reads the command line.


def build_model() -> nn.Module:
    return Restorer()


def build_test_set() -> Any:
    return Blurred(count=3, seed=2)


def predict(model: Any, batch: Any) -> tuple[Any, Any]:
    inputs, targets = split_batch(batch)
    return self_ensemble(model, inputs), targets


def evaluate(model: nn.Module, dataset: Any) -> dict[str, float]:
    batches = split_into_batches(dataset)
    pictures = args.work_dir / "images"
    with evaluation_mode(model):
        for indices, batch in val_batches(dataset, batches):
            predictions, _ = predict(model, batch)
            require_one_each(predictions, indices)
            with spool.batch() as kept:
                for index, prediction in zip(indices, predictions, strict=True):
                    kept[index] = {
                        "index": index,
                        "file": save_image(pictures, index, prediction),
                    }
    return {}


def test() -> None:
    model = seeded(build_model).to(world.device)
    load_weights(model, args.test, strict=True)
    on_main(record_start)
    write_status("running")
    dataset = seeded(build_test_set)
    on_main(remove_earlier_outputs)
    metrics = with_values(evaluate(model, dataset))
    tested = {"checkpoint": os.path.abspath(args.test), "data": "data.test"}
    write_json("tested.json", tested | {"samples": len(dataset), "command": sys.argv})
    write_json("metrics.json", metrics)
    log.info(f"test {describe(headline(metrics))}  (written to {args.work_dir})")
    spool.write()
    write_status("finished")


def main() -> None:
    parser.parse_args(namespace=args)
    if not 0 <= args.seed < 2**32:
        parser.error("--seed must be from 0 to 4294967295")
    args.test = args.test or args.load_from
    if not args.test:
        sys.exit("There are no weights to test. Give --test CHECKPOINT.")
    world.join()
    open_work_folder()
    with recording_failures():
        test()
    world.leave()


# Support code, from here to the end.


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


# --- Losses, parameters and wrappers ---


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


def describe(values: State) -> str:

    def show(value: Any) -> str:
        if isinstance(value, dict):
            return f"({describe(value)})"
        return f"{value:.4g}" if isinstance(value, float) else str(value)

    return "  ".join(f"{k} {show(v)}" for k, v in values.items() if v is not None)


def headline(metrics: State) -> State:
    """Names with a `/` are cells of a table."""
    return {name: value for name, value in metrics.items() if "/" not in name}


def git(*words: str) -> bytes:
    """Empty without git, or outside a repository."""
    command = ["git", "--no-optional-locks", *words]
    try:
        return subprocess.check_output(command, stderr=subprocess.DEVNULL)
    except (OSError, subprocess.CalledProcessError):
        return b""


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


# --- Scorers ---


def self_ensemble(restore: Callable[[Tensor], Tensor], images: Tensor) -> Tensor:
    """The mean output over the 8 flips and rotations, each undone again."""
    outputs = []
    for turns in range(4):
        turned = images.rot90(turns, (-2, -1))
        straight = restore(turned).clone()  # A CUDA graph would overwrite it.
        for output in (straight, restore(turned.flip(-1)).flip(-1)):
            outputs.append(output.rot90(-turns, (-2, -1)))
    return torch.stack(outputs).mean(0)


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
    lines += [json.dumps(start, default=str).encode(), b""]
    write_file(path.name, lambda file: file.write(b"\n".join(lines)))


def open_work_folder() -> None:
    if args.smoke:
        scratch = TemporaryDirectory(prefix="smoke_")
        atexit.register(scratch.cleanup)
        args.work_dir = world.gather(scratch.name)[0]
    args.work_dir = Path(args.work_dir, "test").expanduser()
    on_main(lock_work_folder)
    name = "test.log"
    text_log = logging.FileHandler(args.work_dir / name, "a", "utf-8", delay=True)
    for handler in (Console(), text_log):
        handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%F %T"))
        log.addHandler(handler)
    log.setLevel("ERROR" if world.rank else "INFO")
    log.propagate = False


def write_status(state: str) -> None:
    write_json("status.json", {"state": state})


def load_weights(model: nn.Module, path: str, strict: bool) -> Any:
    checkpoint = read_foreign_checkpoint(path)
    if isinstance(frozen := checkpoint.get("frozen"), dict) and frozen:
        sys.exit(f"{path} lacks {min(frozen)}: set `checkpoint.trainable_only`.")
    weights = bare_weights(model, checkpoint)
    explain_misfits(model.state_dict(), weights, path, strict)
    missing, unexpected = model.load_state_dict(weights, strict=False)
    if missing and (strict or len(unexpected) == len(weights)):
        sys.exit(f"{path} lacks the weights {missing}.")
    report = log.warning if missing or unexpected else log.info
    report(f"Loaded {path}. Missing keys: {missing}. Unexpected keys: {unexpected}.")


# --- Evaluation ---


def remove_earlier_outputs() -> None:
    """The files of another test must not pass for this one's."""
    for name in ("images", "arrays"):
        for path in args.work_dir.glob(f"{name}/{'[0-9]' * 6}*"):
            path.unlink()


@contextmanager
def evaluation_mode(model: nn.Module) -> Iterator[None]:
    """No gradients in the block. After it, modes and buffers are as they were."""
    modes, own = {part: part.training for part in model.modules()}, buffers_of(model)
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
    batches = [indices[start:][:VAL_BATCH_SIZE] for start in indices[::VAL_BATCH_SIZE]]
    return batches[: 2 if args.smoke else None]


def val_batches(dataset: Any, batches: list[range]) -> Iterator[Any]:
    """This rank's share of `batches`, each with its indices."""
    own = batches[world.rank :: world.size]
    for indices in own:
        seed = f"{args.seed} evaluate {indices}"
        batch = default_collate(load_samples(dataset, seed, indices))
        reseed(args.seed, "predict", indices.start)
        yield indices, to_device(batch, world.device)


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


def lock_work_folder() -> None:
    """The system frees this lock when the process dies, and workers never hold it."""
    try:
        args.work_dir.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(args.work_dir / ".lock", os.O_WRONLY | os.O_CREAT, 0o666)
    except OSError as error:
        sys.exit(f"Cannot lock the work folder {args.work_dir}: {error}")
    try:
        import fcntl

        fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):
        sys.exit(f"A running job is using {args.work_dir}. Give --work-dir.")
    except (ImportError, OSError):
        log.warning(
            f"WARNING: {args.work_dir} has no locks. Start no second job in it."
        )


class Console(logging.Handler):
    """Writes above the progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        with suppress(OSError):  # A closed terminal must not cost the last save.
            tqdm.write(self.format(record))
            sys.stdout.flush()


def keep_diff() -> str:
    """Writes what is not committed, as `git apply` takes it. Returns the file's name."""
    diff = git("diff-index", "--patch", "--binary", "HEAD")
    name = f"uncommitted_{zlib.crc32(diff):08x}.diff"
    write_file(name, lambda file: file.write(diff))
    return name


if __name__ == "__main__":
    main()
