"""Checkpoints of a sharded model: folders on the way, ordinary files at the end."""

import copy
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch import distributed as dist
from torch import nn
from torch.distributed import checkpoint as dcp
from torch.distributed.tensor import DTensor, Shard
from torch.distributed.tensor import empty as empty_shards

from runtime.background import Writer
from runtime.checkpoints import Checkpoints, read_checkpoint, write_checkpoint
from runtime.devices import to_cpu
from runtime.errors import Refusal, RunError
from runtime.progress import State
from runtime.run import Run
from runtime.sharding import shard_checkpoint
from runtime.world import world


def map_shards(value: Any, convert: Callable[[Any], Any]) -> Any:
    """A copy in which sharded tensors, and the notes that stand for them, are converted."""
    if isinstance(value, DTensor) or (isinstance(value, dict) and "shard_key" in value):
        return convert(value)
    if isinstance(value, dict):
        result = copy.copy(value)
        result.update({key: map_shards(item, convert) for key, item in value.items()})
        return result
    return (
        [map_shards(item, convert) for item in value]
        if isinstance(value, list)
        else value
    )


def whole_on_main(tensor: DTensor) -> Any:
    gathered = tensor.full_tensor()
    return gathered.cpu() if world.rank == 0 else None


def remove(path: Path) -> None:
    if path.is_dir():
        # The rename comes first, so that a kill leaves no half of a checkpoint.
        shutil.rmtree(path.with_name(".outdated"), ignore_errors=True)
        shutil.rmtree(path.rename(path.with_name(".outdated")))
    path.unlink(missing_ok=True)


class ShardedCheckpoints(Checkpoints):
    """Each rank writes its shards into a folder; `rest.pth` there has all else."""

    suffix = ".dcp"

    def __init__(
        self, folder: Path, model: nn.Module, in_background: bool = False
    ) -> None:
        super().__init__(folder)
        self.model, self.in_background, self.writer = model, in_background, Writer()
        self.group = dist.new_group(backend="gloo")  # the writing thread's own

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
        mesh, shards = getattr(next(self.model.parameters()), "device_mesh", None), {}

        def make_room(note: State) -> DTensor:
            room = empty_shards(
                note["shape"],
                dtype=note["dtype"],
                device_mesh=mesh,
                placements=[Shard(0)],
            )
            shards[note["shard_key"]] = room
            return room

        checkpoint: State = map_shards(self.peek(path), make_room)
        dcp.load(shards, checkpoint_id=path, process_group=self.group)
        return checkpoint

    def write(self, path: Path, checkpoint: State, outdated: list[str]) -> None:
        self.writer.finish()
        if path.suffix == ".pth":
            gathered = to_cpu(map_shards(checkpoint, whole_on_main))
            world.on_main(lambda: write_checkpoint(path, gathered))
            return
        shards: dict[str, DTensor] = {}

        def take_out(tensor: DTensor) -> State:
            key = str(len(shards))
            shards[key] = tensor.detach()
            return {
                "shard_key": key,
                "shape": list(tensor.shape),
                "dtype": tensor.dtype,
            }

        rest = copy.deepcopy(to_cpu(map_shards(checkpoint, take_out)))
        unfinished = self.folder / ".unfinished.dcp.tmp"
        world.on_main(lambda: remove(unfinished))
        save = dcp.async_save if self.in_background else dcp.save
        try:
            written: Any = save(
                shards, checkpoint_id=unfinished, process_group=self.group
            )
        except dcp.CheckpointException as error:
            raise RunError(f"Cannot write {path}: {first_cause(error)}") from None
        self.writer.start(
            lambda: self.complete(written, unfinished, path, rest, outdated)
        )
        if not self.in_background:
            self.writer.finish()

    def complete(
        self,
        written: Any,
        unfinished: Path,
        path: Path,
        rest: State,
        outdated: list[str],
    ) -> None:
        if self.in_background and (error := written.exception()):
            raise RunError(f"Cannot write {path}: {first_cause(error)}")
        if world.rank == 0:
            sizes = {file.name: file.stat().st_size for file in unfinished.iterdir()}
            write_checkpoint(unfinished / "rest.pth", rest | {"shard_files": sizes})
            try:  # After an owed evaluation, the same shards are there already.
                sizes = self.peek(path)["shard_files"]
                write_checkpoint(path / "rest.pth", rest | {"shard_files": sizes})
                remove(unfinished)
            except Refusal:
                remove(path)
                unfinished.rename(path)
            self.mark_latest(path)
            for name in outdated:
                remove(self.folder / name)

    def mark_latest(self, path: Path) -> None:
        """`latest.pth` is an ordinary file here, which the end of the run writes."""
        super().mark_latest(self.folder / "latest.pth")


def first_cause(error: BaseException) -> BaseException:
    failures = getattr(error, "failures", {})
    cause: BaseException = next(iter(failures.values()))[0] if failures else error
    return cause.__context__ or cause


def save_sharded(run: Run) -> None:
    """The ordinary file comes first, so that a finished run always has it."""
    if run.progress.finished:
        run.checkpoints.write(run.checkpoints.folder / "latest.pth", run.state(), [])
    run.save()
