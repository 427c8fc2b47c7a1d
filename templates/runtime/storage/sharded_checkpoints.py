"""Checkpoints of a sharded model: folders on the way, ordinary files at the end."""

import copy
import errno
import math
import os
import shutil
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from functools import cache, partial
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Any

import torch
from torch import Tensor, nn
from torch import distributed as dist
from torch.distributed import checkpoint as dcp
from torch.distributed.tensor import DTensor, Shard
from torch.distributed.tensor import empty as empty_shards

from parts.base.devices import to_cpu
from runtime.core.names import State
from runtime.core.world import on_main, world
from runtime.scale.sharding import shard_checkpoint
from runtime.slots import args, has, spec
from runtime.storage.background import store_in_background, writer
from runtime.storage.checkpoints import (
    read_checkpoint,
    store,
    sync_folder,
    write_checkpoint,
)


def map_shards(value: Any, convert: Callable[[Any], Any]) -> Any:
    """A copy in which sharded tensors, or the notes in their place, are converted."""
    if isinstance(value, DTensor) or (isinstance(value, dict) and "shard_key" in value):
        return convert(value)
    if isinstance(value, dict):
        result = copy.copy(value)
        result.update({key: map_shards(item, convert) for key, item in value.items()})
        return result
    if isinstance(value, list):
        return [map_shards(item, convert) for item in value]
    return value


def empty_on_disk(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """It lies in a file without a name, so the system need not keep it in memory."""
    with NamedTemporaryFile(dir=args.work_dir) as file:
        flat = torch.from_file(file.name, True, math.prod(shape), dtype=dtype)
    return flat.view(*shape)


def whole_on_main(tensor: DTensor) -> Tensor | None:
    gathered = tensor.full_tensor()
    if has.meta_init:
        if world.rank == 0:
            return empty_on_disk(tensor.shape, tensor.dtype).copy_(gathered)
        return None
    else:
        return gathered.cpu() if world.rank == 0 else None


def split_off_shards(checkpoint: State) -> tuple[State, State]:
    """The sharded tensors, and the rest with a note in the place of each."""
    shards: State = {}

    def take_out(tensor: DTensor) -> State:
        key = str(len(shards))
        shards[key] = tensor.detach()
        return {"shard_key": key, "shape": list(tensor.shape), "dtype": tensor.dtype}

    return shards, to_cpu(map_shards(checkpoint, take_out))


def read_shards(path: Path, rest: State, allocate: Callable[..., Tensor]) -> State:
    """`rest`, with each note replaced by the tensor that it stands for."""
    shards: State = {}

    def make_room(note: State) -> Tensor:
        room = shards[note["shard_key"]] = allocate(note["shape"], dtype=note["dtype"])
        return room

    checkpoint: State = map_shards(rest, make_room)
    warnings.filterwarnings("ignore", ".*load in a single process")
    try:
        dcp.load(shards, checkpoint_id=path, process_group=world.group)
    except dcp.CheckpointException as error:
        sys.exit(f"Cannot read {path}: {first_cause(error)}")
    return checkpoint


def read_sharded_weights(path: Path) -> State:
    """The whole tensors, from a folder of shards."""
    rest = read_checkpoint(path / "rest.pth")
    wanted = {key: rest[key] for key in ("state_dict", "meta")}
    if has.trainable_only:
        wanted["frozen"] = rest.get("frozen", {})
    return read_shards(path, wanted, empty_on_disk if has.meta_init else torch.empty)


def first_cause(error: dcp.CheckpointException) -> str:
    rank, (cause, _) = min(error.failures.items())
    return f"{cause.__context__ or cause} (on rank {rank})"


def remove_checkpoint(path: Path) -> None:
    if path.is_dir():
        # The rename comes first, so that a kill leaves no half of a checkpoint.
        shutil.rmtree(path.with_name(".outdated"), ignore_errors=True)
        shutil.rmtree(path.rename(path.with_name(".outdated")))
    path.unlink(missing_ok=True)


def peek_sharded(path: Path) -> State:
    """Each rank writes its shards into a folder; `rest.pth` there has all else."""
    if not path.is_dir():
        return read_checkpoint(path, mmap=True)
    rest = read_checkpoint(path / "rest.pth")
    for name, size in rest["shard_files"].items():
        if not (path / name).exists() or (path / name).stat().st_size != size:
            sys.exit(f"Cannot read {path / name}: it is missing or cut short.")
    return rest


def read_sharded(path: Path, model: nn.Module) -> State:
    if not path.is_dir():
        return shard_checkpoint(model, read_checkpoint(path))
    like: Any = next(model.parameters())
    empty = partial(empty_shards, device_mesh=like.device_mesh, placements=[Shard(0)])
    return read_shards(path, peek_sharded(path), empty)


def unfinished_shards() -> Path:
    return Path(args.work_dir, ".unfinished.dcp.tmp")


@contextmanager
def writing_shards(path: Path) -> Iterator[None]:
    try:
        yield
    except dcp.CheckpointException as error:
        # torch wraps the disk's own error, and only the wrapper gets this far.
        is_full = shutil.disk_usage(args.work_dir).free < 2**20
        cause = os.strerror(errno.ENOSPC) if is_full else first_cause(error)
        shutil.rmtree(unfinished_shards(), ignore_errors=True)
        sys.exit(f"Cannot write {path}: {cause}")


def complete_shards(path: Path, rest: State) -> None:
    unfinished = unfinished_shards()
    sizes = {file.name: file.stat().st_size for file in unfinished.iterdir()}
    write_checkpoint(f"{unfinished.name}/rest.pth", rest | {"shard_files": sizes})
    # A folder cannot be replaced in one step. Until then a resume finds the twin.
    twin = path.with_name(path.name.replace("_", "_0"))
    if path.exists():
        remove_checkpoint(twin)
        path.rename(twin)
    unfinished.rename(path)
    sync_folder()
    remove_checkpoint(twin)
    if has.keep:
        for outdated in rest["run"]["files"][: -max(spec.keep, 0)]:
            remove_checkpoint(args.work_dir / outdated)


@cache
def writing_group() -> Any:
    """The writing thread's messages must not mix with the loop's."""
    return dist.new_group(backend="gloo", timeout=timedelta(seconds=spec.wait_timeout))


def store_shards(path: Path, checkpoint: State) -> None:
    shards, rest = split_off_shards(checkpoint)
    unfinished = unfinished_shards()
    if has.saves_in_background:
        writer.finish()
    on_main(lambda: remove_checkpoint(unfinished))
    if has.saves_in_background:
        rest, group = copy.deepcopy(rest), writing_group()
        written: Any = dcp.async_save(
            shards, checkpoint_id=unfinished, process_group=group
        )

        def complete() -> None:
            with writing_shards(path):
                written.result()
            if world.rank == 0:
                complete_shards(path, rest)

        writer.start(complete)
    else:
        with writing_shards(path):
            dcp.save(shards, checkpoint_id=unfinished, process_group=world.group)
        on_main(lambda: complete_shards(path, rest))


def store_sharded(name: str, checkpoint: State, finished: bool) -> None:
    is_folder = name.endswith(".dcp")
    # The ordinary file comes first, so that a finished run always has it.
    if finished or not is_folder:
        file = "latest.pth" if is_folder else name
        gathered = map_shards(checkpoint, whole_on_main)
        if has.saves_in_background:
            store_in_background(file, gathered)
        else:
            on_main(lambda: store(file, to_cpu(gathered)))
    if is_folder:
        store_shards(args.work_dir / name, checkpoint)
