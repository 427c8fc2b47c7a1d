"""Parts of today's recipes: mixers, groups, learned losses and teachers."""

from importlib import import_module

import numpy as np
import torch
from torch import nn
from torch.nn.functional import cross_entropy, mse_loss, one_hot

from toys.faults import rank, trace
from toys.models import Net


def settings_by_name(model, optimizer):
    names = {id(p): name for name, p in model.named_parameters()}
    return {
        names.get(id(p), "other"): [float(g["lr"]), g.get("weight_decay")]
        for g in optimizer.param_groups
        for p in g["params"]
    }


def watched(model):
    """Writes down each parameter's rate and decay at each update, with no hook."""

    def note(optimizer, *_):
        if rank() == 0:
            trace("update", settings_by_name(model, optimizer))

    import_module("torch.optim.optimizer").register_optimizer_step_pre_hook(note)
    return model


def jitter(points, labels):
    shift = torch.rand((), device=points.device) + np.random.rand()
    trace("jitter", rank(), float(shift))
    return points + 0.1 * shift, labels


def jitter_mapping(batch):
    return batch | {"x": jitter(batch["x"], None)[0]}


class Mixer(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("share", torch.tensor(0.25))

    def forward(self, points, labels):
        shares = one_hot(labels, 3).float()
        return tuple(x.lerp(x.roll(1, 0), self.share) for x in (points, shares))


def scaled_groups(model):
    return [
        {"params": model.body.parameters(), "lr_scale": 0.25},
        {"params": model.head.parameters()},
    ]


def groups_scaled_already(model):
    """As OpenMMLab's layer decay makes them."""
    return [
        {"params": model.body.parameters(), "lr_scale": 0.25, "lr": 0.025},
        {"params": model.head.parameters(), "lr_scale": 1.0, "lr": 0.1},
    ]


def head_optimizer(model, lr):
    groups = [{"params": model.head.parameters(), "lr": 2 * lr}]
    return torch.optim.SGD([*groups, {"params": model.body.parameters()}], lr)


class Tempered(nn.Module):
    def __init__(self):
        super().__init__()
        self.sharpness = nn.Parameter(torch.tensor(1.0))

    def forward(self, scores, labels):
        return cross_entropy(scores * self.sharpness, labels)


class AfterEvaluation:
    """Cuts the rate as soon as it has seen a score."""

    def after_evaluate(self, runner):
        trace("evaluated", rank(), runner.epoch, runner.iter, runner.metrics)
        optimizer = runner.optimizer
        optimizer = optimizer["head"] if isinstance(optimizer, dict) else optimizer
        optimizer.param_groups[0]["lr"] /= 2


class Taught(nn.Module):
    def __init__(self):
        super().__init__()
        self.teacher, self.student = Net(noisy=True), Net()

    def forward(self, points):
        return self.student(points)


def imitate(model, batch, train_mode):
    trace("modes", [module.training for module in model.teacher.body])
    return mse_loss(model.student(batch[0]), model.teacher(batch[0]))


class Modes(Net):
    """Writes down, at each step, what trains and in which mode its layers are."""

    def forward(self, points):
        if torch.is_grad_enabled() and rank() == 0:
            norm, dropout = self.body[2], self.body[3]
            trace("modes", norm.weight.requires_grad, norm.training, dropout.training)
        return self.scores(points)


class Creeping(Net):
    """Its frozen weights change all the same, as a momentum teacher's do."""

    def forward(self, points):
        self.body[0].bias.data.mul_(0.9 if self.training else 1)
        return self.scores(points)


class Branching(Net):
    def forward(self, points):
        return self.scores(points) * (2 if points.sum() > 0 else 1)


class Restless(Net):
    """It is random in eval mode too, so no export can give the same outputs."""

    def forward(self, points):
        return self.scores(points) + torch.rand(())


def by_step(predictions, targets):
    """A score that depends on the weights alone, and stalls at times."""
    return {"wobble": float(predictions.sum().mul(100).sin())}


def twice_labelled():
    from datasets import ClassLabel, Dataset

    rows = {
        "points": torch.eye(4).tolist(),
        "coarse": [0, 0, 1, 1],
        "fine": [0, 1, 2, 2],
    }
    table = Dataset.from_dict(rows).cast_column("coarse", ClassLabel(names=["a", "b"]))
    return table.cast_column("fine", ClassLabel(names=[*"xyz"])).with_format("torch")
