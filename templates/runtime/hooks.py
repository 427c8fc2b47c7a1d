"""Calling the user's hooks as mmcv's runner did."""

import copy
import io
import pickle
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from runtime.devices import to_cpu
from runtime.errors import RunError, log
from runtime.losses import Losses, scalars
from runtime.progress import Progress, State
from runtime.randomness import reseed
from runtime.world import gather_on_main, world


@dataclass
class LoaderView:
    """What a hook may ask of `runner.data_loader`."""

    dataset: Any
    batches: int
    batch_size: int

    def __len__(self) -> int:
        return self.batches


class Runner:
    """The argument of every hook, with mmcv's names and zero-based counters."""

    mode: str | None = None
    epoch = iter = inner_iter = 0
    outputs: Any = None
    should_stop = False
    logger = log

    def __init__(
        self,
        model: nn.Module,
        optimizer: Any,
        loader: LoaderView,
        progress: Progress,
        folder: Path,
    ) -> None:
        if not hasattr(model, "module"):
            vars(model)["module"] = model  # mmcv's model was always wrapped.
        self.model, self.optimizer, self.data_loader = model, optimizer, loader
        self.max_epochs, self.max_iters = progress.epochs or None, progress.max_iters
        self.rank, self.world_size, self.work_dir = world.rank, world.size, str(folder)
        self.metrics: dict[str, float] = {}


class Hooks:
    """The user's hooks, in order of priority."""

    def __init__(
        self, hooks: Sequence[Any], runner: Runner, progress: Progress, seed: int
    ) -> None:
        self.hooks, self.runner, self.progress, self.seed = (
            hooks,
            runner,
            progress,
            seed,
        )
        self.train_loader = runner.data_loader
        self.resumed: State | None = None

    def call(self, stage: str, among: slice = slice(None)) -> None:
        runner, now = self.runner, self.progress
        runner.iter = now.iteration
        if "train" in stage:
            runner.mode, runner.data_loader = "train", self.train_loader
        if stage == "before_train_iter":
            runner.inner_iter = now.inner_iter
        if stage != "after_train_epoch":  # That one still belongs to the old epoch.
            runner.epoch = now.epoch
        if not stage.endswith("iter"):
            reseed(self.seed, stage, now.iteration, world.rank)
        general = stage.replace("train_", "").replace("val_", "")
        for hook in self.hooks[among]:
            if method := getattr(hook, stage, None) or getattr(hook, general, None):
                method(runner)

    def show(self, losses: Losses, samples: int) -> None:
        """Offer a step's results as `runner.outputs`."""
        numbers = {
            k: torch.as_tensor(v).item()
            for k, v in scalars(losses).items()
            if k != "num_samples"
        }
        self.runner.outputs = {"log_vars": numbers, "num_samples": samples} | losses

    def end_if_asked(self) -> None:
        if any(world.gather(bool(self.runner.should_stop))):
            self.progress.ended_early = True

    def begin(self) -> None:
        """Call the opening stages. After a resume they repeat, but change no state."""
        opening = [] if self.progress.epochs else ["before_epoch"]
        if self.progress.epochs and self.progress.sample:
            opening = ["before_train_epoch"]
        model = self.runner.model
        weights = self.resumed is not None and copy.deepcopy(model.state_dict())
        for stage in ["before_run", *opening]:
            self.call(stage)
            self.load(self.resumed or {})
        if weights:
            model.load_state_dict(weights, strict=False)
        self.resumed = None
        self.states()  # A state that cannot be saved should fail now.

    def by_name(self) -> dict[str, Any]:
        """The hooks with a state, under names that survive adding other hooks."""
        named: dict[str, Any] = {}
        for hook in self.hooks:
            if hasattr(hook, "state_dict") and hasattr(hook, "load_state_dict"):
                twins = sum(type(hook) is type(other) for other in named.values())
                named[f"{type(hook).__name__}.{twins}"] = hook
        return named

    def states(self) -> State:
        """A copy of each hook's state, as a checkpoint would give it back."""
        states = {}
        for name, hook in self.by_name().items():
            buffer = io.BytesIO()
            torch.save(hook.state_dict(), buffer)
            buffer.seek(0)
            try:
                states[name] = torch.load(buffer, weights_only=True)
            except pickle.UnpicklingError as error:
                culprit = f"{type(hook).__name__}.state_dict()"
                raise RunError(
                    f"{culprit} may hold tensors and plain values only."
                ) from error
        return states

    def load(self, states: State) -> None:
        for name, hook in self.by_name().items():
            if name in states:
                hook.load_state_dict(copy.deepcopy(states[name]))

    def save(self) -> State:
        ranks = gather_on_main(to_cpu(self.states()))
        return {"hooks": {"ranks": ranks, "metrics": self.runner.metrics}}

    def restore(self, checkpoint: State) -> None:
        saved = checkpoint.get("hooks", {"ranks": [{}], "metrics": {}})
        self.resumed = saved["ranks"][world.rank % len(saved["ranks"])]
        self.runner.metrics = saved["metrics"]


@contextmanager
def val_stages(hooks: Hooks, loader: LoaderView) -> Iterator[None]:
    """A `val` phase that is cut short will be repeated, so its hooks' work is undone."""
    hooks.runner.mode, hooks.runner.data_loader = "val", loader
    before, weights = hooks.states(), copy.deepcopy(hooks.runner.model.state_dict())
    try:
        yield
    except BaseException:
        hooks.load(before)
        hooks.runner.model.load_state_dict(weights)
        raise
