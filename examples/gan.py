"""A small GAN for the 8 x 8 digits, as two sub-modules and a loss for each."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import softplus


def perceptron(inputs: int, width: int, outputs: int) -> list[nn.Module]:
    hidden = [
        nn.Linear(inputs, width),
        nn.LeakyReLU(0.2),
        nn.Linear(width, width),
        nn.LeakyReLU(0.2),
    ]
    return [*hidden, nn.Linear(width, outputs)]


class DigitGan(nn.Module):
    def __init__(self, noise: int = 16, width: int = 128) -> None:
        super().__init__()
        self.noise = noise
        self.generator = nn.Sequential(
            *perceptron(noise, width, 64), nn.Sigmoid(), nn.Unflatten(1, (1, 8, 8))
        )
        self.discriminator = nn.Sequential(nn.Flatten(), *perceptron(64, width, 1))

    def forward(self, like: Tensor) -> Tensor:
        """As many invented digits as `like` has real ones."""
        return self.generator(torch.randn(len(like), self.noise, device=like.device))


def discriminator_loss(model: DigitGan, batch: Sequence[Tensor]) -> dict[str, Tensor]:
    real = batch[0]
    return {
        "loss_real": softplus(-model.discriminator(real)),
        "loss_fake": softplus(model.discriminator(model(real).detach())),
        "real": real,
    }


def generator_loss(model: DigitGan, batch: Sequence[Tensor]) -> dict[str, Tensor]:
    fake = model(batch[0])
    return {"loss": softplus(-model.discriminator(fake)), "fake": fake}
