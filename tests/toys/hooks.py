import numpy as np
import torch

from toys.faults import rank, trace


def hit_rate(predictions, targets):
    return (predictions.argmax(1) == targets).double().mean()


class Recorder:
    """Writes down each stage, as the hook that recorded mmcv's order did."""

    def __init__(self, name="hook"):
        self.name = name

    def __getattr__(self, stage):
        if not stage.startswith(("before_", "after_")) or stage == "after_update":
            raise AttributeError(stage)
        return lambda r: trace(
            "hook", self.name, stage, r.mode, r.epoch, r.iter, r.inner_iter
        )


class General:
    def before_epoch(self, runner):
        trace(
            "general",
            runner.mode,
            len(runner.data_loader),
            len(runner.data_loader.dataset),
        )

    def after_iter(self, runner):
        trace(
            "outputs",
            runner.mode,
            sorted(runner.outputs),
            runner.outputs["log_vars"],
            runner.outputs["num_samples"],
        )

    def after_run(self, runner):
        runner.logger.info(
            f"max {runner.max_epochs} {runner.max_iters} in {runner.work_dir}"
        )
        rate, is_wrapped = (
            runner.optimizer.param_groups[0]["lr"],
            runner.model.module is not None,
        )
        trace("end", runner.rank, runner.world_size, rate, is_wrapped, runner.metrics)


class Drifting:
    """Has a state, draws random numbers and changes weights, at several stages."""

    def __init__(self):
        self.calls = 0

    def nudge(self, runner):
        self.calls += 1
        with torch.no_grad():
            runner.model.head.bias.mul_(1 - 0.001 * (self.calls % 7))

    before_run = before_epoch = after_train_iter = nudge

    def before_val_iter(self, runner):
        self.drawn = float(torch.rand(()))

    def state_dict(self):
        return {"calls": self.calls, "drawn": getattr(self, "drawn", 0.0)}

    def load_state_dict(self, state):
        vars(self).update(state)


class Quitter:
    def __init__(self, at, on_rank=0):
        self.at, self.on_rank = at, on_rank

    def after_train_iter(self, runner):
        runner.should_stop = runner.iter + 1 == self.at and rank() == self.on_rank


class Switch:
    """Changes the dataset from some epoch on, as YOLOX's hook does."""

    def before_train_epoch(self, runner):
        runner.data_loader.dataset.epoch = 10 * runner.epoch


class Unsafe(Drifting):
    def state_dict(self):
        return {"calls": np.zeros(2)}


class Scripted:
    """A metric that gives the next of its scores at each evaluation."""

    def __init__(self, scores, name="score"):
        self.scores, self.name = iter(scores), name

    def __call__(self, predictions, targets):
        return {self.name: next(self.scores)}


class Groups:
    """Writes down each parameter's settings at each iteration."""

    def after_train_iter(self, runner):
        names = {id(p): name for name, p in runner.model.named_parameters()}
        groups = runner.optimizer.param_groups
        settings = {
            names[id(p)]: [g["lr"], g["weight_decay"]]
            for g in groups
            for p in g["params"]
        }
        trace("groups", len(groups), settings)


class CacheSpy:
    def __init__(self):
        torch.cuda.empty_cache = lambda: trace("hook", "cache")


class Legacy:
    """Does what hooks written for mmcv often do: rates, buffers, gradients, batches."""

    def before_run(self, runner):
        runner.model.register_buffer("gradient_sum", torch.zeros(()))
        assert runner.optimizer.param_groups[0]["initial_lr"] > 0
        assert len(list(runner.data_loader)) == len(runner.data_loader)
        assert runner.data_loader.sampler is not None

    def before_train_epoch(self, runner):
        runner.optimizer.param_groups[0]["lr"] *= 0.5

    def after_train_iter(self, runner):
        runner.model.gradient_sum += runner.model.head.bias.grad.norm() + rank()


def nested_scores(predictions, targets):
    return {"val": {"acc": 0.25}}


class Stepper:
    """Keeps a count of its own on the runner, as mmcv's hooks often did."""

    def before_run(self, runner):
        runner.step, runner.show = 0, False

    def after_train_iter(self, runner):
        runner.step += 1
        trace("stepper", runner.step, runner.outputs["num_samples"])
