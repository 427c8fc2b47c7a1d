"""Small models for `examples.shapes`, in the styles of the projects built on mmcv."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, l1_loss, softplus
from torch.optim import Optimizer


class Classifier(nn.Module):
    """For images, or with `video` for clips."""

    def __init__(self, video: bool = False) -> None:
        super().__init__()
        self.conv = nn.Conv3d(3, 8, 3) if video else nn.Conv2d(3, 8, 3)
        self.norm = nn.BatchNorm3d(8) if video else nn.BatchNorm2d(8)
        self.head = nn.Linear(8, 3)

    def forward(self, images: Tensor) -> Tensor:
        features = self.norm(self.conv(images)).relu().flatten(2).mean(2)
        scores: Tensor = self.head(features)
        return scores


class Fusion(Classifier):
    """Has a branch for a sensor that the data lacks, so it gets no gradient."""

    def __init__(self) -> None:
        super().__init__()
        self.lidar = nn.Linear(3, 8)


def batch_processor(model: nn.Module, batch: Any, train_mode: bool) -> dict[str, Any]:
    images, labels = batch
    scores = model(images)
    loss = cross_entropy(scores, labels)
    accuracy = (scores.argmax(1) == labels).float().mean()
    log_vars = {"loss": loss.item(), "acc": accuracy.item()}
    return {"loss": loss, "log_vars": log_vars, "num_samples": len(labels)}


class Restorer(nn.Module):
    """A generator and a discriminator. It steps its own optimizers, as MgeEditing's."""

    def __init__(self) -> None:
        super().__init__()
        self.generator = nn.Sequential(
            nn.Conv2d(3, 16, 3, padding=1), nn.ReLU(), nn.Conv2d(16, 3, 3, padding=1)
        )
        self.discriminator = nn.Sequential(
            nn.Conv2d(3, 8, 3, stride=2), nn.LeakyReLU(0.2), nn.Conv2d(8, 1, 3)
        )

    def forward(self, blurred: Tensor) -> Tensor:
        detail: Tensor = self.generator(blurred)
        return blurred + detail

    def train_step(
        self, batch: Any, optimizers: dict[str, Optimizer]
    ) -> dict[str, Any]:
        blurred, sharp = batch
        output = self(blurred)
        real = self.discriminator(sharp)
        fake = self.discriminator(output.detach())
        loss_d = (softplus(-real) + softplus(fake)).mean()
        descend(optimizers["discriminator"], loss_d)
        fooled = softplus(-self.discriminator(output)).mean()
        loss_g = l1_loss(output, sharp) + 0.01 * fooled
        descend(optimizers["generator"], loss_g)
        return {
            "log_vars": {"loss_g": loss_g.item(), "loss_d": loss_d.item()},
            "num_samples": len(sharp),
            "results": {"blurred": blurred, "output": output, "sharp": sharp},
        }


def descend(optimizer: Optimizer, loss: Tensor) -> None:
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


class WeightNorm:
    """A custom hook in mmcv's style: logs the size of the weights after each epoch."""

    def after_train_epoch(self, runner: Any) -> None:
        with torch.no_grad():
            norm = nn.utils.get_total_norm(runner.model.parameters())
        runner.logger.info(f"Weight norm after epoch {runner.epoch + 1}: {norm:.4f}")
