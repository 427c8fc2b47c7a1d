"""What mmengine's hooks expect of a runner."""

import importlib
import sys
from typing import Any

from parts.base.warning import warn_once
from parts.training.losses import scalars
from runtime.core.names import State
from runtime.core.world import world
from runtime.features.hooks import Runner
from runtime.features.openmmlab.training import wrapped


class EngineRunner(Runner):
    """With further names of mmengine's own runner."""

    optim_wrapper = property(lambda self: wrapped(self.optimizer))

    def __init__(self, *arguments: Any, seed: int) -> None:
        super().__init__(*arguments)
        self.train_dataloader = self.data_loader
        self.seed = seed
        self.distributed = world.size > 1

    @property
    def message_hub(self) -> Any:
        module = importlib.import_module("mmengine.logging")
        return module.MessageHub.get_current_instance()

    def take_additions(self) -> State:
        if "mmengine.logging" in sys.modules:
            for name, history in self.message_hub.log_scalars.items():
                if name.startswith("train/"):
                    self.log_buffer.update(
                        {name.removeprefix("train/"): history.current()}
                    )
        return super().take_additions()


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
        index = runner.inner_iter if runner.max_epochs else runner.iter
        self.hook.before_train_iter(runner, index, runner.data_batch)

    def after_train_iter(self, runner: Any) -> None:
        index = runner.inner_iter if runner.max_epochs else runner.iter
        losses, _ = runner._latest
        outputs = scalars(losses)
        self.hook.after_train_iter(runner, index, runner.data_batch, outputs)
        runner.log_buffer.update({k: v for k, v in outputs.items() if k not in losses})

    def after_train_epoch(self, runner: Any) -> None:
        self.hook.after_train_epoch(runner)

    def before_epoch(self, runner: Any) -> None:
        """To mmengine, a run of iterations is one epoch."""
        if not runner.max_epochs:
            self.hook.before_train_epoch(runner)

    def after_epoch(self, runner: Any) -> None:
        if not runner.max_epochs:
            self.hook.after_train_epoch(runner)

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
