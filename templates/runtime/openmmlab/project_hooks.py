"""What the hooks of OpenMMLab's projects expect of a runner."""

import importlib
import sys
from typing import Any

from parts.base.warning import warn_once
from parts.training.losses import scalars
from runtime.core.names import State
from runtime.core.world import world
from runtime.openmmlab.training import wrapped
from runtime.slots import args, has
from runtime.step.hooks import Runner


class LogBuffer:
    """Values that a hook wants in the next step's log."""

    def __init__(self) -> None:
        self.output: State = {}

    def update(self, values: State, count: int = 1) -> None:
        self.output |= values


class ProjectRunner(Runner):
    """With further names of the project's own runner. Its counters cannot be set."""

    data_batch: Any = None
    _epoch = property(lambda self: self.epoch)
    _iter = property(lambda self: self.iter)
    _max_epochs = property(lambda self: self.max_epochs)
    _max_iters = property(lambda self: self.max_iters)

    def __init__(self, *parts: Any) -> None:
        super().__init__(*parts)
        self.log_buffer = LogBuffer()
        if has.mmengine_hooks:
            self.train_dataloader, self.seed = self.data_loader, args.seed
            self.distributed = world.size > 1
        else:
            self.meta: State = {}

    if has.mmengine_hooks:
        optim_wrapper = property(lambda self: wrapped(self.optimizer))

        @property
        def message_hub(self) -> Any:
            module = importlib.import_module("mmengine.logging")
            return module.MessageHub.get_current_instance()

    else:

        def current_lr(self) -> Any:
            if isinstance(self.optimizer, dict):
                named = self.optimizer.items()
                return {k: [g["lr"] for g in v.param_groups] for k, v in named}
            return [group["lr"] for group in self.optimizer.param_groups]

    def additions(self) -> State:
        values, self.log_buffer.output = self.log_buffer.output, {}
        if has.mmengine_hooks:
            if "mmengine.logging" in sys.modules:
                for name, history in self.message_hub.log_scalars.items():
                    if name.startswith("train/"):
                        values[name.removeprefix("train/")] = history.current()
        return scalars(values) | super().additions()


class EngineHook:
    """Calls one of mmengine's hooks at its own stages, and with its own arguments."""

    def __init__(self, hook: Any) -> None:
        self.hook = hook
        unserved = ["before_val_iter", "after_val_iter"]
        for stage in [*unserved, "before_save_checkpoint", "after_load_checkpoint"]:
            if getattr(hook, stage).__module__ != "mmengine.hooks.hook":
                name = f"{type(hook).__name__}.{stage}"
                sys.exit(f"The script has no stage at which to call {name}.")
        for name in ("state_dict", "load_state_dict", "get_triggered_stages"):
            if hasattr(hook, name):
                setattr(self, name, getattr(hook, name))

    def before_run(self, runner: Any) -> None:
        self.hook.before_run(runner)
        self.hook.before_train(runner)

    def before_train_epoch(self, runner: Any) -> None:
        self.hook.before_train_epoch(runner)

    def before_train_iter(self, runner: Any) -> None:
        index = runner.inner_iter if has.by_epoch else runner.iter
        self.hook.before_train_iter(runner, index, runner.data_batch)

    def after_train_iter(self, runner: Any) -> None:
        index = runner.inner_iter if has.by_epoch else runner.iter
        outputs = scalars(losses := runner._latest[0])
        self.hook.after_train_iter(runner, index, runner.data_batch, outputs)
        runner.log_buffer.update({k: v for k, v in outputs.items() if k not in losses})

    def after_train_epoch(self, runner: Any) -> None:
        self.hook.after_train_epoch(runner)

    if not has.by_epoch:
        before_epoch, after_epoch = before_train_epoch, after_train_epoch

    def before_evaluate(self, runner: Any) -> None:
        self.hook.before_val(runner)
        self.hook.before_val_epoch(runner)

    def after_evaluate(self, runner: Any) -> None:
        self.hook.after_val_epoch(runner, runner.metrics)
        self.hook.after_val(runner)

    def after_run(self, runner: Any) -> None:
        self.hook.after_train(runner)
        self.hook.after_run(runner)


def adapted(hooks: list[Any]) -> list[Any]:
    """Hooks that are not mmengine's stay as they are."""
    theirs = [hook for hook in hooks if hasattr(hook, "is_last_train_iter")]
    if len(theirs) > 1:
        rank_of = importlib.import_module("mmengine.runner").get_priority
        ranks = [rank_of(hook.priority) for hook in theirs]
        if ranks != sorted(ranks):
            warn_once("Hooks follow the spec's `priority`, and not their classes'.")
    return [EngineHook(hook) if hook in theirs else hook for hook in hooks]
