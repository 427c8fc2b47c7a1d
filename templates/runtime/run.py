"""Saving a run and taking it up again."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from runtime.aliases import State
from runtime.checkpoints import Checkpoints
from runtime.errors import RunError, log
from runtime.files import write_status
from runtime.progress import Progress
from runtime.settings import CHECKPOINT_FORMAT, check_resumable
from runtime.source import record_source
from runtime.stopping import Interrupted, stop
from runtime.world import world


class Part(Protocol):
    """Something with state. All ranks call both methods together."""

    def save(self) -> State: ...

    def restore(self, checkpoint: State) -> None: ...


@dataclass
class Run:
    """Saves the parts of a run as one checkpoint, and finds the one to go on from."""

    checkpoints: Checkpoints
    progress: Progress
    parts: Sequence[Part]
    settings: State
    meta: State = field(default_factory=dict)
    keep: int = 0  # 0: all
    by_epoch: bool = True  # whether a save at an epoch's end is named after it
    files: list[str] = field(default_factory=list)  # this run's own, oldest first
    origins: list[str] = field(default_factory=list)  # named checkpoints it began at
    evaluation_owed: bool = False
    save_as_read: dict[int, State] = field(default_factory=dict)  # by iteration

    def state(self) -> State:
        now = self.progress
        names = ("settings", "files", "origins", "evaluation_owed")
        own = {name: getattr(self, name) for name in names}
        meta = self.meta | {"epoch": now.epoch, "iter": now.iteration}
        state = {"meta": meta, "run": own | {"format": CHECKPOINT_FORMAT}}
        for part in (now, *self.parts):
            state |= part.save()
        return state | self.save_as_read.get(now.iteration, {})

    def save(self, by_epoch: bool | None = None) -> None:
        now = self.progress
        by_epoch = self.by_epoch if by_epoch is None else by_epoch
        ends_epoch = by_epoch and now.sample == 0 and now.epoch > 0
        stem = f"epoch_{now.epoch}" if ends_epoch else f"iter_{now.iteration}"
        path = self.checkpoints.folder / (stem + self.checkpoints.suffix)
        self.files = [name for name in self.files if name != path.name] + [path.name]
        outdated = self.files[: -self.keep] if self.keep > 0 else []
        self.checkpoints.write(path, self.state(), outdated)
        self.files, self.save_as_read = self.files[len(outdated) :], {}

    def restore(self, path: Path, checkpoint: State) -> None:
        saved = checkpoint["run"]
        if path.resolve().parent == self.checkpoints.folder.resolve():
            self.files = saved["files"] or [path.resolve().name]
        else:
            checkpoint.get("history", {}).pop("sizes", None)  # Its logs are not here.
        for part in (self.progress, *self.parts):
            part.restore(checkpoint)
        self.evaluation_owed, self.origins = saved["evaluation_owed"], saved["origins"]
        if self.evaluation_owed:
            # A save follows before any step has set the rates, so it repeats these.
            optimizer = {"optimizer": checkpoint["optimizer"]}
            self.save_as_read[self.progress.iteration] = optimizer

    def spellings(self, path: Path) -> list[str]:
        """One of these stays the same when the project or the work folder is moved."""
        return [os.path.abspath(path), os.path.relpath(path, self.checkpoints.folder)]

    def choose(self, named: str | None, insists: bool) -> tuple[Path | None, bool]:
        """The checkpoint to go on from, and whether it is a named starting point."""
        path, newest = self.checkpoints.newest() or (None, {})
        if not named:
            return path, False
        start, saved = Path(os.path.expanduser(named)), newest.get("run", {})
        began_there = set(self.spellings(start)) & set(saved.get("origins", []))
        if began_there and not (insists and saved["settings"] != self.settings):
            return path, False
        return start, True

    def resume(
        self,
        named: str | None,
        accept_changes: bool,
        read_named: Callable[[Path], State] | None = None,
    ) -> bool:
        """Go on from this run's newest checkpoint, or else from the named one."""
        path, is_start = world.on_main(lambda: self.choose(named, accept_changes))
        if path is None:
            world.on_main(lambda: self.checkpoints.set_aside([], 0))
            return False
        read = read_named if is_start and read_named else self.checkpoints.read
        checkpoint = read(path)
        check_resumable(path, checkpoint, self.settings, accept_changes or is_start)
        self.restore(path, checkpoint)
        iteration = self.progress.iteration
        if is_start:
            self.origins += self.spellings(path)
            self.progress.ended_early = False
            keep = [*self.files, path.resolve().name] if self.files else []
            world.on_main(lambda: self.checkpoints.set_aside(keep, iteration))
        else:
            world.on_main(lambda: self.checkpoints.mark_latest(path))
        log.info(f"Resumed from {path} at iteration {iteration}.")
        return True

    def begin(self, limit: int | None) -> bool:
        """Whether anything is left to do. `limit` cuts it down to a few iterations."""
        folder, now = self.checkpoints.folder, self.progress
        if now.finished and not self.evaluation_owed:
            self.end()
            return False
        if limit:
            now.last_iteration = min(now.last_iteration, now.iteration + limit)
        world.on_main(lambda: record_source(folder, now.iteration))
        write_status(folder, "running")
        devices = f"{world.size} x {world.device.type}"
        log.info("The model and the loader are ready.")
        log.info(f"Training in {folder} on {devices}, global batch {now.batch}.")
        return True

    def end(self, try_resuming: bool = False) -> None:
        finished = self.progress.finished and not self.evaluation_owed
        state = "finished" if finished else "stopped"
        if try_resuming:
            self.resume(None, accept_changes=False)
        write_status(self.checkpoints.folder, state)
        log.info(f"The run has {state} at iteration {self.progress.iteration}.")


@contextmanager
def owing_evaluation(run: Run) -> Iterator[None]:
    """If a signal or an error cuts the block short, the resumed run does it again."""
    run.evaluation_owed = True
    try:
        yield
        run.evaluation_owed = False
    except Interrupted:
        stop.agreed = True
    except (RunError, Exception) as error:
        if isinstance(error, RunError) or world.size == 1:  # Saving takes all ranks.
            run.save()
        raise
