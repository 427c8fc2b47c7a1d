"""Checkpoints of a sharded model: folders on the way, ordinary files at the end."""

import copy
import errno
import os
import shutil
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch import distributed as dist
from torch.distributed import checkpoint as dcp
from torch.distributed.tensor import DTensor, Shard
from torch.distributed.tensor import empty as empty_shards

from runtime.aliases import State
from runtime.background import BackgroundCheckpoints
from runtime.checkpoints import Checkpoints, read_checkpoint, write_checkpoint
from runtime.devices import to_cpu
from runtime.errors import Refusal, RunError
from runtime.progress import Progress
from runtime.sharding import shard_checkpoint
from runtime.world import world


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


def whole_on_main(tensor: DTensor) -> Tensor | None:
    gathered = tensor.full_tensor()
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
        raise Refusal(f"Cannot read {path}: {first_cause(error)}") from None
    return checkpoint


def or_from_shards(read_file: Callable[[Path], State]) -> Callable[[Path], State]:
    """A reader of weights that also takes a folder of shards."""

    def read(path: Path) -> State:
        if not path.is_dir():
            return read_file(path)
        rest = read_checkpoint(path / "rest.pth")
        wanted = {key: rest[key] for key in ("state_dict", "meta")}
        return read_shards(path, wanted, torch.empty)

    return read


def first_cause(error: dcp.CheckpointException) -> str:
    rank, (cause, _) = min(error.failures.items())
    return f"{cause.__context__ or cause} (on rank {rank})"


def remove_checkpoint(path: Path) -> None:
    if path.is_dir():
        # The rename comes first, so that a kill leaves no half of a checkpoint.
        shutil.rmtree(path.with_name(".outdated"), ignore_errors=True)
        shutil.rmtree(path.rename(path.with_name(".outdated")))
    path.unlink(missing_ok=True)


class ShardedCheckpoints(Checkpoints):
    """Each rank writes its shards into a folder; `rest.pth` there has all else."""

    suffix = ".dcp"

    def __init__(self, folder: Path, model: nn.Module, progress: Progress) -> None:
        super().__init__(folder)
        self.model, self.progress = model, progress
        self.unfinished = folder / ".unfinished.dcp.tmp"

    def peek(self, path: Path) -> State:
        if not path.is_dir():
            return super().peek(path)
        rest = read_checkpoint(path / "rest.pth")
        for name, size in rest["shard_files"].items():
            if not (path / name).exists() or (path / name).stat().st_size != size:
                raise Refusal(f"Cannot read {path / name}: it is missing or cut short.")
        return rest

    def read(self, path: Path) -> State:
        if not path.is_dir():
            return shard_checkpoint(self.model, read_checkpoint(path))
        like: Any = next(self.model.parameters())
        empty = partial(
            empty_shards, device_mesh=like.device_mesh, placements=[Shard(0)]
        )
        return read_shards(path, self.peek(path), empty)

    def write(self, path: Path, checkpoint: State, outdated: list[str]) -> None:
        is_folder = path.suffix == self.suffix
        # The ordinary file comes first, so that a finished run always has it.
        if self.progress.finished or not is_folder:
            file = self.folder / "latest.pth" if is_folder else path
            super().write(file, map_shards(checkpoint, whole_on_main), [])
        if is_folder:
            self.write_folder(path, *split_off_shards(checkpoint), outdated)

    def write_folder(
        self, path: Path, shards: State, rest: State, outdated: list[str]
    ) -> None:
        world.on_main(lambda: remove_checkpoint(self.unfinished))
        with self.writing(path):
            dcp.save(shards, checkpoint_id=self.unfinished, process_group=world.group)
        world.on_main(lambda: self.complete(path, rest, outdated))

    @contextmanager
    def writing(self, path: Path) -> Iterator[None]:
        try:
            yield
        except dcp.CheckpointException as error:
            # torch wraps the disk's own error, and only the wrapper gets this far.
            is_full = shutil.disk_usage(self.folder).free < 2**20
            cause = os.strerror(errno.ENOSPC) if is_full else first_cause(error)
            shutil.rmtree(self.unfinished, ignore_errors=True)
            raise RunError(f"Cannot write {path}: {cause}") from None

    def complete(self, path: Path, rest: State, outdated: list[str]) -> None:
        sizes = {file.name: file.stat().st_size for file in self.unfinished.iterdir()}
        write_checkpoint(self.unfinished / "rest.pth", rest | {"shard_files": sizes})
        # A folder cannot be replaced in one step. Until then a resume finds the twin.
        twin = path.with_name(path.name.replace("_", "_0"))
        if path.exists():
            remove_checkpoint(twin)
            path.rename(twin)
        self.unfinished.rename(path)
        self.mark_latest(path)
        for name in (twin.name, *outdated):
            remove_checkpoint(self.folder / name)

    def mark_latest(self, path: Path) -> None:
        """`latest.pth` is an ordinary file here, which the end of the run writes."""
        super().mark_latest(self.folder / "latest.pth")


class BackgroundShardedCheckpoints(ShardedCheckpoints, BackgroundCheckpoints):
    """Training waits for a copy of each rank's shards, and not for the disk."""

    def __init__(
        self, folder: Path, model: nn.Module, progress: Progress, timeout: float
    ) -> None:
        super().__init__(folder, model, progress)
        # The writing thread's messages must not mix with the loop's.
        patience = timedelta(seconds=timeout)
        self.group: Any = dist.new_group(backend="gloo", timeout=patience)

    def write_folder(
        self, path: Path, shards: State, rest: State, outdated: list[str]
    ) -> None:
        self.writer.finish()
        world.on_main(lambda: remove_checkpoint(self.unfinished))
        rest = copy.deepcopy(rest)
        written: Any = dcp.async_save(
            shards, checkpoint_id=self.unfinished, process_group=self.group
        )

        def complete() -> None:
            with self.writing(path):
                written.result()
            if world.rank == 0:
                self.complete(path, rest, outdated)

        self.writer.start(complete)
