"""Resuming from a checkpoint of mmcv or mmengine, and what their tools read in ours."""

import re
import sys
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn
from torch.optim import Optimizer

from parts.files.weights import bare_weights
from runtime.checkpoints.reading import read_foreign_checkpoint
from runtime.core.names import State
from runtime.core.progress import Progress
from runtime.step.optimizers import Optimizers


def plain_facts(value: Any) -> Any:
    """A dataset's description, without the objects that a checkpoint must not hold."""
    if isinstance(value, (np.ndarray, np.generic)):
        value = value.tolist()
    if isinstance(value, dict):
        return {plain_facts(key): plain_facts(item) for key, item in value.items()}
    if isinstance(value, list):
        return [plain_facts(item) for item in value]
    if isinstance(value, tuple):
        return tuple(plain_facts(item) for item in value)
    return value if type(value) in (bool, int, float, type(None)) else str(value)


def mmcv_meta(dataset: Any) -> State:
    palette = getattr(dataset, "PALETTE", None)
    return {} if palette is None else {"PALETTE": plain_facts(palette)}


def mmengine_meta(dataset: Any) -> State:
    facts = getattr(dataset, "metainfo", None)
    return {"dataset_meta": plain_facts(facts)} if facts else {}


def labelled_state(
    saved: State, module: nn.Module, prefix: str, optimizer: Optimizer
) -> State:
    """mmcv hands an optimizer all parameters, frozen ones too, in the model's order."""
    sizes = [len(group["params"]) for group in saved["param_groups"]]
    names = [name for name, _ in module.named_parameters(prefix)]
    if len(sizes) > 1 and max(sizes) > 1:  # A constructor of the project's made these.
        known = dict(zip(module.parameters(), names, strict=True))
        own = [group["params"] for group in optimizer.param_groups]
        is_same = sizes == list(map(len, own))
        names = [known[p] for group in own for p in group] if is_same else []
    elif sum(sizes) != len(names):  # mmengine's rules leave the frozen ones out.
        names = [name for name, p in module.named_parameters(prefix) if p.requires_grad]
    if sum(sizes) != len(names):
        sys.exit(
            f"The saved optimizer's {sum(sizes)} parameters do not fit the model's. "
            "Set `resume.optimizer: false` to continue without its state."
        )
    keys = [key for group in saved["param_groups"] for key in group["params"]]
    state = {
        i: saved["state"][key] for i, key in enumerate(keys) if key in saved["state"]
    }
    return {"state": state, "names": names, "type": type(optimizer).__name__}


class MmcvConverter:
    """Turns one of mmcv's checkpoints into this script's format."""

    name = "mmcv"
    uncounted_steps = 1  # It saves by iteration before it counts the iteration.

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizers,
        progress: Progress,
        averages: bool = False,
        keeps_optimizer: bool = True,
    ) -> None:
        self.model = model
        self.optimizer = optimizer
        self.progress = progress
        self.averages = averages  # whether this script has `ema`
        self.keeps_optimizer = keeps_optimizer

    def is_by_iteration(self, path: Path) -> bool:
        unit = re.search(r"(epoch|iter)_\d+", path.resolve().name)
        return unit[1] == "iter" if unit else not self.progress.epochs

    def position(self, meta: State, by_iteration: bool) -> State:
        batch = self.progress.batch
        if by_iteration:
            iteration = meta["iter"] + self.uncounted_steps
            epoch, steps = divmod(iteration, self.progress.iters_per_epoch)
            place = {"iteration": iteration, "epoch": epoch, "sample": steps * batch}
        else:
            place = {"iteration": meta["iter"], "epoch": meta["epoch"], "sample": 0}
        return place | {"batch": batch}

    def loss_scale(self, saved: State) -> Any:
        return saved["meta"].get("fp16", {}).get("loss_scaler")

    def take_trained(self, saved: State, weights: State, by_iteration: bool) -> State:
        """Under EMAHook, leave the average in `weights`, and give the other set."""
        twins = {
            name: f"ema_{name.replace('.', '_')}" for name in self.model.state_dict()
        }
        spare = {
            name: weights.pop(twin) for name, twin in twins.items() if twin in weights
        }
        if not by_iteration:  # At an epoch's end the hook has put the average in place.
            return spare
        trained = {name: weights[name] for name in spare}
        weights |= spare
        return trained

    def optimizer_state(self, saved: State) -> State:
        if "optimizer" not in saved or not self.keeps_optimizer:
            return {}
        state = saved["optimizer"]
        if not isinstance(self.optimizer, dict):
            return labelled_state(state, self.model, "", self.optimizer)
        return {
            name: labelled_state(state[name], self.model.get_submodule(name), name, own)
            for name, own in self.optimizer.items()
        }

    def __call__(self, path: Path) -> State | None:
        """None for a checkpoint that needs no conversion."""
        if path.is_dir():
            return None
        saved = read_foreign_checkpoint(path)
        if "run" in saved or "experiment" in saved:
            return None
        if "iter" not in saved.get("meta", {}):
            sys.exit(f"{path} has no `meta.iter`, so it can only serve as `load_from`.")
        writer = "mmengine" if "message_hub" in saved else "mmcv"
        if writer != self.name:
            sys.exit(f"{path} is {writer}'s. Set `resume.format: {writer}`.")
        by_iteration = self.is_by_iteration(path)
        place = self.position(saved["meta"], by_iteration)
        checkpoint: State = {
            "run": {"format": 1},
            "progress": place,
            "history": {},
            "state_dict": bare_weights(self.model, saved),
            "optimizer": self.optimizer_state(saved),
        }
        if scale := self.loss_scale(saved):
            checkpoint["scaler"] = scale
        if trained := self.take_trained(saved, checkpoint["state_dict"], by_iteration):
            checkpoint["ema"] = {"raw": trained, "updates": place["iteration"]}
        return checkpoint


class MmengineConverter(MmcvConverter):
    name = "mmengine"
    uncounted_steps = 0

    def loss_scale(self, saved: State) -> Any:
        return saved.get("optimizer", {}).get("loss_scaler")

    def take_trained(self, saved: State, weights: State, by_iteration: bool) -> State:
        """Under its EMAHook the weights are the average, and these are the trained ones."""
        others = saved.get("ema_state_dict", {}).items()
        trained = {k.removeprefix("module."): v for k, v in others if k != "steps"}
        if not self.averages:
            weights |= trained
        return trained
