"""Rates from torch's and timm's own schedulers."""

import sys
import warnings
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau


class Scheduler:
    """Steps a scheduler of torch or timm until it stands where the run does."""

    def __init__(self, build: Callable[[Optimizer], Any], optimizer: Optimizer) -> None:
        built = build(optimizer)
        self.inner = built[0] if isinstance(built, tuple) else built  # timm's factory
        if "Plateau" in type(self.inner).__name__:
            sys.exit("This scheduler needs a metric: use `policy: plateau` instead.")
        self.is_timms = hasattr(self.inner, "step_update")
        self.optimizer = optimizer
        self.steps = 0
        # After a resume, torch has not seen the update that came before.
        warnings.filterwarnings("ignore", "Detected call of `lr_scheduler.step")
        self.take_rates()

    def take_rates(self) -> None:
        """torch's schedulers go on from these, so they are kept as it gave them."""
        self.rates = [group["lr"] for group in self.optimizer.param_groups]
        if not self.is_timms:  # timm has applied `lr_scale`.
            for group in self.optimizer.param_groups:
                group["lr"] = group["lr"] * group.get("lr_scale", 1)

    def reach(self, steps: int) -> None:
        while self.steps < steps:
            self.steps += 1
            for group, rate in zip(self.optimizer.param_groups, self.rates):
                group["lr"] = rate
            if self.is_timms:  # Its `t_in_epochs` decides which of the two acts.
                self.inner.step(self.steps)
                self.inner.step_update(self.steps)
            else:
                self.inner.step()
            self.take_rates()


@cache
def plateau(base: float, scores: tuple[float, ...], **options: Any) -> float:
    """The learning rate that torch's scheduler has come to, after it has seen `scores`."""
    optimizer = torch.optim.SGD([{"params": []}], base)
    scheduler = ReduceLROnPlateau(optimizer, **options)
    for score in scores:
        scheduler.step(score)
    return float(optimizer.param_groups[0]["lr"])
