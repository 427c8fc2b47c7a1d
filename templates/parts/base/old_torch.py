"""What torch 1.13 lacks. The generator's table of versions puts these in."""

from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor, nn


def named_members(model: nn.Module, kind: str, once: bool) -> Iterator[tuple[str, Any]]:
    """The parameters or the buffers, under each of their names unless `once`."""
    if once:
        yield from getattr(model, f"named_{kind}")()
        return
    for prefix, module in model.named_modules(remove_duplicate=False):
        for name, member in getattr(module, f"_{kind}").items():
            if member is not None:
                yield f"{prefix}.{name}".lstrip("."), member


def lerp_each(starts: Sequence[Tensor], ends: Sequence[Tensor], weight: float) -> None:
    for start, end in zip(starts, ends, strict=True):
        start.lerp_(end, weight)
