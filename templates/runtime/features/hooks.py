"""Calling the user's hooks as mmcv's runner did"""

import copy
import io
import itertools
import pickle
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader

from parts.base.devices import to_cpu
from parts.files.unpickling import load_safely
from parts.training.buffers import left_as_it_was
from parts.training.hook_records import HookRecords
from parts.training.hooks import placed, placement_of, stateful_hooks
from parts.training.losses import scalars
from runtime.core.names import State, log
from runtime.core.progress import Progress
from runtime.core.randomness import reseed
from runtime.core.world import gather_on_main, of_this_rank, on_any_rank, world
from runtime.step.optimizers import groups_of


class LoaderView(DataLoader[Any]):
    """`runner.data_loader`: as long as an epoch, and a pass of its own if iterated."""

    def __init__(
        self, dataset: Any, batches: int, batch_size: int, collate: Any
    ) -> None:
        super().__init__(dataset, batch_size, collate_fn=collate)
        self.batches = batches

    def __len__(self) -> int:
        return self.batches

    def __iter__(self) -> Any:
        return itertools.islice(super().__iter__(), self.batches)


class LogBuffer:
    """Values that a hook wants in the next step's log."""

    def __init__(self) -> None:
        self.output: State = {}

    def update(self, values: State, count: int = 1) -> None:
        self.output |= values


class Runner:
    """The argument of every hook, with mmcv's names and zero-based counters."""

    mode: str | None = None
    epoch = iter = inner_iter = 0
    data_batch: Any = None
    should_stop = False
    logger = log
    _latest: tuple[State, int] | None = None  # private: hooks add names of their own
    # OpenMMLab's own hooks read these too.
    _epoch = property(lambda self: self.epoch)
    _iter = property(lambda self: self.iter)
    _max_epochs = property(lambda self: self.max_epochs)
    _max_iters = property(lambda self: self.max_iters)

    def __init__(
        self,
        model: nn.Module,
        optimizer: Any,
        data_loader: LoaderView,
        progress: Progress,
        work_dir: Path,
        averaging: Callable[[], Any] | None = None,
    ) -> None:
        if not hasattr(model, "module"):
            vars(model)["module"] = model  # mmcv's model was always wrapped.
        self.model = model
        self.optimizer = optimizer
        self.data_loader = data_loader
        self.work_dir = str(work_dir)
        self.max_epochs = progress.epochs or None
        self.max_iters = progress.max_iters
        self.rank = world.rank
        self.world_size = world.size
        self.metrics: dict[str, float] = {}
        self.meta: State = {}
        self.log_buffer = LogBuffer()
        self._averaging = averaging
        self._records = HookRecords(work_dir, world.rank)
        self.log = self._records.log
        self.log_image = self._records.log_image

    @contextmanager
    def averaged(self) -> Iterator[None]:
        """After the block, the model's weights, buffers and modes are as they were."""
        if not self._averaging:
            sys.exit("runner.averaged() needs `ema` among the spec's `hooks`.")
        with left_as_it_was(self.model), self._averaging():
            yield

    @cached_property
    def outputs(self) -> Any:
        """Made when a hook asks, since reading a number waits for the device."""
        if self._latest is None:
            return None
        losses, samples = self._latest
        numbers = {k: torch.as_tensor(v).item() for k, v in scalars(losses).items()}
        numbers.pop("num_samples", None)
        return {"log_vars": numbers, "num_samples": samples} | losses

    def current_lr(self) -> Any:
        if isinstance(self.optimizer, dict):
            named = self.optimizer.items()
            return {name: [g["lr"] for g in own.param_groups] for name, own in named}
        return [group["lr"] for group in self.optimizer.param_groups]

    def take_additions(self) -> State:
        """What the hooks have added to the log since the step before."""
        values = self.log_buffer.output | self._records.take_from_step()
        self.log_buffer.output = {}
        if self._latest and vars(self).get("outputs"):
            log_vars = self.outputs.get("log_vars", {})
            values |= {k: v for k, v in log_vars.items() if k not in self._latest[0]}
        return scalars(values)


def is_openmmlabs(hook: Any) -> bool:
    return hasattr(hook, "get_triggered_stages")


class Hooks:
    """The user's hooks, in order of priority."""

    def __init__(
        self,
        hooks: Sequence[Any],
        runner: Runner,
        progress: Progress,
        seed: int,
        has_schedule: bool = False,
    ) -> None:
        self.hooks = hooks
        self.runner = runner
        self.progress = progress
        self.seed = seed
        self.has_schedule = has_schedule
        self.train_loader = runner.data_loader
        self.resumed: State = {}
        self.write: Any = None  # into the log, once the opening stages are over
        self.own_weights: State = {}  # in the checkpoint, but not yet in the model
        for group in groups_of(runner.optimizer):
            group.setdefault("initial_lr", group["lr"])
        self.initial_rates = self.rates()
        stages = ["before_run", "after_run", "after_evaluate", "after_update"]
        for when, unit in itertools.product(("before", "after"), ("epoch", "iter")):
            stages += [f"{when}_{mode}{unit}" for mode in ("", "train_", "val_")]
        for hook in hooks:
            if not any(hasattr(hook, stage) for stage in stages):
                log.warning(f"{type(hook).__name__} has no method named after a stage.")

    def rates(self) -> list[State]:
        """The groups' settings, which a hook may change for good."""
        return [
            {key: value for key, value in group.items() if key != "params"}
            for group in groups_of(self.runner.optimizer)
        ]

    def set_counters(self, stage: str) -> None:
        runner = self.runner
        runner.iter = self.progress.iteration
        if "train" in stage:
            runner.mode = "train"
            runner.data_loader = self.train_loader
        if stage == "before_train_iter":
            runner.inner_iter = self.progress.inner_iter
        if stage != "after_train_epoch":  # That one still belongs to the old epoch.
            runner.epoch = self.progress.epoch
        if stage == "after_evaluate":  # It belongs to the last iteration's epoch.
            runner.mode = "train"
            if self.progress.between_epochs:
                runner.epoch = max(runner.epoch - 1, 0)

    def call(self, stage: str, among: slice = slice(None)) -> None:
        """A hook may have `after_iter` in place of `after_train_iter`, and so on."""
        self.set_counters(stage)
        records = self.runner._records
        records.is_in_step = stage.endswith(("train_iter", "update"))
        if not stage.endswith(("iter", "update")):
            reseed(self.seed, stage, self.progress.iteration, world.rank)
        general = stage.replace("train_", "").replace("val_", "")
        for hook in self.hooks[among]:
            method = getattr(hook, stage, None) or getattr(hook, general, None)
            if method and self.has_schedule and is_openmmlabs(hook):
                with self.keeping_rates(hook):
                    method(self.runner)
            elif method:
                method(self.runner)
        if self.write:
            records.flush(self.progress.iteration, self.write)

    @contextmanager
    def keeping_rates(self, hook: Any) -> Iterator[None]:
        """Under OpenMMLab's runners a change lasts. Here the schedule would undo it."""
        before = [(group, group["lr"]) for group in groups_of(self.runner.optimizer)]
        yield
        if any(group["lr"] != lr for group, lr in before):
            name = type(getattr(hook, "hook", hook)).__name__
            change = f"{name} changes a learning rate that `lr_schedule` sets"
            sys.exit(f"{change}. Make that change there.")

    def show(self, losses: State, samples: int) -> None:
        """Offer a step's results as `runner.outputs`."""
        self.runner._latest = (losses, samples)
        vars(self.runner).pop("outputs", None)

    def end_if_asked(self) -> None:
        if on_any_rank(bool(self.runner.should_stop)):
            self.progress.end_early()

    def begin(self, write: Callable[[str, State], None]) -> None:
        """Call the opening stages. After a resume they repeat, but change no state."""
        model = self.runner.model
        weights = copy.deepcopy(model.state_dict()) if self.resumed else {}
        self.call("before_run")
        if self.progress.epochs:
            self.replay_epochs()
        self.undo_opening()
        if not self.progress.epochs:
            self.call("before_epoch")
        elif not self.progress.between_epochs:
            self.call("before_train_epoch")
        self.undo_opening()
        self.write = write
        if self.progress.iteration:
            self.runner._records.forget()
        if self.resumed:
            outcome = model.load_state_dict(weights | self.own_weights, strict=False)
            if unknown := outcome.unexpected_keys:
                sys.exit(f"The checkpoint has weights that the model lacks: {unknown}")
        self.resumed = {}
        self.states()  # A state that cannot be saved should fail now.

    def end(self) -> None:
        if not self.progress.epochs:
            self.call("after_epoch")
        self.call("after_run")

    def replay_epochs(self) -> None:
        """OpenMMLab's hooks save no state, and some switch at one epoch for good."""
        stateless = [h for h in self.hooks if not hasattr(h, "state_dict")]
        hooks = list(filter(is_openmmlabs, stateless))
        for epoch in range(self.progress.epoch if hooks else 0):
            self.runner.epoch = epoch
            self.runner.iter = epoch * self.progress.iters_per_epoch
            for hook in hooks:
                hook.before_train_epoch(self.runner)

    def undo_opening(self) -> None:
        """Put back the checkpoint's states, and its learning rates unless the script has new ones."""
        self.load(self.resumed.get("states", {}))
        initial = self.resumed.get("initial_rates") or []
        pairs = zip(initial, self.initial_rates)
        is_same = all(old.items() <= new.items() for old, new in pairs)
        if is_same and len(initial) == len(self.initial_rates):
            groups = groups_of(self.runner.optimizer)
            for group, rates in zip(groups, self.resumed["rates"]):
                group.update(rates)

    def states(self) -> State:
        """A copy of each hook's state, as a checkpoint would give it back."""
        states = {}
        for name, hook in stateful_hooks(self.hooks).items():
            buffer = io.BytesIO()
            torch.save(hook.state_dict(), buffer)
            buffer.seek(0)
            try:
                states[name] = load_safely(buffer, device=None)
            except pickle.UnpicklingError:
                culprit = f"{type(hook).__name__}.state_dict()"
                sys.exit(f"{culprit} may hold tensors and plain values only.")
        return states

    def load(self, states: State) -> None:
        for name, hook in stateful_hooks(self.hooks).items():
            if name in states:
                hook.load_state_dict(copy.deepcopy(states[name]))

    def state_dict(self) -> State:
        states = self.states()
        return {
            "ranks": gather_on_main(to_cpu(states)),
            "on_device": gather_on_main(placement_of(states)),
            "metrics": self.runner.metrics,
            "initial_rates": self.initial_rates,
            "rates": self.rates(),
        }

    def load_state_dict(self, saved: State) -> None:
        """The hooks get their state in `begin`, since `before_run` may set it up."""
        self.runner.metrics = saved["metrics"]
        placement = of_this_rank(saved.get("on_device", [{}]))
        states = placed(of_this_rank(saved["ranks"]), placement, world.device)
        self.resumed = saved | {"states": states}


@dataclass
class WeightsWithHooks:
    """Buffers that a hook registers in the model can be loaded only after `before_run`."""

    weights: Any
    hooks: Hooks

    def state_dict(self) -> Any:
        return self.weights.state_dict()

    def load_state_dict(self, weights: State) -> None:
        unknown = weights.keys() - self.hooks.runner.model.state_dict().keys()
        self.hooks.own_weights = {name: weights.pop(name) for name in sorted(unknown)}
        self.hooks.resumed = {"states": {}}
        self.weights.load_state_dict(weights)


@contextmanager
def val_stages(hooks: Hooks, loader: Any) -> Iterator[None]:
    """A `val` phase that is cut short will be repeated, so its hooks' work is undone."""
    runner = hooks.runner
    runner.mode = "val"
    collate = hooks.train_loader.collate_fn
    runner.data_loader = LoaderView(
        loader.dataset, len(loader), loader.batch_size, collate
    )
    states = hooks.states()
    weights = copy.deepcopy(runner.model.state_dict())
    try:
        yield
    except BaseException:
        hooks.load(states)
        runner.model.load_state_dict(weights)
        raise
