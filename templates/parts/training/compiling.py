"""`torch.compile` for a model whose sub-modules are called directly."""

from typing import Any

from torch import nn


def compile_with_children(model: nn.Module, **options: Any) -> None:
    """`model.compile()` covers `model(...)`, and nothing that passes it by."""
    model.compile(**options)
    for child in model.children():
        if (
            type(child).forward is nn.Module.forward
        ):  # a container, such as a ModuleDict
            compile_with_children(child, **options)
        else:
            child.compile(**options)
