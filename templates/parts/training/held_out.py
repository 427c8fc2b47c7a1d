"""Calling the model on evaluation data."""

from collections.abc import Iterator, Mapping, Sized
from contextlib import contextmanager
from typing import Any

from torch import nn

from parts.training.losses import call_with_batch


@contextmanager
def returning_losses(model: nn.Module) -> Iterator[None]:
    """Detectors give losses in train mode only. Layers such as norms stay in eval."""
    layers = (nn.modules.batchnorm._NormBase, nn.MultiheadAttention)
    containers = [
        module
        for module in model.modules()
        if list(module.children()) and not isinstance(module, layers)
    ]
    for module in (model, *containers):
        module.training = True
    yield
    for module in (model, *containers):
        module.training = False


def held_out_outputs(model: nn.Module, batch: Any) -> Any:
    """The outputs in eval mode, unless the model gives its losses in train mode only."""
    outputs = call_with_batch(model, batch)
    if isinstance(outputs, Mapping) and any("loss" in name for name in outputs):
        return outputs
    with returning_losses(model):
        return call_with_batch(model, batch)


def split_batch(batch: Any) -> tuple[Any, Any]:
    """Inputs and targets. Unlabelled data has None for its targets."""
    if isinstance(batch, Mapping):
        raise TypeError(
            f"A batch has the keys {list(batch)}: set `select` or `eval.predict`."
        )
    if not isinstance(batch, (list, tuple)):
        return batch, None
    return batch[0], batch[1] if len(batch) > 1 else None


def require_one_each(predictions: Any, indices: Sized) -> None:
    is_mapping = isinstance(predictions, Mapping)
    if is_mapping or len(predictions) != len(indices):
        found = f"the keys {list(predictions)}" if is_mapping else len(predictions)
        raise ValueError(
            f"Expected {len(indices)} predictions, one per sample, but got {found}: "
            "set `select.output` or `eval.predict`."
        )
