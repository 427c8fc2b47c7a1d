"""From indices to samples, and from samples to a batch."""

from collections.abc import Sequence
from typing import Any


def load_samples(dataset: Any, indices: Sequence[int]) -> list[Any]:
    """An error names its sample."""
    samples = []
    for index in indices:
        try:
            samples.append(dataset[index])
        except Exception as error:
            source = f"sample {index} of {type(dataset).__name__}"
            raise RuntimeError(f"Cannot load {source}: {error!r}") from error
    return samples


def collate_lists(samples: list[Any]) -> Any:
    """One list per field, for samples whose sizes differ."""
    if isinstance(samples[0], dict):
        return {key: [sample[key] for sample in samples] for key in samples[0]}
    if isinstance(samples[0], (list, tuple)):
        return tuple(list(field) for field in zip(*samples, strict=True))
    return (samples,)


def transformed(transform: Any, batch: Any) -> Any:
    return transform(*batch) if isinstance(batch, (list, tuple)) else transform(batch)
