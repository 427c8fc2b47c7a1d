"""Gradients that a checkpoint catches between two updates."""

from dataclasses import dataclass

import torch
from torch import nn

from runtime.aliases import State
from runtime.devices import to_cpu
from runtime.world import gather_on_main, world


@dataclass
class PendingGradients:
    """What each rank has accumulated and no update has used yet."""

    model: nn.Module

    def save(self) -> State:
        named = self.model.named_parameters()
        own = {name: p.grad for name, p in named if p.grad is not None}
        return {"gradients": gather_on_main(to_cpu(own))}

    def restore(self, checkpoint: State) -> None:
        ranks = checkpoint.get("gradients", [])
        if len(ranks) == world.size:
            ranks = [ranks[world.rank]]
        for name, parameter in self.model.named_parameters():
            if saved := [gradients[name] for gradients in ranks if name in gradients]:
                # On another process count, the mean gives the same update.
                mean = sum(saved[1:], saved[0]) / len(ranks)
                parameter.grad = torch.empty_like(parameter).copy_(mean)
