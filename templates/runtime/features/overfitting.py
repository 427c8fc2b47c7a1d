"""`--overfit`: can the model learn a few batches by heart?"""

import copy
import itertools
import math
import sys
from typing import Any

import numpy as np
from torch.utils.data import IterableDataset

from runtime.core.names import log
from runtime.core.progress import Progress
from runtime.core.randomness import reseed
from runtime.data.reading import Reader
from runtime.data.training import TrainLoader
from runtime.folder.history import History, mean_losses


class Overfitting:
    """Some training samples, loaded once so that their augmentation is fixed too."""

    def __init__(
        self, reader: Reader, batches: int, history: History, seed: int
    ) -> None:
        if batches < 1:
            sys.exit("--overfit takes a number of batches, from 1 up.")
        self.dataset = reader.dataset
        self.collate = reader.collate
        self.history = history
        self.seed = seed
        self.fixed = self.load(batches * history.progress.batch)
        self.batches = math.ceil(len(self.fixed) / history.progress.batch)
        self.steps: list[Any] = []
        history.observe = self.steps.extend
        history.progress.allowed = max(200, 20 * self.batches)
        history.progress.advance(0)

    def load(self, count: int) -> list[Any]:
        reseed(self.seed, "overfit")
        if isinstance(self.dataset, IterableDataset):
            return list(itertools.islice(self.dataset, count))
        indices = np.random.permutation(len(self.dataset))[:count].tolist()
        return [self.dataset[index] for index in indices]

    def __len__(self) -> int:
        return len(self.fixed)

    def __getitem__(self, index: int) -> Any:
        return copy.deepcopy(self.fixed[index])

    def loader(self, progress: Progress) -> TrainLoader:
        order = np.arange(len(self))  # It repeats until the epoch is full.
        return TrainLoader(
            Reader(self, self.collate), progress, lambda _: order, self.seed, 0
        )

    def report(self) -> None:
        """Compares the first pass over the batches with the last one."""
        last = self.history.progress.iteration
        if last < 2 * self.batches or not self.steps:
            log.warning(f"WARNING: {last} steps are too few to tell if the loss falls.")
            return
        before = mean_losses([s for s in self.steps if s[0] <= self.batches])
        after = mean_losses([s for s in self.steps if s[0] > last - self.batches])
        names = ["loss"] if "loss" in before else [n for n in before if "loss" in n]
        for name in filter(after.__contains__, names):
            change = f"from {before[name]:.4g} to {after[name]:.4g} in {last} steps"
            if after[name] < before[name] - abs(before[name]) / 2:
                log.warning(f"The {name} fell {change} on {len(self)} samples.")
            else:
                rate = f"the learning rate, which ended at {self.history.rates['lr']}"
                log.warning(
                    f"The {name} did NOT fall by half: it went {change}. "
                    f"Check the labels, the loss, what is frozen, and {rate}. "
                    "Label smoothing or MixUp sets a floor under the loss, and a short "
                    "run ends this trial early, so look at the scores too."
                )
