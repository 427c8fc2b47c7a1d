"""Traces what a variant's own model and data do, without changing either."""

import torch
from torch.nn.modules.module import register_module_forward_pre_hook

from toys.faults import rank, trace


def spy_on_batches(module, inputs):
    if type(module).__module__.startswith("examples.shape_") and inputs:
        batch, phase = inputs[0], "train" if torch.is_grad_enabled() else "val"
        shapes = [list(image.shape) for image in batch]
        trace(phase, rank(), shapes, torch.is_autocast_enabled("cpu"))


def install():
    import os

    from examples.shapes import Shapes

    draw = Shapes.draw

    def traced_draw(dataset, index, width):
        trace(f"draw {dataset.seed}", rank(), index, dataset.noise, os.getpid())
        return draw(dataset, index, width)

    Shapes.draw = traced_draw
    torch.cuda.empty_cache = lambda: trace("empty_cache")
    register_module_forward_pre_hook(spy_on_batches)
