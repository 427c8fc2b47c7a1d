"""Telling whether two readings of a stream gave the same samples."""

import zlib
from collections.abc import Iterable, Mapping, Sequence
from numbers import Number
from typing import Any

from torch import Tensor

from parts.base.warning import warn_once


def sample_checksum(value: Any) -> int:
    """Of the tensors, arrays, images and plain values in a sample."""
    if isinstance(value, (Mapping, list, tuple)):
        items = value.values() if isinstance(value, Mapping) else value
        value = repr([sample_checksum(item) for item in items])
    elif isinstance(value, Tensor):
        value = value.to_dense().float().numpy(force=True)
    if hasattr(value, "tobytes") and getattr(value, "dtype", None) != "object":
        return zlib.crc32(value.tobytes())
    is_plain = isinstance(value, (str, bytes, Number))
    return zlib.crc32(repr(value).encode()) if is_plain else 0


def fingerprint(samples: Sequence[Any]) -> list[int]:
    """Four samples stand for the batch."""
    stride = max((len(samples) + 3) // 4, 1)
    return [sample_checksum(sample) for sample in samples[::-stride]]


def warn_of_other_streams(fingerprints: Sequence[list[int]], name: str) -> None:
    if any(own != fingerprints[0] for own in fingerprints):
        warn_once(
            f"The ranks read different samples from {name}, and each keeps only a share "
            "of them. If it yields each rank's own part, set `data.split: dataset`."
        )


def require_distinct_parts(fingerprints: Iterable[list[int]], name: str) -> None:
    # Where samples look alike, little more than their labels may have been seen.
    telling = [tuple(own) for own in fingerprints if len(set(own)) == len(own) > 1]
    if len(set(telling)) < len(telling):
        raise ValueError(
            f"Two ranks or workers read the same samples from {name}. With "
            "`data.split: dataset`, it must yield each worker of each rank its own part."
        )
