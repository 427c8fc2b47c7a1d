"""Choosing parameters by name, and holding them still."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

from torch import nn

from parts.training.members import parameters_by_name

NORM_LAYERS = (nn.modules.batchnorm._NormBase, nn.GroupNorm, nn.LayerNorm)


def matches(name: str, *patterns: str) -> bool:
    """Whether a pattern fits `name` or a module that holds it."""
    return any(fnmatchcase(name, p) or fnmatchcase(name, f"{p}.*") for p in patterns)


def matching(model: nn.Module, patterns: Sequence[str], key: str) -> list[nn.Parameter]:
    named = parameters_by_name(model)
    for pattern in patterns:
        if not any(matches(name, pattern) for name in named):
            modules = ", ".join(dict(model.named_children()))
            sys.exit(f"{key}: {pattern!r} fits no parameter. Modules: {modules}.")
    return [parameter for name, parameter in named.items() if matches(name, *patterns)]


def freeze(model: nn.Module, patterns: Sequence[str]) -> None:
    for parameter in matching(model, patterns, "freeze"):
        parameter.requires_grad_(False)


def keep_frozen_norms_in_eval(model: nn.Module, patterns: Sequence[str]) -> None:
    for name, module in model.named_modules():
        if isinstance(module, NORM_LAYERS) and matches(f"{name}.weight", *patterns):
            module.eval()


def keep_in_eval(model: nn.Module, patterns: Sequence[str]) -> None:
    """Also a module that a pattern such as `teacher.*` takes the whole of."""
    for name, module in model.named_modules():
        if matches(name, *patterns) or matches(f"{name}.", *patterns):
            module.eval()


@dataclass
class Frozen:
    """These parameters train once the run's `counter` has reached `until`."""

    patterns: Sequence[str]
    counter: str
    until: int
    in_eval: bool = False


class Freezer:
    """Holds parameters still for a while. The optimizer has them from the start."""

    def __init__(self, model: nn.Module, rules: Sequence[Frozen]) -> None:
        self.model = model
        self.rules = rules
        self.held: list[nn.Parameter] = []
        self.hold(list(rules))

    def hold(self, active: list[Frozen]) -> None:
        for parameter in self.held:
            parameter.requires_grad_(True)
        patterns = [pattern for rule in active for pattern in rule.patterns]
        found = matching(self.model, patterns, "freeze")
        self.active = active
        self.held = [p for p in found if p.requires_grad]
        for parameter in self.held:
            parameter.requires_grad_(False)
        if not any(parameter.requires_grad for parameter in self.model.parameters()):
            sys.exit(f"freeze: {patterns} leaves no parameter to train.")

    def follow(self, epoch: int, iteration: int) -> bool:
        """Whether this has changed what trains."""
        done = {"epoch": epoch, "iteration": iteration}
        active = [rule for rule in self.rules if done[rule.counter] < rule.until]
        if has_changed := active != self.active:
            self.hold(active)
        return has_changed

    def set_modes(self) -> None:
        for rule in self.active:
            keep_frozen_norms_in_eval(self.model, rule.patterns)
            keep_in_eval(self.model, rule.patterns if rule.in_eval else [])
