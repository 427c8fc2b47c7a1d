"""Models, hooks and data that plain PyTorch takes, and that are easy to get wrong."""

import os

import torch
from torch import nn
from torch.nn.functional import cross_entropy, one_hot
from torch.utils.data import default_collate

from toys.data import Points
from toys.faults import rank, trace, trip
from toys.models import Net


class Thawing:
    """Lets a module train from iteration `at` on."""

    def __init__(self, at, module="body"):
        self.at, self.module = at, module

    def before_train_iter(self, runner):
        runner.model.get_submodule(self.module).requires_grad_(runner.iter >= self.at)

    def after_run(self, runner):
        if self.module == "body":
            trace("body", rank(), runner.model.body[0].weight.tolist())


class Lazy(Net):
    def __init__(self):
        super().__init__()
        self.head = nn.LazyLinear(3)


class Growing(Net):
    """Its table grows for the large batches of an evaluation."""

    def __init__(self):
        super().__init__()
        self.register_buffer("table", torch.zeros(4))

    def forward(self, points):
        if len(points) > len(self.table):
            self.table = torch.zeros(len(points))
        return self.scores(points) + self.table[: len(points), None]


class Observing(Net):
    """As a quantizer's observer does, it learns the range of its inputs in any mode."""

    def __init__(self):
        super().__init__()
        self.register_buffer("peak", torch.ones(()))

    def forward(self, points):
        self.peak.lerp_(points.abs().max(), 0.5)
        return self.scores(points / self.peak.clone())


class Sharing(Net):
    """One BatchNorm under two names."""

    def __init__(self):
        super().__init__(noisy=True)
        self.twin = self.body[2]


class Linked(Net):
    def __init__(self):
        super().__init__()
        self.register_buffer("links", torch.eye(3).to_sparse())


class Sparse(nn.Embedding):
    def __init__(self):
        super().__init__(2, 3, sparse=True)

    def forward(self, points):
        trip("step" if torch.is_grad_enabled() else "evaluate")
        return super().forward((points[:, 0] > 0).long())


class Rounded(Net):
    def __init__(self):
        super().__init__()
        self.bfloat16()

    def forward(self, points):
        return self.scores(points.bfloat16()).float()


class Convolving(nn.Conv2d):
    def __init__(self):
        super().__init__(3, 3, 3, padding=1)

    def forward(self, images):
        trip("step")
        return super().forward(images)


class Terms(Net):
    def __init__(self, nested):
        super().__init__()
        self.nested = nested

    def forward(self, points, labels):
        loss = cross_entropy(self.scores(points), labels)
        if self.nested:
            return {"loss": loss, "loss_dict": {"loss_half": loss / 2}}
        return {"class_loss": loss, "KL_Loss": 2 * loss}


def with_holes(hole, every):
    """Runs of `every` samples are, in turn, as they were and `unreadable` or `ignored`."""
    samples = list(Points(size=14, seed=1))
    return [
        (
            (None if hole == "unreadable" else (sample[0], -100))
            if index // every % 2
            else sample
        )
        for index, sample in enumerate(samples)
    ]


def without_holes(every):
    return [sample for sample in with_holes("unreadable", every) if sample]


def readable(samples):
    return default_collate([sample for sample in samples if sample is not None])


def mixing(samples):
    points, labels = default_collate(samples)
    shares = one_hot(labels, 3).float()
    return 0.7 * points + 0.3 * points.roll(1, 0), 0.7 * shares + 0.3 * shares.roll(
        1, 0
    )


class Setting:
    def __init__(self, value):
        self.value = value

    def before_run(self, runner):
        trace("setting", self.value)


class LearningLoss(nn.CrossEntropyLoss):
    def __init__(self):
        super().__init__()
        self.temperature = nn.Parameter(torch.ones(()))


class ZeroedLazyLinear(nn.LazyLinear):
    def reset_parameters(self):
        if self.in_features and not self.has_uninitialized_params():
            nn.init.zeros_(self.weight)
            nn.init.zeros_(self.bias)


class Composed(nn.Module):
    """Any mix of the kinds of state that `state_dict` carries."""

    PARTS = ("lazy", "sparse", "tied", "norm", "counter", "extra", "frozen", "double")

    def __init__(self, parts):
        super().__init__()
        torch.manual_seed(0)
        self.parts, self.calls = parts, 0
        self.first, self.second = nn.Linear(4, 4), nn.Linear(4, 4)
        self.head = ZeroedLazyLinear(3) if "lazy" in parts else nn.Linear(4, 3)
        self.table = nn.Embedding(2, 4, sparse="sparse" in parts)
        self.norm = self.twin = nn.BatchNorm1d(4) if "norm" in parts else nn.Identity()
        self.register_buffer("count", torch.zeros((), dtype=torch.long))
        if "tied" in parts:
            self.second.weight = self.first.weight
        if "frozen" in parts:
            self.second.bias.requires_grad_(False)
        if "double" in parts:
            self.table.double()

    def get_extra_state(self):
        return {"calls": self.calls}

    def set_extra_state(self, state):
        self.calls = state["calls"]

    def forward(self, points):
        trip("step" if self.training else "evaluate")
        self.count += self.training and "counter" in self.parts
        self.calls += self.training and "extra" in self.parts
        hidden = self.first(points) + self.table((points[:, 0] > 0).long()).float()
        hidden = self.second(self.norm(hidden).tanh())
        return self.head(hidden * (1 + 0.01 * (self.count + self.calls)))


class HoldsRetinaNet(nn.Identity):
    """Has a part of the detector whose first class score stands for the background."""

    def __init__(self):
        from torchvision.models.detection.retinanet import RetinaNetHead

        super().__init__()
        self.head = RetinaNetHead.__new__(RetinaNetHead)
        nn.Module.__init__(self.head)  # without weights


def poisoned_points(index):
    points = Points()
    points.points[index] = torch.nan
    return points


def named_points():
    points = Points()
    points.classes = os.environ["CLASSES"].split()
    return points


def gated(token, pad):
    """As a model that a hub gives out against a credential."""
    assert token and pad
    return Net()
