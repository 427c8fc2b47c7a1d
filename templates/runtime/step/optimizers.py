"""Setting and reading an optimizer's values."""

from typing import Any

from torch import nn
from torch.optim import Optimizer

from parts.base.warning import warn_once
from parts.training.optimizers import momentum_of, put_momentum
from runtime.core.names import State, log
from runtime.core.progress import Progress
from runtime.slots import has


def zero_grad(optimizer: Optimizer) -> None:
    """`optimizer.zero_grad()` without its profiler hooks, which take most of its time."""
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            parameter.grad = None


def set_lr(optimizer: Optimizer, schedule: Any, progress: Progress) -> None:
    for group in optimizer.param_groups:
        group["lr"] = schedule(group.setdefault("initial_lr", group["lr"]), progress)
        if has.lr_scales:
            group["lr"] *= group.get("lr_scale", 1)


def set_momentum(optimizer: Optimizer, schedule: Any, progress: Progress) -> None:
    for group in optimizer.param_groups:
        base = group.setdefault("initial_momentum", momentum_of(group))
        put_momentum(group, schedule(base, progress))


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
