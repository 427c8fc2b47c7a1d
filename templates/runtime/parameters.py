"""Choosing parameters by name: freezing, and mmcv's per-parameter rules."""

from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

from torch import nn
from torch.optim import Optimizer

from runtime.errors import RunError

NORM_LAYERS = (
    nn.modules.batchnorm._NormBase,  # BatchNorm and InstanceNorm
    nn.GroupNorm,
    nn.LayerNorm,
)


def matches(name: str, *patterns: str) -> bool:
    """Whether a pattern fits `name` or a module that holds it."""
    return any(fnmatchcase(name, p) or fnmatchcase(name, f"{p}.*") for p in patterns)


def freeze(model: nn.Module, patterns: Sequence[str]) -> None:
    parameters = dict(model.named_parameters(remove_duplicate=False))
    for pattern in patterns:
        names = [name for name in parameters if matches(name, pattern)]
        if not names:
            modules = ", ".join(dict(model.named_children()))
            raise RunError(
                f"freeze: {pattern!r} fits no parameter. Modules: {modules}."
            )
        for name in names:
            parameters[name].requires_grad_(False)


def keep_frozen_norms_in_eval(model: nn.Module, patterns: Sequence[str]) -> None:
    for name, module in model.named_modules():
        if isinstance(module, NORM_LAYERS) and matches(f"{name}.weight", *patterns):
            module.eval()


def parameter_groups(
    model: nn.Module,
    *,
    custom_keys: Mapping[str, Mapping[str, float]] | None = None,
    bias_lr_mult: float = 1.0,
    bias_decay_mult: float = 1.0,
    norm_decay_mult: float = 1.0,
    dwconv_decay_mult: float = 1.0,
    dcn_offset_lr_mult: float = 1.0,
    bypass_duplicate: bool = True,
) -> list[dict[str, Any]]:
    """One group for each pair of multipliers that the rules give."""
    custom_keys = custom_keys or {}
    longest_first = sorted(custom_keys, key=lambda key: (-len(key), key))
    groups: dict[tuple[float, float], list[nn.Parameter]] = {}
    seen: dict[nn.Parameter, str] = {}
    for name, parameter in model.named_parameters(remove_duplicate=bypass_duplicate):
        owner, _, own_name = name.rpartition(".")
        module = model.get_submodule(owner)
        parent = model.get_submodule(owner.rpartition(".")[0])
        in_dcn = module is not parent and "DeformConv2d" in type(parent).__name__
        is_bias = own_name == "bias" and not in_dcn
        lr_mult, decay_mult = (bias_lr_mult, bias_decay_mult) if is_bias else (1.0, 1.0)
        if keys := [key for key in longest_first if key in f"{owner}.{own_name}"]:
            lr_mult = custom_keys[keys[0]].get("lr_mult", 1.0)
            decay_mult = custom_keys[keys[0]].get("decay_mult", 1.0)
        elif isinstance(module, NORM_LAYERS):
            lr_mult, decay_mult = 1.0, norm_decay_mult
        elif in_dcn and "conv_offset" in owner:
            lr_mult = dcn_offset_lr_mult
        elif isinstance(module, nn.Conv2d) and module.groups == module.in_channels > 1:
            decay_mult = dwconv_decay_mult
        if seen.setdefault(parameter, name) != name:
            raise RunError(f"{name} is also {seen[parameter]}: see `bypass_duplicate`.")
        if parameter.requires_grad:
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
