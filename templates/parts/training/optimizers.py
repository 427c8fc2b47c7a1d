"""Setting an optimizer up."""

import inspect
import math
import re
import sys
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer


def trainable(model: nn.Module) -> list[nn.Parameter]:
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


def trained_by(optimizer: Optimizer) -> list[Tensor]:
    return [p for g in optimizer.param_groups for p in g["params"] if p.requires_grad]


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
    """`lr_scale` counts once, and OpenMMLab's groups have it in their learning rate already."""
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


def apply_multipliers(optimizer: Optimizer) -> None:
    for group in optimizer.param_groups:
        group["lr"] *= group.pop("lr_mult")
        if (decay_mult := group.pop("decay_mult")) != 1 and "weight_decay" in group:
            group["weight_decay"] *= decay_mult


def momentum_of(group: dict[str, Any]) -> float:
    """Adam's is the first of its `betas`."""
    if "momentum" not in group and "betas" not in group:
        sys.exit("The optimizer has no momentum to schedule.")
    return float(group["momentum"] if "momentum" in group else group["betas"][0])


def put_momentum(group: dict[str, Any], momentum: float) -> None:
    if "momentum" in group:
        group["momentum"] = momentum
    else:
        group["betas"] = (momentum, *group["betas"][1:])
