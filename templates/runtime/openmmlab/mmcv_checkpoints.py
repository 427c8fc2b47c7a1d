"""Resuming from one of mmcv's checkpoints."""

import re
import sys
from pathlib import Path
from typing import Any

from torch import nn
from torch.optim import Optimizer

from runtime.core.names import State
from runtime.core.progress import Progress
from runtime.run.initial_weights import bare_weights
from runtime.slots import has, spec
from runtime.storage.foreign_weights import read_foreign_checkpoint


def label_mmcv_optimizer(
    saved: State, module: nn.Module, prefix: str, optimizer: Optimizer
) -> State:
    """mmcv hands an optimizer all parameters, frozen ones too, in the model's order."""
    count = sum(len(group["params"]) for group in saved["param_groups"])
    names = [name for name, _ in module.named_parameters(prefix)]
    if count != len(names):
        sys.exit(
            f"mmcv's optimizer has {count} parameters, and the model {len(names)}. "
            "Set `resume.optimizer: false` to go on without its state."
        )
    keys = [key for group in saved["param_groups"] for key in group["params"]]
    state = {
        i: saved["state"][key] for i, key in enumerate(keys) if key in saved["state"]
    }
    return {"state": state, "names": names, "type": type(optimizer).__name__}


def mmcv_position(path: Path, meta: State, progress: Progress) -> tuple[State, bool]:
    """Where the run stood, and whether it was saved by iteration."""
    unit = re.search(r"(epoch|iter)_\d+", path.resolve().name)
    by_iter = (unit[1] if unit else spec.unit) == "iter"
    if by_iter:  # mmcv saves such a checkpoint before it counts the iteration.
        iteration = meta["iter"] + 1
        epoch, inner = divmod(iteration, progress.iters_per_epoch)
    else:
        iteration, epoch, inner = meta["iter"], meta["epoch"], 0
    place = {"iteration": iteration, "epoch": epoch, "sample": inner * progress.batch}
    return place | {"batch": progress.batch}, by_iter


def take_trained_weights(weights: State, model: nn.Module, by_iter: bool) -> State:
    """Under mmcv's EMAHook, leave the average in `weights` and return the other set."""
    twins = {n: f"ema_{n.replace('.', '_')}" for n, _ in model.named_parameters()}
    spare = {name: weights.pop(twin) for name, twin in twins.items() if twin in weights}
    if not by_iter:  # At an epoch's end the hook has put the average in place.
        return spare
    trained = {name: weights[name] for name in spare}
    weights |= spare
    return trained


def from_mmcv(
    path: Path, model: nn.Module, optimizer: Any, progress: Progress
) -> State:
    """One of mmcv's checkpoints in this script's format."""
    saved = read_foreign_checkpoint(path)
    meta = saved.get("meta", {})
    if "run" in saved:
        return saved
    if "iter" not in meta:
        cause = f"{path} has no `meta.iter`"
        sys.exit(f"{cause}, so it can only serve as `load_from`.")
    place, by_iter = mmcv_position(path, meta, progress)
    weights = bare_weights(model, saved)
    checkpoint = {
        "run": {
            "format": 1,
            "files": [],
            "origins": [],
            "evaluation_owed": False,
        },
        "progress": place,
        "history": {},
        "state_dict": weights,
        "rank_buffers": [{}],
        "optimizer": {},
        "scaler": meta.get("fp16", {}).get("loss_scaler"),
    }
    if raw := take_trained_weights(weights, model, by_iter):
        checkpoint["ema"] = {"raw": raw, "updates": place["iteration"]}
    if has.drops_optimizer:
        saved = saved if spec.keeps_optimizer else {}
    if "optimizer" not in saved:
        return checkpoint
    state = saved["optimizer"]
    if not isinstance(optimizer, dict):
        state = label_mmcv_optimizer(state, model, "", optimizer)
    else:
        state = {
            name: label_mmcv_optimizer(
                state[name], model.get_submodule(name), name, own
            )
            for name, own in optimizer.items()
        }
    return checkpoint | {"optimizer": state}
