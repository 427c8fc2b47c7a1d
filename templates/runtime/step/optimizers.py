"""Setting and reading an optimizer's values."""

import sys
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from runtime.core.names import State, warn_once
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


def set_lr(optimizer: Optimizer, schedule: Any, progress: Progress) -> None:
    for group in optimizer.param_groups:
        group["lr"] = schedule(group.setdefault("initial_lr", group["lr"]), progress)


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


def warn_of_untrained(model: nn.Module, optimizer: Any) -> None:
    optimizers = optimizer.values() if has.several_optimizers else [optimizer]
    groups = [group for each in optimizers for group in each.param_groups]
    held = {id(parameter) for group in groups for parameter in group["params"]}
    named = model.named_parameters()
    left = [name for name, p in named if p.requires_grad and id(p) not in held]
    if modules := list(dict.fromkeys(name.partition(".")[0] for name in left)):
        warn_once(f"No optimizer trains {modules}. Give them one, or `freeze` them.")
