"""Seeds. Everything random follows from the position, so no generator is saved."""

import random
import zlib

import numpy as np
import torch

from runtime.core.world import world


def seed_everything(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def reseed(*position: int | str) -> None:
    """Make what is drawn next depend on `position` alone, so no state needs saving."""
    seed = zlib.crc32(repr(position).encode())
    random.seed(seed)
    np.random.seed(seed ^ 1)  # NumPy and torch would draw the same bits from one seed.
    torch.default_generator.manual_seed(seed)  # far quicker than torch.manual_seed
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed_all(seed)
    elif world.device.type == "mps":
        torch.mps.manual_seed(seed)
