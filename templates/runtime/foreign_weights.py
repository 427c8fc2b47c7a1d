"""Files that other tools wrote: mmcv's checkpoints and safetensors."""

import re
from collections import OrderedDict
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import nn
from torch.optim import Optimizer
from torch.serialization import safe_globals

from runtime.checkpoints import read_checkpoint
from runtime.errors import Refusal
from runtime.progress import Progress, State
from runtime.run import CHECKPOINT_FORMAT
from runtime.weights import bare_weights


class Ignored:
    """Stands in for a NumPy value in mmcv's metadata."""

    def __init__(self, *_: Any) -> None:
        pass

    def __setstate__(self, _: Any) -> None:
        pass


class IgnoredConfig:
    """Stands in for mmcv's ConfigDict."""

    def __new__(cls, *_: Any) -> Any:
        return OrderedDict()


def read_foreign_checkpoint(path: Path) -> State:
    """Also opens files with mmcv's extra metadata, and runs nothing stored in them."""
    names = ["numpy.dtype", "numpy.ndarray"]
    for package in ("numpy.core", "numpy._core"):
        names += [f"{package}.multiarray.scalar", f"{package}.multiarray._reconstruct"]
    stand_ins: list[Any] = [(Ignored, name) for name in names]
    with safe_globals([*stand_ins, (IgnoredConfig, "mmcv.utils.config.ConfigDict")]):
        return read_checkpoint(path)


def read_safetensors(path: Path) -> State:
    if path.suffix != ".safetensors":
        return read_checkpoint(path)
    try:
        return load_file(path.expanduser())
    except (OSError, SafetensorError) as error:
        raise Refusal(f"Cannot read {path}: {error}") from error


def label_mmcv_optimizer(
    saved: State, module: nn.Module, prefix: str, optimizer: Optimizer
) -> State:
    """mmcv hands an optimizer all parameters, frozen ones too, in the model's order."""
    count = sum(len(group["params"]) for group in saved["param_groups"])
    names = [name for name, _ in module.named_parameters(prefix)]
    if count != len(names):
        raise Refusal(
            f"mmcv's optimizer has {count} parameters, and the model {len(names)}. "
            "Set `resume.optimizer: false` to go on without its state."
        )
    keys = [key for group in saved["param_groups"] for key in group["params"]]
    state = {
        i: saved["state"][key] for i, key in enumerate(keys) if key in saved["state"]
    }
    return {"state": state, "names": names, "type": type(optimizer).__name__}


def from_mmcv(
    path: Path, model: nn.Module, optimizer: Any, progress: Progress
) -> State:
    """One of mmcv's checkpoints in this script's format. None drops the optimizer."""
    saved = read_foreign_checkpoint(path)
    meta = saved.get("meta", {})
    if "run" in saved:
        return saved if optimizer else saved | {"optimizer": {}}
    if "iter" not in meta:
        raise Refusal(
            f"{path} has no `meta.iter`, so it can only serve as `load_from`."
        )
    unit = re.search(r"(epoch|iter)_\d+", path.resolve().name)
    by_iter = unit[1] == "iter" if unit else not progress.epochs
    # mmcv saves by iteration before it counts that iteration.
    iteration = meta["iter"] + by_iter
    epoch, inner = (
        divmod(iteration, progress.iters_per_epoch) if by_iter else (meta["epoch"], 0)
    )
    place = {"iteration": iteration, "epoch": epoch, "sample": inner * progress.batch}
    weights = bare_weights(model, saved)
    checkpoint = {
        "run": {
            "format": CHECKPOINT_FORMAT,
            "files": [],
            "origins": [],
            "evaluation_owed": False,
        },
        "progress": place | {"batch": progress.batch},
        "state_dict": weights,
        "scaler": meta.get("fp16", {}).get("loss_scaler"),
    }
    twins = {
        name: f"ema_{name.replace('.', '_')}" for name, _ in model.named_parameters()
    }
    if raw := {
        name: weights.pop(twin) for name, twin in twins.items() if twin in weights
    }:
        if by_iter:  # Only at an epoch's end has EMAHook put the average in place.
            average, raw = raw, {name: weights[name] for name in raw}
            weights |= average
        checkpoint["ema"] = {"raw": raw, "updates": iteration}
    if isinstance(optimizer, dict) and "optimizer" in saved:
        checkpoint["optimizer"] = {
            name: label_mmcv_optimizer(
                saved["optimizer"][name], model.get_submodule(name), name, own
            )
            for name, own in optimizer.items()
        }
    elif optimizer and "optimizer" in saved:
        checkpoint["optimizer"] = label_mmcv_optimizer(
            saved["optimizer"], model, "", optimizer
        )
    return checkpoint
