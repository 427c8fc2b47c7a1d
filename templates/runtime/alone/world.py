"""The world of a script that never runs as several processes."""

import os
from collections.abc import Callable

import torch

from runtime.aliases import CPU, T
from runtime.errors import RunError


class World:
    """The one process of this run."""

    rank = 0
    size = 1
    device = CPU

    def join(self, device: torch.device) -> None:
        self.device = device
        if int(os.getenv("WORLD_SIZE", "1")) > 1:
            raise RunError("This script is one process. For several, set `dist: ddp`.")

    def gather(self, value: T) -> list[T]:
        return [value]

    def on_main(self, action: Callable[[], T]) -> T:
        return action()


def gather_on_main(value: T) -> list[T]:
    return [value]
