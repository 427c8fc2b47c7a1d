import torch
from torch import nn
from torch.nn.functional import cross_entropy, softplus

from toys.faults import rank, trace, trip


class Net(nn.Module):
    """A classifier. `noisy` adds BatchNorm and dropout, and `spare` an unused layer."""

    def __init__(
        self, noisy=False, double=False, classes=3, width=8, spare=False, own_seed=False
    ):
        super().__init__()
        if own_seed:
            torch.manual_seed(rank())
        layers = [nn.BatchNorm1d(width), nn.Dropout(0.2)] if noisy else []
        self.body = nn.Sequential(nn.Linear(4, width), nn.Tanh(), *layers)
        self.head = nn.Linear(width, classes)
        self.spare = nn.Linear(4, classes) if spare else None
        self.to(torch.float64 if double else torch.float32)

    def scores(self, points):
        is_training = torch.is_grad_enabled()
        poisoned = trip("step" if is_training else "evaluate")
        scores = self.head(self.body(points))
        trace(
            "step" if is_training else "evaluate",
            rank(),
            points.shape[0],
            str(scores.dtype),
        )
        return scores * torch.nan if poisoned else scores

    def forward(self, points):
        return self.scores(points)


class Moody(Net):
    """Uses its spare layer in some steps only."""

    def forward(self, points):
        return self.scores(points) + (self.spare(points) if torch.rand(()) < 0.3 else 0)


def named_losses(model, points, labels):
    scores = model.scores(points)
    return {
        "loss_class": cross_entropy(scores, labels, reduction="none"),
        "loss_size": [0.01 * scores.square(), 0.01 * scores.abs().mean()],
        "acc": (scores.argmax(1) == labels).float().mean(),
        "scores": scores,
    }


class LossNet(Net):
    def forward(self, points, labels):
        return named_losses(self, points, labels)


class KeyedNet(Net):
    def forward(self, points):
        return {"logits": self.scores(points)}


def process(model, batch, train_mode):
    trace("process", train_mode)
    loss = cross_entropy(model.scores(batch[0]), batch[1])
    return {
        "loss": loss,
        "log_vars": {"loss": loss.item(), "extra": 2.0},
        "num_samples": len(batch[1]),
    }


def make_process(scale):
    trace("make_process")
    return lambda model, batch, _: scale * cross_entropy(
        model.scores(batch[0]), batch[1]
    )


class StepNet(Net):
    def train_step(self, batch, optimizer):
        assert isinstance(optimizer, torch.optim.Optimizer)
        return process(self, batch, True)

    def val_step(self, batch, optimizer):
        return process(self, batch, False)


class Pair(Net):
    """`body` makes features, and `head` judges them, as a GAN's two halves do."""

    def train_step(self, batch, optimizers):
        values = {}
        for name, compute in (("head", head_loss), ("body", body_loss)):
            optimizers[name].zero_grad()
            loss = compute(self, batch)
            loss.backward()
            nn.utils.clip_grad_norm_(self.get_submodule(name).parameters(), 0.5)
            optimizers[name].step()
            values[f"loss_{name}"] = loss.item()
        return {"log_vars": values, "num_samples": len(batch[1])}

    def val_step(self, batch, optimizers):
        return {"log_vars": {"loss": head_loss(self, batch).item()}}


def head_loss(model, batch):
    return cross_entropy(model.scores(batch[0]), batch[1])


def body_loss(model, batch):
    return softplus(model.head(model.body(batch[0]))).mean()


def halving(iteration, max_iters):
    return 0.5 ** (iteration / max_iters)


def two_groups(model):
    return [
        {"params": model.head.parameters(), "lr": 0.0},
        {"params": model.body.parameters()},
    ]


def predict_scores(model, batch):
    return model.scores(batch[0]), batch[1]


class Matrix(nn.Module):
    """One two-dimensional parameter, which every optimizer of torch can train."""

    def __init__(self, sparse=False):
        super().__init__()
        self.table = nn.Embedding(4, 3, sparse=sparse)

    def forward(self, points):
        return points @ self.table(torch.arange(4))


class DeformConv2dPack(nn.Conv2d):
    def __init__(self):
        super().__init__(2, 2, 1)
        self.conv_offset = nn.Conv2d(2, 2, 1)


class Layers(Net):
    def __init__(self):
        super().__init__(noisy=True)
        self.depthwise, self.grey = nn.Conv2d(2, 2, 1, groups=2), nn.Conv2d(1, 2, 1)
        self.dcn, self.tied = DeformConv2dPack(), self.head


class Painter(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 3, 3, padding=1)

    def forward(self, images):
        flags = (
            torch.are_deterministic_algorithms_enabled(),
            torch.backends.cudnn.benchmark,
            torch.backends.cuda.matmul.allow_tf32,
        )
        trace(
            "paint",
            self.conv.weight.is_contiguous(memory_format=torch.channels_last),
            *flags,
        )
        return self.conv(images)


class Compiled(Net):
    def forward(self, points):
        return self.head(self.body(points)) + (
            0 if torch.compiler.is_compiling() else torch.nan
        )


class Aging(Net):
    def set_epoch(self, epoch):
        trace("model epoch", epoch)


def process_by_rank(model, batch, train_mode):
    return {"loss": head_loss(model, batch), "log_vars": {f"only_on_{rank()}": rank()}}


def finite_loss_of_nan_gradient(model, batch, train_mode):
    return head_loss(model, batch) + (0 * model.head.bias).sqrt().sum()


class CountingLoss(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("counts", torch.ones(3))

    def forward(self, scores, labels):
        self.counts += labels.bincount(minlength=3)
        return cross_entropy(scores, labels, 1 / self.counts)


class CountingSgd(torch.optim.SGD):
    def zero_grad(self):
        trace("zero_grad")
        super().zero_grad()
