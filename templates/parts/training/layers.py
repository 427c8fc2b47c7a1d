"""Telling layers apart, for a learning rate of their own."""

import re
import sys
from collections.abc import Sequence
from typing import Any

from torch import nn

from parts.training.freezing import NORM_LAYERS, matching


def named_layers(model: nn.Module, layers: Sequence[Sequence[str]]) -> dict[Any, int]:
    """How many layers each parameter lies behind those that no pattern names."""
    depths: dict[Any, int] = {}
    for depth, patterns in zip(range(len(layers), 0, -1), layers, strict=True):
        found = matching(model, patterns, "layer_decay.layers")
        if not (new := [parameter for parameter in found if parameter not in depths]):
            sys.exit(f"layer_decay.layers: earlier layers hold all of {patterns}.")
        depths |= dict.fromkeys(new, depth)
    return depths


def timm_layers(model: Any) -> dict[Any, int]:
    """How many layers each parameter lies behind the head, as timm counts them."""
    layers = {}
    if hasattr(model, "group_matcher"):
        from timm.models import group_parameters

        matcher = model.group_matcher(coarse=False)
        layers = group_parameters(model, matcher, reverse=True)
    if not (last := max(layers.values(), default=0)):
        name = type(model).__name__
        sys.exit(f"timm cannot split {name} into layers: set `layer_decay.layers`.")
    return {p: last - layers.get(name, last) for name, p in model.named_parameters()}


def split_by_layer(
    groups: list[dict[str, Any]], depths: dict[Any, int], rate: float
) -> Any:
    """A group's `lr_scale` multiplies whatever rate the schedule gives."""
    split: dict[tuple[int, int], dict[str, Any]] = {}
    for number, group in enumerate(groups):
        for parameter in group["params"]:
            depth = depths.get(parameter, 0)
            empty = group | {"params": [], "lr_scale": rate**depth}
            split.setdefault((depth, number), empty)["params"].append(parameter)
    return [
        split[key] for key in sorted(split)
    ]  # The log shows the first one's learning rate.


def in_deformable_conv(model: nn.Module, owner: str) -> bool:
    """mmcv's rules for biases leave the offset layer of these alone."""
    parent = model.get_submodule(owner.rpartition(".")[0])
    return bool(owner) and "DeformConv2d" in type(parent).__name__


def is_depthwise(module: nn.Module) -> bool:
    return isinstance(module, nn.Conv2d) and module.groups == module.in_channels > 1


def is_norm(module: nn.Module) -> bool:
    """timm and transformers have many of their own, which share only a kind of name."""
    names = [kind.__name__ for kind in type(module).__mro__]
    if isinstance(module, NORM_LAYERS) or names[0].endswith(("RMSNorm", "LayerNorm")):
        return True
    is_named = any(re.search(r"Norm|GRN$", name) for name in names)
    sizes = [parameter.shape for parameter in module.parameters(recurse=False)]
    has_no_matrix = all(sum(side > 1 for side in size) <= 1 for size in sizes)
    is_layer = isinstance(module, (nn.Linear, nn.modules.conv._ConvNd))
    return is_named and has_no_matrix and not is_layer


def has_a_group_for_each_channel(module: nn.Module) -> bool:
    """OpenMMLab calls that depthwise, even where there is just one channel."""
    return isinstance(module, nn.Conv2d) and module.groups == module.in_channels
