"""Saving a run, and taking it up again."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from torch import nn

from parts.records.secrets import without_passwords
from parts.training.buffers import set_buffers
from runtime.checkpoints.experiment import Experiment
from runtime.checkpoints.files import CheckpointFiles
from runtime.checkpoints.held_state import differing_buffers, require_all_saved
from runtime.checkpoints.optimizer_state import each_optimizer
from runtime.checkpoints.plain_checkpoints import from_plain
from runtime.checkpoints.reading import require_all_weights
from runtime.core.names import State, log
from runtime.core.world import of_this_rank, on_main, world
from runtime.folder.work_folder import is_on_all_ranks
from runtime.step.optimizers import groups_of


class Checkpoints:
    """Saves and restores each entry of `state`. All ranks call it together.

    An entry has `state_dict` and `load_state_dict`. It starts afresh if it also has
    `is_outdated_by`, and that holds for a key whose value has changed.
    """

    def __init__(
        self,
        state: State,
        model: nn.Module,
        files: CheckpointFiles,
        experiment: Experiment,
        meta: State,
        unit: str = "epoch",
    ) -> None:
        self.state = state
        self.model = model
        self.files = files
        self.experiment = experiment
        self.meta = meta
        self.unit = unit  # what a checkpoint at an epoch's end is named after
        self.progress = state["progress"]
        self.is_off = False  # in a trial that nobody will resume
        self.folder = files.folder.path
        self.names: list[str] = []  # of this run's checkpoints, the oldest first
        self.origins: list[str] = []  # the paths and checksums of where it has started

    def collect(self) -> State:
        checkpoint = {name: part.state_dict() for name, part in self.state.items()}
        checkpoint["rank_buffers"] = differing_buffers(self.model)
        position = {"epoch": self.progress.epoch, "iter": self.progress.iteration}
        checkpoint["meta"] = without_passwords(self.meta) | position
        checkpoint["flags"] = self.experiment.flags
        checkpoint["run"] = self.experiment.state_dict() | {
            "format": 1,
            "files": list(self.names),
            "origins": self.origins,
            "evaluation_owed": self.progress.awaits_evaluation,
        }
        return checkpoint

    def require_sound_state(self) -> None:
        history = self.state["history"]
        history.require_finite(history.gather_steps())
        names = {id(p): name for name, p in self.model.named_parameters()}
        groups = groups_of(self.state["optimizer"].optimizer)
        trained = {id(p): p for p in self.model.parameters()}
        trained |= {id(p): p for group in groups for p in group["params"]}
        broken = [
            names.get(key, "a parameter outside of the model")
            for key, parameter in trained.items()
            if parameter.requires_grad and not parameter.isfinite().all()
        ]
        if anywhere := max(world.gather(broken)):
            sys.exit(f"Not saving: an update has made {anywhere[0]} non-finite.")
        require_all_saved(self.state, self.model)

    def save(self, unit: str = "") -> None:
        if self.is_off:
            return
        self.require_sound_state()
        stem = f"iter_{self.progress.iteration}"
        if (unit or self.unit) == "epoch" and self.progress.between_epochs:
            stem = f"epoch_{self.progress.epoch}"
        name = stem + self.files.suffix
        self.names = [*(other for other in self.names if other != name), name]
        self.files.store(name, self.collect(), self.progress.finished)
        self.names = self.names[-self.files.keep :]

    def save_best(self) -> None:
        if self.is_off:
            return
        self.require_sound_state()
        checkpoint = self.collect()
        checkpoint["run"]["evaluation_owed"] = False  # It comes of this evaluation.
        self.files.store("best.pth", checkpoint, self.progress.finished)

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """If a signal or an error cuts the block short, the resumed run repeats it."""
        self.progress.awaits_evaluation = True
        try:
            on_main(self.files.folder.own)
            yield
        except InterruptedError:
            return
        except BaseException as error:
            if is_on_all_ranks(error) or world.size == 1:  # Saving takes all ranks.
                self.save()
            raise
        self.progress.awaits_evaluation = False

    def is_here(self, path: Path) -> bool:
        return path.resolve().parent == self.folder.resolve()

    def spellings(self, path: Path) -> list[str]:
        """The second stays the same when the project is moved."""
        return [os.path.abspath(path), os.path.relpath(path, self.folder)]

    def started_from(self, path: Path, origins: list[str]) -> bool:
        """Whether a run with these origins began at this file, as it is now."""
        if not set(self.spellings(path)) & set(origins):
            return False
        checksums = [origin for origin in origins if origin.startswith("content ")]
        if self.is_here(path) or not (checksums and path.exists()):
            return True  # The run's own files change as it goes on.
        return self.files.checksum(path) in checksums

    def starting_point(self, given: str, planned: str) -> tuple[Path | None, bool]:
        """The checkpoint to resume from, and whether it is the one that was named."""
        newest = self.files.newest()
        if not (given or planned):
            return newest, False
        named = Path(given or planned).expanduser()
        saved = self.files.peek(newest) if newest else {}
        if not self.started_from(named, saved.get("run", {}).get("origins", [])):
            return named, True
        if given and self.experiment.changes_since(saved):
            return named, True
        return newest, False  # The same command is given again.

    def read(self, path: Path, is_named: bool) -> State:
        saved = self.files.read(path)
        if "experiment" in saved:
            if not is_named:
                sys.exit(f"{path} is a plain script's. {self.ways_on(path)}")
            converted = from_plain(saved, self.progress, "ema" in self.state)
            saved = self.files.adopt(converted)
        if saved.get("run", {}).get("format") != 1:
            sys.exit(
                f"{path} holds no run to resume. Try --load-from, or `format: mmcv`."
            )
        return saved

    def ways_on(self, path: Path) -> str:
        return (
            "Give another --work-dir, or --fresh to move that run aside, "
            f"or --resume-from {path} to continue."
        )

    def resume(
        self,
        given: str | None,
        planned: str | None = None,
        convert: Callable[[Path], State | None] | None = None,
        keeps_optimizer: bool = True,
    ) -> bool:
        """Resume from this run's newest checkpoint, or else from one that is named.

        `given` is named by a flag, and `planned` by the spec. `convert` reads it if
        another tool wrote it. Gives False if there is nothing to resume from.
        """
        require_all_saved(self.state, self.model)
        path, is_named = on_main(
            lambda: self.starting_point(given or "", planned or "")
        )
        if path is None:
            on_main(lambda: self.files.set_aside([], 0))
            return False
        foreign = convert(path) if convert and is_named else None
        saved = self.files.adopt(foreign) if foreign else self.read(path, is_named)
        changes = on_main(lambda: self.experiment.changes_since(saved))
        listed = "".join(f"\n  {key}: {change}" for key, change in changes.items())
        if changes and not is_named:
            sys.exit(f"The experiment has changed:{listed}\n{self.ways_on(path)}")
        self.take_over_files(saved, path)
        if is_named:
            self.begin_at(saved, path, keeps_optimizer)
        elif path.name != "latest.pth":
            on_main(lambda: self.files.link_latest(path.name))
        self.forget_outdated(saved, list(changes))
        self.restore(saved, path)
        if changes and self.progress.is_complete:
            sys.exit(f"{path} has nothing left to train under these changes:{listed}")
        if is_named:
            self.make_room(path)
        if changes:
            log.warning(f"Continuing with new settings:{listed}")
        log.info(f"Resumed from {path} at iteration {self.progress.iteration}.")
        return True

    def take_over_files(self, saved: State, path: Path) -> None:
        self.origins = saved["run"].get("origins", [])
        if self.is_here(path):
            self.names = saved["run"].get("files") or [path.resolve().name]
        else:
            saved["history"]["sizes"] = {}  # Its logs are elsewhere.

    def begin_at(self, saved: State, path: Path, keeps_optimizer: bool) -> None:
        self.origins += [
            *self.spellings(path),
            on_main(lambda: self.files.checksum(path)),
        ]
        saved["progress"]["ended_early"] = False
        if not keeps_optimizer:
            saved["optimizer"] = {}

    def make_room(self, start: Path) -> None:
        is_here = self.is_here(start)
        keep = [*self.names, start.resolve().name] if is_here else []
        on_main(lambda: self.files.set_aside(keep, self.progress.iteration))
        if self.progress.is_complete and not is_here:  # No step is left to save.
            self.save()
            self.files.finish()

    def forget_outdated(self, saved: State, changed: list[str]) -> None:
        for name, part in self.state.items():
            is_outdated_by = getattr(part, "is_outdated_by", None)
            if is_outdated_by and any(map(is_outdated_by, changed)):
                saved.pop(name, None)
        if changed:  # The new learning rate wins.
            for optimizer in each_optimizer(saved["optimizer"]):
                optimizer.pop("param_groups", None)

    def restore(self, saved: State, path: Path) -> None:
        require_all_weights(saved, path)
        own_buffers = of_this_rank(saved.get("rank_buffers", [{}]))
        saved["state_dict"].update(own_buffers)
        for name, part in self.state.items():
            if name not in saved:
                log.info(f"`{name}` is not taken from the checkpoint, and starts over.")
                continue
            try:
                part.load_state_dict(saved[name])
            except RuntimeError as error:
                sys.exit(f"The checkpoint does not fit this model. {error}")
        # An entry may have brought back those of rank 0.
        names = own_buffers.keys() & self.model.state_dict()
        set_buffers(self.model, {name: own_buffers[name] for name in names})
        self.progress.awaits_evaluation = saved["run"].get("evaluation_owed", False)
        self.experiment.go_on_from(saved)
