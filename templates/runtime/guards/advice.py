"""Warnings and messages that name what to change."""

import sys
from typing import Any

from torch import Tensor, nn
from torch.utils.data import IterableDataset

from runtime.core.names import State, warn_once
from runtime.slots import has, spec
from runtime.step.optimizers import trainable


def count_samples(dataset: Any) -> int:
    if isinstance(dataset, IterableDataset):
        sys.exit(
            "An iterable dataset can only be the one `data.train` of an `iters` run "
            "without `sampler`, `group_by` or an interval in epochs."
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


def warn_of_untrained(model: nn.Module, optimizer: Any) -> None:
    optimizers = optimizer.values() if has.several_optimizers else [optimizer]
    held = {id(p) for own in optimizers for g in own.param_groups for p in g["params"]}
    left = [
        k for k, p in model.named_parameters() if p.requires_grad and id(p) not in held
    ]
    if modules := list(dict.fromkeys(name.partition(".")[0] for name in left)):
        warn_once(f"No optimizer trains {modules}. Give them one, or `freeze` them.")
    if has.own_loss:
        if isinstance(spec.loss, nn.Module) and trainable(spec.loss):
            warn_once(
                "The parameters of `loss` do not train: only those of `model` do."
            )
