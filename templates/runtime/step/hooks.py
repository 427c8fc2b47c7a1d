"""Calling the user's hooks as mmcv's runner did."""

import copy
import io
import itertools
import pickle
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader

from parts.base.devices import to_cpu
from parts.files.unpickling import load_plain
from parts.training.hooks import placed, placement_of, stateful_hooks
from parts.training.losses import scalars
from runtime.core.names import State, log
from runtime.core.progress import Progress, end_early
from runtime.core.randomness import reseed
from runtime.core.world import gather_on_main, on_any_rank, world
from runtime.slots import args, has, spec
from runtime.step.optimizers import all_groups


class LoaderView(DataLoader[Any]):
    """`runner.data_loader`: as long as an epoch, and a pass of its own if iterated."""

    def __init__(self, dataset: Any, batches: int, batch_size: int) -> None:
        super().__init__(dataset, batch_size, collate_fn=spec.collate)
        self.batches = batches

    def __len__(self) -> int:
        return self.batches

    def __iter__(self) -> Any:
        return itertools.islice(super().__iter__(), self.batches)


class Runner:
    """The argument of every hook, with mmcv's names and zero-based counters."""

    mode: str | None = None
    epoch = iter = inner_iter = 0
    _latest: tuple[State, int] | None = None  # private: hooks add names of their own
    should_stop = False
    logger = log

    def __init__(
        self, model: nn.Module, optimizer: Any, dataset: Any, progress: Progress
    ) -> None:
        if not hasattr(model, "module"):
            vars(model)["module"] = model  # mmcv's model was always wrapped.
        self.model, self.optimizer, self.work_dir = model, optimizer, str(args.work_dir)
        self.data_loader = LoaderView(
            dataset, progress.iters_per_epoch, spec.batch_size
        )
        self.max_epochs = progress.epochs if has.by_epoch else None
        self.max_iters, self.rank, self.world_size = (
            progress.max_iters,
            world.rank,
            world.size,
        )
        self.metrics: dict[str, float] = {}

    @cached_property
    def outputs(self) -> Any:
        """Made when a hook asks, since reading a number waits for the device."""
        if self._latest is None:
            return None
        losses, samples = self._latest
        numbers = {k: torch.as_tensor(v).item() for k, v in scalars(losses).items()}
        numbers.pop("num_samples", None)
        return {"log_vars": numbers, "num_samples": samples} | losses

    def additions(self) -> State:
        """What the hooks have added to this step's `log_vars`."""
        if not (self._latest and vars(self).get("outputs")):
            return {}
        values = self.outputs.get("log_vars", {})
        return scalars({k: v for k, v in values.items() if k not in self._latest[0]})


@contextmanager
def rates_kept(hook: Any, groups: list[State]) -> Iterator[None]:
    """Under OpenMMLab's runners such a change lasts. Here the schedule would undo it."""
    before = [group["lr"] for group in groups]
    yield
    is_changed = any(group["lr"] != lr for group, lr in zip(groups, before))
    if is_changed and hasattr(hook, "get_triggered_stages"):
        name = type(getattr(hook, "hook", hook)).__name__
        sys.exit(
            f"{name} changes a rate that `lr_schedule` sets. Make that change there."
        )


class Hooks:
    """The user's hooks, in order of priority."""

    def __init__(
        self, hooks: Sequence[Any], runner: Runner, progress: Progress
    ) -> None:
        self.hooks, self.runner, self.progress = hooks, runner, progress
        self.train_loader = runner.data_loader
        self.resumed: State = {}
        for group in self.groups():
            group.setdefault("initial_lr", group["lr"])
        self.initial_rates = self.rates()
        stages = ["before_run", "after_run", "after_evaluate"]
        for when, unit in itertools.product(("before", "after"), ("epoch", "iter")):
            stages += [f"{when}_{mode}{unit}" for mode in ("", "train_", "val_")]
        for hook in hooks:
            if not any(hasattr(hook, stage) for stage in stages):
                log.warning(f"{type(hook).__name__} has no method named after a stage.")

    def groups(self) -> list[State]:
        optimizer = self.runner.optimizer
        return (
            all_groups(optimizer) if has.several_optimizers else optimizer.param_groups
        )

    def rates(self) -> list[State]:
        """The groups' settings, which a hook may change for good."""
        return [
            {key: value for key, value in group.items() if key != "params"}
            for group in self.groups()
        ]

    def call(self, stage: str, among: slice = slice(None)) -> None:
        runner, now = self.runner, self.progress
        runner.iter = now.iteration
        if "train" in stage:
            runner.mode, runner.data_loader = "train", self.train_loader
        if stage == "before_train_iter":
            runner.inner_iter = now.inner_iter
        if stage != "after_train_epoch":  # That one still belongs to the old epoch.
            runner.epoch = now.epoch
        if has.shows_metrics:
            if stage == "after_evaluate":  # It belongs to the last iteration's epoch.
                runner.mode = "train"
                runner.epoch = max(now.epoch - now.between_epochs, 0)
        if not stage.endswith("iter"):
            reseed(args.seed, stage, now.iteration, world.rank)
        general = stage.replace("train_", "").replace("val_", "")
        for hook in self.hooks[among]:
            if method := getattr(hook, stage, None) or getattr(hook, general, None):
                if has.guards_rates:
                    with rates_kept(hook, self.groups()):
                        method(runner)
                else:
                    method(runner)

    def show(self, losses: State, samples: int) -> None:
        """Offer a step's results as `runner.outputs`."""
        self.runner._latest = losses, samples
        vars(self.runner).pop("outputs", None)

    def end_if_asked(self) -> None:
        if on_any_rank(bool(self.runner.should_stop)):
            end_early(self.progress)

    def begin(self) -> None:
        """Call the opening stages. After a resume they repeat, but change no state."""
        if has.by_epoch:
            opening = ["before_train_epoch"] if self.progress.sample else []
        else:
            opening = ["before_epoch"]
        model, saved = self.runner.model, self.resumed
        weights = {}
        if saved:
            weights = copy.deepcopy(model.state_dict()) | saved["own_weights"]
        for stage in ["before_run", *opening]:
            self.call(stage)
            if has.project_hooks:
                if has.by_epoch:
                    if stage == "before_run":
                        self.replay_epochs()
            self.load(saved.get("states", {}))
            if saved.get("initial_rates") == self.initial_rates:  # New settings win.
                for group, rates in zip(self.groups(), saved["rates"], strict=False):
                    group.update(rates)
        if unknown := saved and model.load_state_dict(weights, False).unexpected_keys:
            sys.exit(f"The checkpoint has weights that the model lacks: {unknown}")
        self.resumed = {}
        self.states()  # A state that cannot be saved should fail now.

    if has.project_hooks:
        if has.by_epoch:

            def replay_epochs(self) -> None:
                """OpenMMLab's hooks save no state, and some switch at one epoch for good."""
                hooks = [h for h in self.hooks if hasattr(h, "get_triggered_stages")]
                stateless = [h for h in hooks if not hasattr(h, "state_dict")]
                for epoch in range(self.progress.epoch):
                    self.runner.epoch = epoch
                    self.runner.iter = epoch * self.progress.iters_per_epoch
                    for hook in stateless:
                        hook.before_train_epoch(self.runner)

    def states(self) -> State:
        """A copy of each hook's state, as a checkpoint would give it back."""
        states = {}
        for name, hook in stateful_hooks(self.hooks).items():
            buffer = io.BytesIO()
            torch.save(hook.state_dict(), buffer)
            buffer.seek(0)
            try:
                if has.safe_loading:
                    states[name] = torch.load(buffer, weights_only=True)
                else:
                    states[name] = load_plain(buffer, to=None)
            except pickle.UnpicklingError:
                culprit = f"{type(hook).__name__}.state_dict()"
                sys.exit(f"{culprit} may hold tensors and plain values only.")
        return states

    def load(self, states: State) -> None:
        for name, hook in stateful_hooks(self.hooks).items():
            if name in states:
                hook.load_state_dict(copy.deepcopy(states[name]))

    def state(self) -> State:
        states = self.states()
        return {
            "ranks": gather_on_main(to_cpu(states)),
            "on_device": gather_on_main(placement_of(states)),
            "metrics": self.runner.metrics,
            "initial_rates": self.initial_rates,
            "rates": self.rates(),
        }

    def restore(self, checkpoint: State) -> None:
        saved = checkpoint.get("hooks", {"ranks": [{}], "metrics": {}})
        self.runner.metrics = saved["metrics"]
        # Buffers that a hook registers can be loaded only after `before_run`.
        state, names = checkpoint["state_dict"], self.runner.model.state_dict()
        own = {name: state.pop(name) for name in list(state) if name not in names}
        states = saved["ranks"][world.rank % len(saved["ranks"])]
        if placements := saved.get("on_device"):
            states = placed(
                states, placements[world.rank % len(placements)], world.device
            )
        self.resumed = saved | {"states": states, "own_weights": own}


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
