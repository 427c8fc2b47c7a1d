"""Weights from a file that need not be a checkpoint of this run."""

import sys
from pathlib import Path
from typing import Any

from torch import nn

from runtime.core.names import State, log
from runtime.guards.advice import explain_misfits
from runtime.scale.sharding import shard_weights
from runtime.slots import has, spec
from runtime.step.parameters import matches
from runtime.storage.sharded_checkpoints import read_sharded_weights


def bare_weights(model: nn.Module, checkpoint: State) -> State:
    """The weights in `checkpoint`, without the prefixes of DDP and torch.compile."""
    own, weights = model.state_dict(), {}
    found = checkpoint.get("state_dict", checkpoint.get("model"))
    for name, value in (found if isinstance(found, dict) else checkpoint).items():
        while name not in own and name.startswith(("module.", "_orig_mod.")):
            name = name.partition(".")[2]
        weights[name] = value
    return weights


def load_weights(model: nn.Module, path: str, strict: bool) -> Any:
    if has.sharded:
        read = read_sharded_weights if Path(path).is_dir() else spec.read_weights
        checkpoint = read(Path(path))
    else:
        checkpoint = spec.read_weights(path)
    if has.foreign_weights:
        weights = bare_weights(model, checkpoint)
    else:
        weights = checkpoint.get("state_dict", checkpoint)
    if has.skips_weights:
        if not strict:
            weights = {k: v for k, v in weights.items() if not matches(k, *spec.skip)}
    if has.full:
        explain_misfits(model.state_dict(), weights, path, strict)
    if has.sharded:
        weights = shard_weights(model, weights)
    missing, unexpected = model.load_state_dict(weights, strict=False)
    if has.foreign_weights:
        if missing and (strict or len(unexpected) == len(weights)):
            sys.exit(f"{path} lacks the weights {missing}.")
    else:
        if missing and (strict or unexpected):
            sys.exit(
                f"{path} lacks the weights {missing}. `script: full` tries harder."
            )
    report = log.warning if missing or unexpected else log.info
    report(f"Loaded {path}. Missing keys: {missing}. Unexpected keys: {unexpected}.")
    if has.built_in_datasets:
        return checkpoint
