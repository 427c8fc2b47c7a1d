"""Ways in which a model would not train as its author means it to."""

import sys

import torch
from torch import nn

from parts.base.warning import warn_once
from parts.training.optimizers import trainable


def require_wide_parameters(model: nn.Module) -> None:
    for name, parameter in model.named_parameters():
        if parameter.requires_grad and parameter.dtype in (
            torch.float16,
            torch.bfloat16,
        ):
            sys.exit(
                f"{name} is {parameter.dtype}, in which small updates are rounded away. "
                "Build the model with `dtype` float32, or set `half_parameters: true`."
            )


class FirstSteps:
    """Looks once, after a few steps, at what training does to the model."""

    def __init__(self, model: nn.Module, sees_gradients: bool = True) -> None:
        self.model = model
        self.norms_in_eval = {
            name: module
            for name, module in model.named_modules()
            if getattr(module, "track_running_stats", False) and not module.training
        }
        self.without_gradient = {
            name: parameter.register_hook(lambda _, name=name: self.notice(name))
            for name, parameter in model.named_parameters()
            if sees_gradients and parameter.requires_grad
            if not nn.parameter.is_lazy(parameter)
        }
        self.steps = 0

    def notice(self, name: str) -> None:
        self.without_gradient.pop(name).remove()

    def count(self, is_last: bool) -> None:
        self.steps += 1
        if self.steps == 1:
            self.require_frozen_statistics()
        if self.steps == 100 or (is_last and self.steps < 100):
            self.warn_of_missing_gradients()

    def require_frozen_statistics(self) -> None:
        for name, norm in self.norms_in_eval.items():
            parent = self.model.get_submodule(name.rpartition(".")[0])
            owner = norm if list(norm.parameters()) else parent
            if norm.training and list(owner.parameters()) and not trainable(owner):
                sys.exit(
                    f"{name} was built frozen and in eval mode, but training moves its "
                    "statistics. Name it in `freeze`, or build it in train mode."
                )

    def warn_of_missing_gradients(self) -> None:
        named = dict(self.model.named_parameters())
        names = [
            n for n in self.without_gradient if n in named and named[n].requires_grad
        ]
        if names:
            warn_once(
                f"{len(names)} parameters, such as {names[0]}, have had no gradient in "
                f"{self.steps} iterations, so they do not train."
            )
