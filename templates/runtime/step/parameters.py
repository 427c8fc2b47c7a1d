"""Groups of parameters: mmcv's rules, and a rate that decays layer by layer."""

import sys

from torch import nn

from parts.base.warning import warn_once
from parts.training.freezing import NORM_LAYERS
from parts.training.layers import in_deformable_conv, is_depthwise
from runtime.core.names import State
from runtime.slots import has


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
        in_dcn = in_deformable_conv(model, owner)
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
            elif is_depthwise(module):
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
