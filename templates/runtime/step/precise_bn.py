"""The `precise_bn` hook."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import distributed as dist
from torch import nn

from parts.base.devices import to_device
from parts.base.warning import warn_once
from runtime.core.progress import Progress
from runtime.core.world import world
from runtime.data.loading import load_samples
from runtime.slots import args, has, spec


def fresh_batches(dataset: Any, progress: Progress, samples: int) -> Any:
    """This rank's part of so many samples, drawn anew for each epoch."""
    order = np.random.RandomState([args.seed, progress.epoch, 1])
    count = max(min(samples, len(dataset)) // progress.batch, 1)
    shape = (count, world.size, spec.batch_size)
    for number, indices in enumerate(np.resize(order.permutation(len(dataset)), shape)):
        seed = f"{args.seed} precise {progress.epoch} {number} {world.rank}"
        batch = spec.collate(load_samples(dataset, seed, indices[world.rank].tolist()))
        yield to_device(batch, world.device)


@torch.no_grad()
def measure_norms(
    model: nn.Module, forward: Callable[[Any], Any], batches: Any
) -> None:
    """Replaces BatchNorm's running statistics by their plain mean over the batches."""
    kind = nn.modules.batchnorm._BatchNorm
    found: list[Any] = [m for m in model.modules() if isinstance(m, kind)]
    norms = {m: m.momentum for m in found if m.training and m.track_running_stats}
    if not norms:
        return warn_once("`precise_bn` finds no BatchNorm that trains.")
    counts = [norm.num_batches_tracked.clone() for norm in norms]
    for norm in norms:
        norm.momentum = None  # This makes each batch count alike.
        norm.num_batches_tracked.zero_()
    for batch in batches:
        forward(batch)
    for (norm, momentum), count in zip(norms.items(), counts, strict=True):
        norm.momentum = momentum
        norm.num_batches_tracked += count
        if has.distributed:
            for mean in (norm.running_mean, norm.running_var) if world.size > 1 else ():
                dist.all_reduce(mean.div_(world.size))
