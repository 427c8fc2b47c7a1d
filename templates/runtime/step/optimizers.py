"""Setting and reading an optimizer's values."""

import inspect
import math
import re
import sys
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from runtime.core.names import State, log, warn_once
from runtime.core.progress import Progress
from runtime.slots import has


def trainable(model: nn.Module) -> list[nn.Parameter]:
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


def trained_by(optimizer: Optimizer) -> list[Tensor]:
    return [p for g in optimizer.param_groups for p in g["params"] if p.requires_grad]


def zero_grad(optimizer: Optimizer) -> None:
    """`optimizer.zero_grad()` without its profiler hooks, which take most of its time."""
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            parameter.grad = None


def start_momentum_at_zero(optimizer: Optimizer) -> None:
    """Fused SGD leaves a buffer unset if its parameter misses the first update."""
    parameters = [p for group in optimizer.param_groups for p in group["params"]]
    if not any(map(nn.parameter.is_lazy, parameters)):
        for parameter in parameters:
            optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)


def scale_lr(optimizer: Optimizer, factor: float) -> None:
    for group in optimizer.param_groups:
        group["lr"] *= factor


def drop_applied_scales(optimizer: Optimizer) -> None:
    """`lr_scale` counts once, and OpenMMLab's groups have it in their rate already."""
    for group in optimizer.param_groups:
        if "lr_scale" in group:
            scaled = optimizer.defaults["lr"] * group["lr_scale"]
            if group["lr_scale"] != 1 and math.isclose(group["lr"], scaled):
                del group["lr_scale"]


def apply_scales(optimizer: Optimizer) -> None:
    for group in optimizer.param_groups:
        if "lr_scale" in group:
            group["lr"] = (
                group.setdefault("initial_lr", group["lr"]) * group["lr_scale"]
            )


def asks_for_model(factory: Any) -> bool:
    """Whether the name or the type of its first argument says so."""
    first = next(iter(inspect.signature(factory).parameters.values()))
    is_named = re.fullmatch(r"(model|module|net|network)(_or_\w+)?", first.name)
    return bool(is_named) or first.annotation in (nn.Module, "nn.Module")


def loss_parameters(loss: Any) -> list[nn.Parameter]:
    if not isinstance(loss, nn.Module) or not trainable(loss):
        sys.exit("`include_loss` is set, but `loss` has no parameter to train.")
    return trainable(loss)


def set_lr(optimizer: Optimizer, schedule: Any, progress: Progress) -> None:
    for group in optimizer.param_groups:
        group["lr"] = schedule(group.setdefault("initial_lr", group["lr"]), progress)
        if has.lr_scales:
            group["lr"] *= group.get("lr_scale", 1)


def set_momentum(optimizer: Optimizer, schedule: Any, progress: Progress) -> None:
    for group in optimizer.param_groups:
        if "momentum" in group:
            base = group.setdefault("initial_momentum", group["momentum"])
            group["momentum"] = schedule(base, progress)
        elif "betas" in group:
            base = group.setdefault("initial_momentum", group["betas"][0])
            group["betas"] = (schedule(base, progress), *group["betas"][1:])
        else:
            sys.exit(f"{type(optimizer).__name__} has no momentum to schedule.")


def rates(optimizer: Optimizer) -> State:
    group = optimizer.param_groups[0]
    momentum = group.get("momentum", group.get("betas", [None])[0])
    return {"lr": group.get("lr"), "momentum": momentum}


def rates_by_name(optimizers: dict[str, Optimizer]) -> State:
    each = {name: rates(optimizer) for name, optimizer in optimizers.items()}
    return {key: {name: each[name][key] for name in each} for key in ("lr", "momentum")}


def all_groups(optimizers: dict[str, Optimizer]) -> list[State]:
    return [group for each in optimizers.values() for group in each.param_groups]


def log_parameters(model: nn.Module, groups: list[State]) -> None:
    def count(parameters: Any, frozen: bool = False) -> int:
        return sum(p.size().numel() for p in parameters if p.requires_grad or frozen)

    total = count(model.parameters(), frozen=True)
    log.info(f"Training {count(model.parameters()):,} of {total:,} parameters.")
    for group in groups:
        lr, decay = group.get("initial_lr", group.get("lr")), group.get("weight_decay")
        if has.lr_scales:
            lr = lr and lr * group.get("lr_scale", 1)
        rate = f"lr {lr or 0:.4g}, weight decay {decay or 0:.4g}"
        size = count(group["params"], True) if has.thaws else count(group["params"])
        log.info(f"Training a group of {size:,} at {rate}.")


def warn_of_untrained(model: nn.Module, groups: list[State]) -> None:
    held = {id(parameter) for group in groups for parameter in group["params"]}
    named = model.named_parameters()
    left = [name for name, p in named if p.requires_grad and id(p) not in held]
    if modules := list(dict.fromkeys(name.partition(".")[0] for name in left)):
        warn_once(f"No optimizer trains {modules}. Give them one, or `freeze` them.")
