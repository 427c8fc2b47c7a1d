"""Groups of parameters: mmcv's rules, and a rate that decays layer by layer."""

import sys
from collections.abc import Sequence
from typing import Any

from torch import nn
from torch.optim import Optimizer

from runtime.core.names import State, warn_once
from runtime.slots import has
from runtime.step.freezing import NORM_LAYERS, matching


def parameter_groups(model: nn.Module, rules: State) -> list[State]:
    """One group for each pair of multipliers that the rules give."""
    groups: dict[tuple[float, float], list[nn.Parameter]] = {}
    if has.custom_keys:
        custom = rules.get("custom_keys", {})
        longest_first = sorted(custom, key=lambda key: (-len(key), key))
        names = [
            name if "." in name else f".{name}" for name, _ in model.named_parameters()
        ]
        for key in custom:
            if not any(key in name for name in names):
                warn_once(
                    f"`paramwise.custom_keys` has {key!r}, which fits no parameter."
                )
    if has.bypass_duplicate:
        seen: dict[nn.Parameter, str] = {}
        once = rules.get("bypass_duplicate", True)
        named = model.named_parameters(remove_duplicate=once)
    else:
        named = model.named_parameters()
    if has.may_unfreeze:
        # Those that are frozen may train later, and stand last.
        named = iter(sorted(named, key=lambda entry: not entry[1].requires_grad))
    for name, parameter in named:
        owner, _, own_name = name.rpartition(".")
        module = model.get_submodule(owner)
        parent = model.get_submodule(owner.rpartition(".")[0])
        in_dcn = module is not parent and "DeformConv2d" in type(parent).__name__
        lr_mult = decay_mult = 1.0
        if isinstance(module, NORM_LAYERS):
            decay_mult = rules.get("norm_decay_mult", 1.0)
        elif own_name == "bias" and not in_dcn:
            lr_mult = rules.get("bias_lr_mult", 1.0)
            decay_mult = rules.get("bias_decay_mult", 1.0)
        if has.convolution_rules:
            if (
                in_dcn
                and "conv_offset" in owner
                and not isinstance(module, NORM_LAYERS)
            ):
                lr_mult = rules.get("dcn_offset_lr_mult", 1.0)
            elif (
                isinstance(module, nn.Conv2d)
                and module.groups == module.in_channels > 1
            ):
                decay_mult = rules.get("dwconv_decay_mult", 1.0)
        if has.custom_keys:
            if keys := [key for key in longest_first if key in f"{owner}.{own_name}"]:
                lr_mult = custom[keys[0]].get("lr_mult", 1.0)
                decay_mult = custom[keys[0]].get("decay_mult", 1.0)
        if has.bypass_duplicate:
            if seen.setdefault(parameter, name) != name:
                sys.exit(f"{name} is also {seen[parameter]}: see `bypass_duplicate`.")
        if not has.may_unfreeze:
            if not parameter.requires_grad:
                continue
        groups.setdefault((lr_mult, decay_mult), []).append(parameter)
    return [
        {"params": parameters, "lr_mult": lr_mult, "decay_mult": decay_mult}
        for (lr_mult, decay_mult), parameters in groups.items()
    ]


def apply_multipliers(optimizer: Optimizer) -> None:
    for group in optimizer.param_groups:
        group["lr"] *= group.pop("lr_mult")
        if (decay_mult := group.pop("decay_mult")) != 1 and "weight_decay" in group:
            group["weight_decay"] *= decay_mult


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


def split_by_layer(groups: list[State], depths: dict[Any, int], rate: float) -> Any:
    """A group's `lr_scale` multiplies whatever rate the schedule gives."""
    split: dict[tuple[int, int], State] = {}
    for number, group in enumerate(groups):
        for parameter in group["params"]:
            depth = depths.get(parameter, 0)
            empty = group | {"params": [], "lr_scale": rate**depth}
            split.setdefault((depth, number), empty)["params"].append(parameter)
    return [split[key] for key in sorted(split)]  # The log shows the first one's rate.
