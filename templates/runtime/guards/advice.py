"""Warnings and messages that name what to change."""

import sys
from typing import Any

from torch import Tensor, nn
from torch.utils.data import IterableDataset

from runtime.core.names import State


def count_samples(dataset: Any) -> int:
    if isinstance(dataset, IterableDataset):
        sys.exit(
            f"{type(dataset).__name__} is a stream: say who shares it out, in "
            "`data.split`. It takes no `sampler` and no `group_by`."
        )
    return len(dataset)


def explain_misfits(own: State, weights: State, path: str, strict: bool) -> None:
    if own and not own.keys() & weights.keys():
        first = list(weights)[:3]
        sys.exit(f"No weight in {path} fits the model; it starts with {first}.")
    misfits = "".join(
        f"\n  {k}: {list(v.shape)} in the file, {list(own[k].shape)} in the model"
        for k, v in weights.items()
        if isinstance(own.get(k), Tensor)
        and not nn.parameter.is_lazy(own[k])
        and v.shape != own[k].shape
    )
    if misfits:
        remedy = "" if strict else "; `load_from.skip` leaves weights out"
        sys.exit(f"Shapes differ in {path}{remedy}:{misfits}")
