"""Training on OpenMMLab's models and datasets."""

import importlib
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import distributed as dist
from torch.nn.functional import pad
from torch.utils.data import default_collate

from parts.base.warning import warn_once
from runtime.core.progress import Progress


def import_modules(names: Sequence[str]) -> None:
    """Importing a module registers its classes with the project's builders."""
    for name in names:
        importlib.import_module(name)


def init_weights(model: Any) -> None:
    """Without the report of OpenMMLab's modules, which has lines for each parameter."""
    vars(model)["_dump_init_info"] = lambda *_: None
    model.init_weights()
    del vars(model)["_dump_init_info"]


def collate_containers(samples: Sequence[Any]) -> Any:
    """Unwrap mmcv's DataContainers: padded and stacked if they ask for it, else listed."""
    first = samples[0]
    if isinstance(first, Mapping):
        return {key: collate_containers([s[key] for s in samples]) for key in first}
    if isinstance(first, (list, tuple)):
        return [collate_containers(field) for field in zip(*samples, strict=True)]
    if not hasattr(first, "cpu_only"):
        return default_collate(list(samples))
    values = [sample.data for sample in samples]
    if first.cpu_only or not first.stack:
        return values
    for axis in range(1, (first.pad_dims or 0) + 1):
        size = max(v.shape[-axis] for v in values)
        later_axes = [0, 0] * (axis - 1)
        values = [
            pad(v, [*later_axes, 0, size - v.shape[-axis]], value=first.padding_value)
            for v in values
        ]
    return default_collate(values)


def check_train_step(model: Any, stops: bool) -> None:
    """`forward: mmengine` would pass over a `train_step` of the model's own."""
    step = getattr(model, "train_step", None)
    if step and not step.__module__.startswith("mmengine."):
        cause = f"`forward: mmengine` does not call {step.__qualname__}"
        if stops:
            sys.exit(f"{cause}. Set `forward: mmengine_step`.")
        warn_once(f"{cause}; `forward: mmengine_step` does.")


def mmengine_losses(model: Any, batch: Any) -> Any:
    """The forward half of mmengine's `train_step`. The script does the rest."""
    data = model.data_preprocessor(batch, model.training)
    if isinstance(data, Mapping):
        losses = model(**data, mode="loss")
    else:
        losses = model(*data, mode="loss")
    parse = getattr(model, "parse_losses", None)
    if parse and not parse.__module__.startswith("mmengine."):  # It sums its own way.
        total, values = parse(losses)
        return {**values, "loss": total}
    return losses


def wrapped(optimizer: Any) -> Any:
    """As mmengine's models and hooks get it."""
    optim = importlib.import_module("mmengine.optim")
    if isinstance(optimizer, dict):
        return optim.OptimWrapperDict(**{k: wrapped(v) for k, v in optimizer.items()})
    return optim.OptimWrapper(optimizer)


def tell_message_hub(progress: Progress) -> None:
    """Models read the position from there. To mmengine, an `iters` run is one epoch."""
    if module := sys.modules.get("mmengine.logging"):
        place = {
            "epoch": progress.epoch if progress.epochs else 0,
            "iter": progress.iteration,
            "max_epochs": progress.epochs or 1,
            "max_iters": progress.max_iters,
        }
        module.MessageHub.get_current_instance().update_info_dict(place)


def unshared(build_sampler: Callable[[Any], Any], dataset: Any) -> Any:
    """mmengine's samplers split an epoch among the ranks they see. The script does that."""
    is_initialized = dist.is_initialized
    dist.is_initialized = lambda: False
    try:
        return build_sampler(dataset)
    finally:
        dist.is_initialized = is_initialized


def mmengine_groups(dataset: Any) -> list[bool]:
    """Tall and wide images, as mmdet's AspectRatioBatchSampler tells them apart."""
    entries = map(dataset.get_data_info, range(len(dataset)))
    # A video has several images.
    sizes = (entry.get("images", [entry])[0] for entry in entries)
    return [size["width"] < size["height"] for size in sizes]
