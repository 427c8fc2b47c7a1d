"""Reading checkpoints and weights. Nothing that a file names is run."""

import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from parts.base.warning import warn_once
from parts.files.unpickling import load_beside_objects, load_safely, refused_name
from parts.training.freezing import matches
from runtime.core.names import State, log


def explain_unreadable(path: str | Path, error: Exception) -> str:
    if unsafe := refused_name(error):
        hint = (
            "Weights beside such objects load with --load-from; a whole model does not."
        )
        return f"Cannot read {path}: loading it would run {unsafe}. {hint}"
    return f"Cannot read {path}: {error!r}"


def read_checkpoint(
    path: str | Path, load: Callable[..., Any] = load_safely, mmap: bool = False
) -> State:
    """With `mmap`, the tensors stay on the disk until they are used."""
    try:
        return dict(load(Path(path).expanduser(), mmap=mmap))
    except Exception as error:  # noqa: BLE001 - A damaged file can raise anything.
        sys.exit(explain_unreadable(path, error))


def read_foreign_checkpoint(path: str | Path, mmap: bool = False) -> State:
    """Also opens a file that holds other objects, such as a run's arguments."""
    return read_checkpoint(path, load_beside_objects, mmap)


def require_all_weights(checkpoint: State, path: str | Path) -> None:
    frozen = checkpoint.get("frozen")
    if isinstance(frozen, dict) and frozen:
        sys.exit(f"{path} lacks {min(frozen)}: set `checkpoint.trainable_only`.")


def without_skipped(weights: State, patterns: Sequence[str]) -> State:
    for pattern in patterns:
        if not any(matches(name, pattern) for name in weights):
            warn_once(f"`load_from.skip` has {pattern!r}, which fits no weight.")
    return {name: v for name, v in weights.items() if not matches(name, *patterns)}


def explain_misfits(own: State, weights: State, path: str, strict: bool) -> None:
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


def fill_model(model: nn.Module, weights: State, path: str, strict: bool) -> None:
    """Unless `strict`, the model may have weights that the file lacks."""
    own = model.state_dict(keep_vars=True)
    if own and not own.keys() & weights.keys():
        first = list(weights)[:3]
        sys.exit(f"No weight in {path} fits the model; it starts with {first}.")
    try:  # A module may give its buffers their shapes as it loads them.
        missing, unexpected = model.load_state_dict(weights, strict=False)
    except RuntimeError as error:
        explain_misfits(own, weights, path, strict)
        sys.exit(f"{path} does not fit. {error}")
    loaded = {id(own[name]) for name in own.keys() & weights.keys()}
    missing = [name for name in missing if id(own.get(name)) not in loaded]  # or tied
    if missing and (strict or len(unexpected) == len(weights)):
        sys.exit(f"{path} lacks the weights {missing}.")
    report = log.warning if missing or unexpected else log.info
    report(f"Loaded {path}. Missing keys: {missing}. Unexpected keys: {unexpected}.")
