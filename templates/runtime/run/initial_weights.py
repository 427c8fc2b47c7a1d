"""Weights from a file that need not be a checkpoint of this run."""

import re
import sys
from pathlib import Path
from typing import Any

from torch import nn

from runtime.core.names import State, log, warn_once
from runtime.guards.advice import explain_misfits
from runtime.scale.sharding import shard_weights
from runtime.slots import has, spec
from runtime.step.freezing import matches
from runtime.storage.downloads import downloaded
from runtime.storage.frozen_weights import put_frozen_back
from runtime.storage.sharded_checkpoints import read_sharded_weights


def bare_weights(model: nn.Module, checkpoint: State) -> State:
    """The weights in `checkpoint`, without what DDP, compiling and Lightning add to names."""
    own = {name.replace("_orig_mod.", ""): name for name in model.state_dict()}
    found, weights = checkpoint.get("state_dict", checkpoint.get("model")), {}
    for name, value in (found if isinstance(found, dict) else checkpoint).items():
        name = name.replace("_orig_mod.", "")
        while name not in own and name.startswith(("module.", "model.")):
            name = name.partition(".")[2]
        weights[own.get(name, name)] = value
    return weights


def part_of(checkpoint: State, take: str, path: str) -> State:
    """The weights of one sub-module, or those under one of the file's own keys."""
    if isinstance(checkpoint.get(take), dict):
        return {"state_dict": checkpoint[take]}
    found = checkpoint.get("state_dict", checkpoint.get("model"))
    weights = found if isinstance(found, dict) else checkpoint
    weights = {name.replace("_orig_mod.", ""): value for name, value in weights.items()}
    prefix = re.compile(rf"(module\.|model\.)*?{re.escape(take)}\.")
    part = {k[m.end() :]: v for k, v in weights.items() if (m := prefix.match(k))}
    if not (part or any(map(prefix.match, checkpoint.get("frozen", {})))):
        names = list(dict.fromkeys(name.partition(".")[0] for name in weights))
        sys.exit(
            f"load_from.take: {path} has no {take!r}. Its names start with {names}."
        )
    left_out = checkpoint.get("frozen", {}).items()
    frozen = {k[m.end() :]: v for k, v in left_out if (m := prefix.match(k))}
    return {"state_dict": part, "frozen": frozen}


def submodule(model: nn.Module, into: str) -> nn.Module:
    if into not in dict(model.named_modules(remove_duplicate=False)):
        modules = ", ".join(dict(model.named_children()))
        sys.exit(f"load_from.into: the model has no {into!r}. Modules: {modules}.")
    return model.get_submodule(into)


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
