"""Weights from a file that need not be a checkpoint of this run."""

import sys
from pathlib import Path
from typing import Any

from torch import nn

from parts.base.warning import warn_once
from parts.files.downloads import downloaded
from parts.files.weights import bare_weights, part_of
from parts.training.freezing import matches
from runtime.core.names import log
from runtime.guards.advice import explain_misfits
from runtime.scale.sharding import shard_weights
from runtime.slots import has, spec
from runtime.storage.frozen_weights import put_frozen_back
from runtime.storage.sharded_checkpoints import read_sharded_weights


def load_weights(model: nn.Module, path: str, strict: bool, **part: Any) -> Any:
    if has.downloads:
        path = downloaded(path)
    if has.sharded:
        read = read_sharded_weights if Path(path).is_dir() else spec.read_weights
        checkpoint = read(Path(path))
    else:
        checkpoint = spec.read_weights(path)
    if has.loads_parts:
        if "take" in part:
            checkpoint = part_of(checkpoint, part["take"], path)
    if has.trainable_only:
        put_frozen_back(model, checkpoint, path)
    else:
        if isinstance(frozen := checkpoint.get("frozen"), dict) and frozen:
            sys.exit(f"{path} lacks {min(frozen)}: set `checkpoint.trainable_only`.")
    weights = bare_weights(model, checkpoint)
    if has.skips_weights:
        if has.loads_parts:
            skip = part.get("skip", ())
        else:
            skip = () if strict else spec.skip
        for pattern in skip:
            if not any(matches(name, pattern) for name in weights):
                warn_once(f"`load_from.skip` has {pattern!r}, which fits no weight.")
        weights = {k: v for k, v in weights.items() if not matches(k, *skip)}
    explain_misfits(model.state_dict(), weights, path, strict)
    if has.sharded:
        weights = shard_weights(model, weights)
    try:
        missing, unexpected = model.load_state_dict(weights, strict=False)
    except RuntimeError as error:
        if has.loads_parts:
            sys.exit(f"{path} does not fit. {error}")
        else:
            raise
    if missing and (strict or len(unexpected) == len(weights)):
        sys.exit(f"{path} lacks the weights {missing}.")
    report = log.warning if missing or unexpected else log.info
    report(f"Loaded {path}. Missing keys: {missing}. Unexpected keys: {unexpected}.")
    if has.reads_meta:
        return checkpoint
