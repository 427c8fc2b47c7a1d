"""Measuring BatchNorm's statistics"""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import distributed as dist
from torch import nn

from parts.base.devices import to_device
from parts.base.warning import warn_once
from runtime.core.progress import Progress
from runtime.core.world import world
from runtime.data.reading import Reader


def fresh_batches(
    reader: Reader, progress: Progress, samples: int, seed: int
) -> Iterator[Any]:
    """This rank's part of so many samples, drawn again for each epoch."""
    size = len(reader.dataset)
    order = np.random.RandomState([seed, progress.epoch, 1]).permutation(size)
    count = max(min(samples, size) // progress.batch, 1)
    shape = (count, world.size, progress.batch // world.size)
    for number, indices in enumerate(np.resize(order, shape)):
        own_seed = f"{seed} precise {progress.epoch} {number} {world.rank}"
        batch = reader.collate(reader.load(own_seed, indices[world.rank].tolist()))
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
        warn_once("`precise_bn` finds no BatchNorm that trains.")
        return
    counts = [norm.num_batches_tracked.clone() for norm in norms]
    for norm in norms:
        norm.momentum = None  # This makes each batch count alike.
        norm.num_batches_tracked.zero_()
    for batch in batches:
        forward(batch)
    for (norm, momentum), count in zip(norms.items(), counts, strict=True):
        norm.momentum = momentum
        norm.num_batches_tracked += count
        if world.size > 1:
            dist.all_reduce(norm.running_mean.div_(world.size))
            dist.all_reduce(norm.running_var.div_(world.size))
