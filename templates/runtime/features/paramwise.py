"""mmcv's rules for groups of parameters"""

import sys

from torch import nn

from parts.base.warning import warn_once
from parts.training.freezing import NORM_LAYERS
from parts.training.layers import (
    has_a_group_for_each_channel,
    in_deformable_conv,
    is_depthwise,
    is_norm,
)
from parts.training.members import parameters_by_name
from runtime.core.names import State


def multipliers_of(model: nn.Module, name: str, rules: State) -> tuple[float, float]:
    """The factors on a parameter's learning rate and on its weight decay."""
    owner, _, kind = name.rpartition(".")
    custom = rules.get("custom_keys", {})
    for key in sorted(custom, key=lambda key: (-len(key), key)):
        if key in f"{owner}.{kind}":
            return custom[key].get("lr_mult", 1.0), custom[key].get("decay_mult", 1.0)
    module = model.get_submodule(owner)
    convention = rules.get("convention")
    in_norm = isinstance(module, NORM_LAYERS) if convention else is_norm(module)
    in_dcn = in_deformable_conv(model, owner)
    is_bias = kind == "bias" and not in_dcn
    lr_mult = rules.get("bias_lr_mult", 1.0) if is_bias and not in_norm else 1.0
    if in_dcn and "conv_offset" in owner:
        return rules.get("dcn_offset_lr_mult", 1.0), 1.0
    depthwise = has_a_group_for_each_channel if convention else is_depthwise
    fits = {"norm": in_norm, "dwconv": depthwise(module), "bias": is_bias}
    if convention == "mmengine":  # It passes over a rule that is not set.
        order = [k for k in ("norm", "bias", "dwconv") if f"{k}_decay_mult" in rules]
    else:
        order = ["norm", "dwconv", "bias"]
    first = next((rule for rule in order if fits[rule]), None)
    return lr_mult, rules.get(f"{first}_decay_mult", 1.0)


def check_rules(model: nn.Module, rules: State) -> None:
    first_names = {parameter: name for name, parameter in model.named_parameters()}
    dotted = [name if "." in name else f".{name}" for name in first_names.values()]
    for key in rules.get("custom_keys", {}):
        if not any(key in name for name in dotted):
            warn_once(f"`paramwise.custom_keys` has {key!r}, which fits no parameter.")
    if not rules.get("bypass_duplicate", True):
        for name, parameter in parameters_by_name(model).items():
            if first_names[parameter] != name:
                twin = first_names[parameter]
                sys.exit(f"{name} is also {twin}: see `bypass_duplicate`.")


def parameter_groups(
    model: nn.Module, rules: State, with_frozen: bool = False
) -> list[State]:
    """One group for each pair of multipliers. A hook may let a frozen parameter train."""
    check_rules(model, rules)
    named = [(name, p) for name, p in model.named_parameters() if p.requires_grad]
    if with_frozen:
        named += [
            (name, p) for name, p in model.named_parameters() if not p.requires_grad
        ]
    groups: dict[tuple[float, float], list[nn.Parameter]] = {}
    for name, parameter in named:
        groups.setdefault(multipliers_of(model, name, rules), []).append(parameter)
    return [
        {"params": parameters, "lr_mult": lr_mult, "decay_mult": decay_mult}
        for (lr_mult, decay_mult), parameters in groups.items()
    ]
