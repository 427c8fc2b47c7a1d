"""Models and hooks that show what FSDP does."""

import os
import sys
import time
from pathlib import Path

import torch
from torch import nn

from toys.faults import rank, trace, trip
from toys.models import Net


class Block(nn.Module):
    def __init__(self, width, norm):
        super().__init__()
        self.linear = nn.Linear(width, width)
        self.norm = nn.BatchNorm1d(width) if norm else nn.LayerNorm(width)
        self.dropout = nn.Dropout(0.2)
        self.register_buffer("table", torch.linspace(0.5, 1.5, width))

    def forward(self, features):
        trace("block", rank(), str(self.linear.weight.dtype))
        return self.dropout(self.norm(self.linear(features * self.table)).tanh())


class Stack(nn.Module):
    """`norm` picks BatchNorm over LayerNorm, and `tied` shares the blocks' weights."""

    def __init__(self, width=8, norm=False, tied=False):
        super().__init__()
        self.stem, self.head = nn.Linear(4, width), nn.Linear(width, 3)
        self.blocks = nn.Sequential(Block(width, norm), Block(width, norm))
        if tied:
            self.blocks[1].linear.weight = self.blocks[0].linear.weight

    def forward(self, points):
        trip("step" if torch.is_grad_enabled() else "evaluate")
        trace("input", str(points.dtype))
        return self.head(self.blocks(self.stem(points)))


class Plain(nn.Sequential):
    """Nothing in it breaks a compiled graph."""

    class Block(nn.Sequential):
        def __init__(self):
            super().__init__(nn.Linear(8, 8), nn.LayerNorm(8), nn.Tanh())

    def __init__(self):
        super().__init__(nn.Linear(4, 8), self.Block(), self.Block(), nn.Linear(8, 3))


class Particular(Stack):
    """Starts as only its constructor knows, and counts what is real when it is done."""

    def __init__(self, depth=40, derived=False, **options):
        super().__init__(**options)
        self.layers = nn.Sequential(*(nn.Linear(32, 32) for _ in range(depth)))
        self.gain = nn.Parameter(torch.full((4,), 7.0))
        for layer in self.layers:
            nn.init.trunc_normal_(layer.weight, mean=1, std=0.1)
        if derived:
            self.copy = nn.ParameterList([self.layers[0].weight.detach() * 2])
        real = sum(p.numel() for p in self.parameters() if not p.is_meta)
        trace("real", real / sum(p.numel() for p in self.parameters()))


class Overflowing(Net):
    """In the second step, one row of the head's gradient is infinite on rank 1.

    That row lies in rank 0's shard, so rank 1 sees nothing wrong after averaging.
    """

    steps = 0

    def forward(self, points):
        self.steps += 1
        if self.steps == 2 and rank() == 1:
            rows = torch.tensor([torch.inf, 1, 1])[:, None]
            self.hook = self.head.weight.register_hook(lambda grad: grad * rows)
        elif self.steps == 3 and rank() == 1:
            self.hook.remove()
        return self.scores(points)


class Footprint:
    """Traces the bytes that this rank holds of parameters and of optimizer state."""

    def after_train_iter(self, runner):
        states = [t for own in runner.optimizer.state.values() for t in own.values()]
        trace("bytes", rank(), held(runner.model.parameters()), held(states))


def idle_loss(model, batch, training):
    return {"loss": sum(p.sum() for p in model.parameters()) * 0}


def held(tensors):
    local = [t.to_local() if hasattr(t, "to_local") else t for t in tensors]
    return sum(tensor.untyped_storage().nbytes() for tensor in local)


def slow_metric(seconds):
    def score(predictions, targets):
        time.sleep(seconds)
        return {"hits": float((predictions.argmax(1) == targets).sum())}

    return score


class Stall:
    def __init__(self, seconds):
        self.seconds = seconds

    def before_train_iter(self, runner):
        if rank() == 0 and runner.iter == 1:
            time.sleep(self.seconds)


class AwaitingSignal:
    """With AWAIT_SIGNAL, a fresh run waits in its third step until it is told to stop."""

    def after_train_iter(self, runner):
        if os.getenv("AWAIT_SIGNAL") and runner.iter == 2:
            Path("waiting").touch()
            while not sys.modules["__main__"].stop.signalled:
                time.sleep(0.05)
