"""Finding a model's weights in a file that another tool or model wrote."""

import re
import sys
from typing import Any

from torch import nn


def bare_weights(model: nn.Module, checkpoint: dict[str, Any]) -> dict[str, Any]:
    """The weights in `checkpoint`, without what DDP, compiling and Lightning add to names."""
    own = {name.replace("_orig_mod.", ""): name for name in model.state_dict()}
    found = checkpoint.get("state_dict", checkpoint.get("model"))
    weights = {}
    for name, value in (found if isinstance(found, dict) else checkpoint).items():
        name = name.replace("_orig_mod.", "")
        while name not in own and name.startswith(("module.", "model.")):
            name = name.partition(".")[2]
        weights[own.get(name, name)] = value
    return weights


def part_of(checkpoint: dict[str, Any], take: str, path: str) -> dict[str, Any]:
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
