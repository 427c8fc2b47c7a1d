"""Gradients that a checkpoint catches between two updates."""

import torch
from torch import nn

from parts.base.devices import to_cpu
from runtime.core.names import State
from runtime.core.world import gather_on_main, world
from runtime.scale.sharding import shard_like
from runtime.slots import has


def pending_gradients(model: nn.Module) -> list[State]:
    """What each rank has accumulated and no update has used yet."""
    own = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    if has.sharded:
        # They are averaged already, and views that a background save could not copy.
        return [{name: gradient.clone() for name, gradient in own.items()}]
    else:
        return gather_on_main(to_cpu(own))


def restore_gradients(model: nn.Module, ranks: list[State]) -> None:
    if not has.sharded:
        ranks = [ranks[world.rank]] if len(ranks) == world.size else ranks
    for name, parameter in model.named_parameters():
        if saved := [gradients[name] for gradients in ranks if name in gradients]:
            # On another process count, the mean gives the same update.
            mean = (
                saved[0] if len(ranks) == 1 else sum(saved[1:], saved[0]) / len(ranks)
            )
            if has.sharded:
                parameter.grad = shard_like(parameter, mean)
            elif mean.is_sparse:
                parameter.grad = mean.to(parameter.device)
            else:
                parameter.grad = torch.empty_like(parameter).copy_(mean)
