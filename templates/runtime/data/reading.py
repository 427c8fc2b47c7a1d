"""From indices to a batch."""

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

from torch.utils.data import IterableDataset

from runtime.core.randomness import reseed


def count_samples(dataset: Any) -> int:
    if isinstance(dataset, IterableDataset):
        sys.exit(
            f"{type(dataset).__name__} is a stream: say who shares it out, in "
            "`data.split`. It takes no `sampler` and no `group_by`."
        )
    return len(dataset)


@cache
def loads_batches(kind: Any) -> bool:
    """A subclass that overrides `__getitem__` alone must not be skipped."""
    for owner in kind.__mro__:
        if vars(owner).keys() & {"__getitem__", "__getitems__"}:
            return bool(vars(owner).get("__getitems__"))
    return False


@dataclass
class Reader:
    """Turns a job, a seed and some indices, into the same batch in any process."""

    dataset: Any
    collate: Callable[[Any], Any]
    seed_dataset: Callable[..., None] | None = None  # for generators of its own
    takes_batches: bool = False  # whether `collate` takes all that `__getitems__` gives

    def load(self, seed: str, indices: Sequence[int]) -> Any:
        reseed(seed)
        if loads_batches(self.dataset.__class__):
            samples = self.dataset.__getitems__(list(indices))
            is_listed = isinstance(samples, list) and len(samples) == len(indices)
            if is_listed or self.takes_batches:
                return samples
            reseed(seed)  # That was a ready batch, and `collate` takes samples.
        samples = []
        for index in indices:
            try:
                samples.append(self.dataset[index])
            except Exception as error:
                source = f"sample {index} of {type(self.dataset).__name__}"
                raise RuntimeError(f"Cannot load {source}: {error!r}") from error
        return samples

    def samples(self, seed: str, indices: Sequence[int]) -> Any:
        if self.seed_dataset:
            self.seed_dataset(self.dataset, seed)
        return self.load(seed, indices)

    def __getitem__(self, job: Any) -> Any:
        seed, indices, _epoch = job
        return self.collate(self.samples(seed, indices))
