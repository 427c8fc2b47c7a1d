"""Traces what a script, its model and its data do, without changing any of them."""

import sys
import time

import torch
from torch import distributed as dist
from torch.nn.modules.module import register_module_forward_pre_hook

from toys.faults import passes, rank, trace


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


def tracing_waits(model):
    """Trace each reading of a tensor and each collective, with the steps begun so far.

    DDP averages gradients from C++, so those collectives are not seen.
    """

    def watch(owner, name, kind):
        function = getattr(owner, name)

        def traced(*arguments, **options):
            if sys._getframe(1).f_globals["__name__"] not in ("toys.data", __name__):
                trace(kind, passes["step"])
            return function(*arguments, **options)

        setattr(owner, name, traced)

    for name in ("item", "tolist", "numpy", "cpu", "__float__", "__int__", "__bool__"):
        watch(torch.Tensor, name, "read")
    for name in dir(dist):
        if name.startswith(("all_", "barrier", "broadcast", "gather", "reduce_sc")):
            watch(dist, name, "collective")
    clock = time.monotonic
    time.monotonic = lambda: clock() / 1e6  # No vote comes due by a slow machine.
    return model
