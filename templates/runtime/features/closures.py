"""Optimizers that run their own passes"""

from collections.abc import Callable

import torch
from torch.optim import Optimizer

from runtime.core.names import State
from runtime.core.world import world


def step_with_closure(
    optimizer: Optimizer,
    compute: Callable[[], State],
    half_type: torch.dtype | None = None,
) -> State:
    """Let LBFGS compute the losses as often as it likes, and return the first ones."""
    passes = []

    def closure() -> float:
        optimizer.zero_grad()
        with torch.autocast(world.device.type, half_type, enabled=bool(half_type)):
            passes.append(compute())
        passes[-1]["loss"].backward()
        # The ranks must search along the same line.
        return float(sum(world.gather(passes[-1]["loss"].item())) / world.size)

    optimizer.step(closure)
    return passes[0]
