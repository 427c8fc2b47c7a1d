"""Setting and reading an optimizer's values."""

from typing import Any

from torch import nn
from torch.optim import Optimizer

from parts.base.warning import warn_once
from parts.training.optimizers import momentum_of, put_momentum, trainable
from runtime.core.names import State, log
from runtime.core.progress import Progress

Optimizers = Optimizer | dict[str, Optimizer]  # one, or one for each sub-module


def groups_of(optimizer: Optimizers) -> list[State]:
    if isinstance(optimizer, dict):
        return [group for each in optimizer.values() for group in each.param_groups]
    return optimizer.param_groups


def set_lr(optimizer: Optimizer, schedule: Any, progress: Progress) -> None:
    for group in optimizer.param_groups:
        base = group.setdefault("initial_lr", group["lr"])
        group["lr"] = schedule(base, progress) * group.get("lr_scale", 1)


def set_momentum(optimizer: Optimizer, schedule: Any, progress: Progress) -> None:
    for group in optimizer.param_groups:
        base = group.setdefault("initial_momentum", momentum_of(group))
        put_momentum(group, schedule(base, progress))


def rates_of(optimizer: Optimizers) -> State:
    """The first group's learning rate and momentum; by name for several optimizers."""
    if isinstance(optimizer, dict):
        each = {name: rates_of(own) for name, own in optimizer.items()}
        return {key: {n: each[n][key] for n in each} for key in ("lr", "momentum")}
    group = optimizer.param_groups[0]
    momentum = group.get("momentum", group.get("betas", [None])[0])
    return {"lr": group.get("lr"), "momentum": momentum}


def log_parameters(
    model: nn.Module, optimizer: Optimizers, thaws: bool = False
) -> None:
    """With `thaws`, a group's size includes the parameters that train later."""

    def count(parameters: Any) -> str:
        return f"{sum(parameter.size().numel() for parameter in parameters):,}"

    log.info(
        f"Training {count(trainable(model))} of {count(model.parameters())} parameters."
    )
    for group in groups_of(optimizer):
        size = count(p for p in group["params"] if p.requires_grad or thaws)
        base = group.get("initial_lr", group.get("lr")) or 0
        lr = base * group.get("lr_scale", 1)
        decay = group.get("weight_decay") or 0
        log.info(
            f"Training a group of {size} at lr {lr:.4g}, weight decay {decay:.4g}."
        )


def warn_of_untrained(model: nn.Module, optimizer: Optimizers) -> None:
    held = {id(p) for group in groups_of(optimizer) for p in group["params"]}
    named = model.named_parameters()
    left = [name for name, p in named if p.requires_grad and id(p) not in held]
    if modules := list(dict.fromkeys(name.partition(".")[0] for name in left)):
        warn_once(f"No optimizer trains {modules}. Give them one, or `freeze` them.")


def warn_if_unreached(key: str, count: int, length: int) -> None:
    if count >= length:
        warn_once(f"`{key}` has {count}, and the run ends at {length}.")
