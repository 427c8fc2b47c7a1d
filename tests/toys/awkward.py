"""Models, hooks and data that plain PyTorch takes, and that are easy to get wrong."""

import torch
from torch import nn
from torch.nn.functional import cross_entropy, one_hot
from torch.utils.data import default_collate

from toys.data import Points
from toys.faults import rank, trace, trip
from toys.models import Net


class Thawing:
    """Lets the body train from iteration `at` on."""

    def __init__(self, at):
        self.at = at

    def before_train_iter(self, runner):
        runner.model.body.requires_grad_(runner.iter >= self.at)

    def after_run(self, runner):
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
