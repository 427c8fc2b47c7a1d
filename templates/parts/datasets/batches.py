"""From samples to a batch."""

from typing import Any


def collate_lists(samples: list[Any]) -> Any:
    """One list per field, for samples whose sizes differ."""
    if isinstance(samples[0], dict):
        return {key: [sample[key] for sample in samples] for key in samples[0]}
    if isinstance(samples[0], (list, tuple)):
        return tuple(list(field) for field in zip(*samples, strict=True))
    return (samples,)


def transformed(transform: Any, batch: Any) -> Any:
    return transform(*batch) if isinstance(batch, (list, tuple)) else transform(batch)
