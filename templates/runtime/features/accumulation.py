"""Accumulating gradients"""

from dataclasses import dataclass

import torch
from torch import nn

from parts.base.devices import to_cpu
from runtime.core.names import State
from runtime.core.progress import Progress
from runtime.core.world import gather_on_main, world


def window_size(progress: Progress, accumulate: int) -> int:
    """The length of the current accumulation window; the last one may be short."""
    return min(accumulate, progress.iteration % accumulate + progress.iters_left)


def turns_in_window(progress: Progress, accumulate: int, every: int) -> int:
    """How many iterations of the current window are multiples of `every`."""
    first = progress.iteration - progress.iteration % accumulate
    return (first + window_size(progress, accumulate)) // every - first // every


def gradients_of(model: nn.Module) -> State:
    return {name: p.grad for name, p in model.named_parameters() if p.grad is not None}


def mean_gradients(ranks: list[State]) -> State:
    """On another number of processes, the mean gives the same update."""
    if len(ranks) == 1:
        return ranks[0]
    totals: State = {}
    for own in ranks:
        for name, gradient in own.items():
            totals[name] = totals[name] + gradient if name in totals else gradient
    return {name: total / len(ranks) for name, total in totals.items()}


@dataclass
class PendingGradients:
    """What each rank has accumulated when a checkpoint falls between two updates."""

    model: nn.Module

    def state_dict(self) -> list[State]:
        return gather_on_main(to_cpu(gradients_of(self.model)))

    def load_state_dict(self, ranks: list[State]) -> None:
        own = ranks[world.rank] if len(ranks) == world.size else mean_gradients(ranks)
        for name, parameter in self.model.named_parameters():
            if name in own and own[name].is_sparse:
                parameter.grad = own[name].to(parameter.device)
            elif name in own:
                parameter.grad = torch.empty_like(parameter).copy_(own[name])
