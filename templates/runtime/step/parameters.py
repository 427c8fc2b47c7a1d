"""Choosing parameters by name: freezing, and mmcv's per-parameter rules."""

import sys
from collections.abc import Sequence
from fnmatch import fnmatchcase

from torch import nn
from torch.optim import Optimizer

from runtime.core.names import State, warn_once
from runtime.slots import has

NORM_LAYERS = (nn.modules.batchnorm._NormBase, nn.GroupNorm, nn.LayerNorm)


def matches(name: str, *patterns: str) -> bool:
    """Whether a pattern fits `name` or a module that holds it."""
    return any(fnmatchcase(name, p) or fnmatchcase(name, f"{p}.*") for p in patterns)


def freeze(model: nn.Module, patterns: Sequence[str]) -> None:
    parameters = dict(model.named_parameters(remove_duplicate=False))
    for pattern in patterns:
        names = [name for name in parameters if matches(name, pattern)]
        if not names:
            modules = ", ".join(dict(model.named_children()))
            sys.exit(f"freeze: {pattern!r} fits no parameter. Modules: {modules}.")
        for name in names:
            parameters[name].requires_grad_(False)


def keep_frozen_norms_in_eval(model: nn.Module, patterns: Sequence[str]) -> None:
    for name, module in model.named_modules():
        if isinstance(module, NORM_LAYERS) and matches(f"{name}.weight", *patterns):
            module.eval()


def parameter_groups(model: nn.Module, rules: State) -> list[State]:
    """One group for each pair of multipliers that the rules give."""
    groups: dict[tuple[float, float], list[nn.Parameter]] = {}
    if has.may_unfreeze:
        frozen = []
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
    for name, parameter in (
        model.named_parameters(remove_duplicate=rules.get("bypass_duplicate", True))
        if has.bypass_duplicate
        else model.named_parameters()
    ):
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
        if parameter.requires_grad:
            groups.setdefault((lr_mult, decay_mult), []).append(parameter)
        if has.may_unfreeze:
            if not parameter.requires_grad:
                frozen.append(((lr_mult, decay_mult), parameter))
    if has.may_unfreeze:
        for multipliers, parameter in frozen:  # They may train later.
            groups.setdefault(multipliers, []).append(parameter)
    return [
        {"params": parameters, "lr_mult": lr_mult, "decay_mult": decay_mult}
        for (lr_mult, decay_mult), parameters in groups.items()
    ]


def apply_multipliers(optimizer: Optimizer) -> None:
    for group in optimizer.param_groups:
        group["lr"] *= group.pop("lr_mult")
        if (decay_mult := group.pop("decay_mult")) != 1 and "weight_decay" in group:
            group["weight_decay"] *= decay_mult
