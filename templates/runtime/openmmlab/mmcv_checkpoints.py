"""Resuming from a checkpoint of mmcv or mmengine."""

import re
import sys
from pathlib import Path
from typing import Any

from torch import nn
from torch.optim import Optimizer

from parts.files.weights import bare_weights
from runtime.core.names import State
from runtime.core.progress import Progress
from runtime.slots import has, spec
from runtime.storage.foreign_weights import read_foreign_checkpoint


def label_mmcv_optimizer(
    saved: State, module: nn.Module, prefix: str, optimizer: Optimizer
) -> State:
    """mmcv hands an optimizer all parameters, frozen ones too, in the model's order."""
    count = sum(len(group["params"]) for group in saved["param_groups"])
    names = [name for name, _ in module.named_parameters(prefix)]
    sizes = [len(group["params"]) for group in saved["param_groups"]]
    if len(sizes) > 1 and max(sizes) > 1:  # A constructor of the project's made these.
        known = dict(zip(module.parameters(), names, strict=True))
        own = [group["params"] for group in optimizer.param_groups]
        is_same = sizes == list(map(len, own))
        names = [known[p] for group in own for p in group] if is_same else []
    elif count != len(names):  # mmengine's rules by name leave the frozen ones out.
        names = [name for name, p in module.named_parameters(prefix) if p.requires_grad]
    if count != len(names):
        sys.exit(
            f"The saved optimizer's {count} parameters do not fit the model's. "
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
        iteration = meta["iter"] if has.resumes_mmengine else meta["iter"] + 1
        epoch, inner = divmod(iteration, progress.iters_per_epoch)
    else:
        iteration, epoch, inner = meta["iter"], meta["epoch"], 0
    place = {"iteration": iteration, "epoch": epoch, "sample": inner * progress.batch}
    return place | {"batch": progress.batch}, by_iter


def take_trained_weights(weights: State, model: nn.Module, by_iter: bool) -> State:
    """Under mmcv's EMAHook, leave the average in `weights` and return the other set."""
    twins = {name: f"ema_{name.replace('.', '_')}" for name in model.state_dict()}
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
    if (has_hub := "message_hub" in saved) != spec.expects_mmengine:
        writer = "mmengine" if has_hub else "mmcv"
        sys.exit(f"{path} is {writer}'s. Set `resume.format: {writer}`.")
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
        "scaler": (
            saved.get("optimizer", {}).get("loss_scaler")
            if has.resumes_mmengine
            else meta.get("fp16", {}).get("loss_scaler")
        ),
    }
    if has.resumes_mmengine:
        # Under its EMAHook, the weights are the average, and these are the trained ones.
        others = saved.get("ema_state_dict", {}).items()
        raw = {k.removeprefix("module."): v for k, v in others if k != "steps"}
        if not has.ema:
            weights |= raw
    else:
        raw = take_trained_weights(weights, model, by_iter)
    if raw:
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
