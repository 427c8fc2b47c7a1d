"""Randomness as a function of the seed and the position."""

import random
import zlib
from collections.abc import Callable

import numpy as np
import torch

from runtime.aliases import CPU, T
from runtime.world import world


def reseed(*position: int | str, gpu: bool = True) -> None:
    """Make what is drawn next depend on `position` alone, so no state needs saving."""
    seed = zlib.crc32(repr(position).encode())
    random.seed(seed)
    np.random.seed(seed ^ 1)  # NumPy and torch would draw the same bits from one seed.
    torch.default_generator.manual_seed(seed)
    if not gpu or world.device == CPU:  # Quicker than asking for the device's type.
        return
    if world.device.type == "cuda":
        torch.cuda.manual_seed_all(seed)
    elif world.device.type == "mps":
        torch.mps.manual_seed(seed)


def seeded(build: Callable[[], T], seed: int) -> T:
    """Build the same thing on every rank, whatever was built before it."""
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)
    return build()
