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
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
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
from parts.files.unpickling import load_safely
from runtime.checkpoints.files import CheckpointFiles, sync_folder, write_checkpoint
from runtime.checkpoints.reading import read_checkpoint
from runtime.core.names import State
from runtime.core.world import on_main, world
from runtime.features.accumulation import gradients_of, mean_gradients
from runtime.features.background_saves import BackgroundFiles
from runtime.features.fsdp.shard_metadata import SafeShardReader
from runtime.features.fsdp.sharding import shard_checkpoint, shard_like
from runtime.folder.work_folder import WorkFolder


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


def empty_on_disk(folder: Path, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """It lies in a file without a name, so the system need not keep it in memory."""
    with NamedTemporaryFile(dir=folder) as file:
        flat = torch.from_file(file.name, True, math.prod(shape), dtype=dtype)
    return flat.view(*shape)


def split_off_shards(checkpoint: State) -> tuple[State, State]:
    """The sharded tensors, and the rest with a note in the place of each."""
    shards: State = {}

    def take_out(tensor: DTensor) -> State:
        key = str(len(shards))
        shards[key] = tensor.detach()
        return {"shard_key": key, "shape": list(tensor.shape), "dtype": tensor.dtype}

    return shards, to_cpu(map_shards(checkpoint, take_out))


def first_cause(error: dcp.CheckpointException) -> str:
    rank, (cause, _) = min(error.failures.items())
    return f"{cause.__context__ or cause} (on rank {rank})"


def read_shards(path: Path, rest: State, allocate: Callable[..., Tensor]) -> State:
    """`rest`, with each note replaced by the tensor that it stands for."""
    shards: State = {}

    def make_room(note: State) -> Tensor:
        room = allocate(note["shape"], dtype=note["dtype"])
        shards[note["shard_key"]] = room
        return room

    checkpoint: State = map_shards(rest, make_room)
    warnings.filterwarnings("ignore", ".*load in a single process")
    try:
        dcp.load(
            shards, storage_reader=SafeShardReader(path), process_group=world.group
        )
    except dcp.CheckpointException as error:
        sys.exit(f"Cannot read {path}: {first_cause(error)}")
    return checkpoint


def read_sharded_weights(
    path: Path, allocate: Callable[..., Tensor] = torch.empty
) -> State:
    """The whole tensors, from a folder of shards."""
    rest = read_checkpoint(path / "rest.pth")
    wanted: State = {
        key: rest[key] for key in ("state_dict", "meta", "frozen") if key in rest
    }
    return read_shards(path, wanted, allocate)


def remove_checkpoint(path: Path) -> None:
    if path.is_dir():
        # The rename comes first, so that a kill leaves no half of a checkpoint.
        shutil.rmtree(path.with_name(".outdated"), ignore_errors=True)
        shutil.rmtree(path.rename(path.with_name(".outdated")))
    path.unlink(missing_ok=True)


class ShardedFiles(CheckpointFiles):
    """Each rank writes its shards into a folder, where `rest.pth` has all else."""

    suffix = ".dcp"

    def __init__(
        self,
        folder: WorkFolder,
        model: nn.Module,
        keep: int = 0,
        allocate: Callable[..., Tensor] = torch.empty,
    ) -> None:
        """`allocate` makes room for whole tensors."""
        super().__init__(folder, keep)
        self.model = model
        self.allocate = allocate
        self.unfinished = folder.path / ".unfinished.dcp.tmp"

    def whole_on_main(self, tensor: DTensor) -> Tensor | None:
        gathered = tensor.full_tensor()
        if world.rank > 0:
            return None
        return self.allocate(tensor.shape, dtype=tensor.dtype).copy_(gathered)

    def store(self, name: str, checkpoint: State, is_last: bool) -> None:
        is_folder = name.endswith(".dcp")
        # The ordinary file comes first, so that a finished run always has it.
        if is_last or not is_folder:
            gathered = map_shards(checkpoint, self.whole_on_main)
            super().store("latest.pth" if is_folder else name, gathered, is_last)
        if is_folder:
            shards, rest = split_off_shards(checkpoint)
            self.finish()
            on_main(lambda: remove_checkpoint(self.folder.own(self.unfinished.name)))
            self.store_shards(self.folder.path / name, shards, rest)

    def store_shards(self, path: Path, shards: State, rest: State) -> None:
        with self.writing_shards(path):
            dcp.save(shards, checkpoint_id=self.unfinished, process_group=world.group)
        on_main(lambda: self.complete(path, rest))

    @contextmanager
    def writing_shards(self, path: Path) -> Iterator[None]:
        try:
            yield
        except dcp.CheckpointException as error:
            # torch wraps the disk's own error, and only the wrapper gets this far.
            is_full = shutil.disk_usage(self.folder.path).free < 2**20
            cause = os.strerror(errno.ENOSPC) if is_full else first_cause(error)
            shutil.rmtree(self.unfinished, ignore_errors=True)
            sys.exit(f"Cannot write {path}: {cause}")

    def complete(self, path: Path, rest: State) -> None:
        sizes = {file.name: file.stat().st_size for file in self.unfinished.iterdir()}
        write_checkpoint(self.unfinished / "rest.pth", rest | {"shard_files": sizes})
        # A folder cannot be replaced in one step. Until then a resume finds the twin.
        twin = path.with_name(path.name.replace("_", "_0"))
        if path.exists():
            remove_checkpoint(twin)
            path.rename(twin)
        self.unfinished.rename(path)
        sync_folder(self.folder.path)
        remove_checkpoint(twin)
        for outdated in rest["run"]["files"][: -self.keep]:
            remove_checkpoint(self.folder.path / outdated)

    def link_latest(self, name: str) -> None:
        """Only a finished run has a `latest.pth`, and that is a file of its own."""

    def peek(self, path: Path) -> State:
        if not path.is_dir():
            return super().peek(path)
        rest: State = load_safely(path / "rest.pth")
        for name, size in rest["shard_files"].items():
            if not (path / name).exists() or (path / name).stat().st_size != size:
                raise OSError(f"{path / name}: it is missing or cut short")
        return rest

    def checksum(self, path: Path) -> str:
        return super().checksum(path / "rest.pth" if path.is_dir() else path)

    def read(self, path: Path) -> State:
        if not path.is_dir():
            return self.adopt(read_checkpoint(path, mmap=True))
        rest = read_checkpoint(path, lambda path, mmap: self.peek(path))
        like: Any = next(self.model.parameters())
        empty = partial(
            empty_shards, device_mesh=like.device_mesh, placements=[Shard(0)]
        )
        return read_shards(path, rest, empty)

    def adopt(self, checkpoint: State) -> State:
        return shard_checkpoint(self.model, checkpoint)


class BackgroundShardedFiles(ShardedFiles, BackgroundFiles):
    def __init__(self, *arguments: Any, timeout: float, **options: Any) -> None:
        super().__init__(*arguments, **options)
        # The writing thread's messages must not mix with the loop's.
        self.group: Any = dist.new_group(
            backend="gloo", timeout=timedelta(seconds=timeout)
        )

    def store_shards(self, path: Path, shards: State, rest: State) -> None:
        rest = copy.deepcopy(rest)
        written: Any = dcp.async_save(
            shards, checkpoint_id=self.unfinished, process_group=self.group
        )

        def wait_and_complete() -> None:
            with self.writing_shards(path):
                written.result()
            if world.rank == 0:
                self.complete(path, rest)

        self.start(wait_and_complete)


@dataclass
class ShardedGradients:
    """What has been accumulated, and averaged, between two updates."""

    model: nn.Module

    def state_dict(self) -> list[State]:
        # They are views, which a save in the background could not copy.
        return [{name: own.clone() for name, own in gradients_of(self.model).items()}]

    def load_state_dict(self, ranks: list[State]) -> None:
        gradients = mean_gradients(ranks)
        for name, parameter in self.model.named_parameters():
            if name in gradients:
                parameter.grad = shard_like(parameter, gradients[name])
