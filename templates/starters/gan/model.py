"""A small GAN, the loss of each half, and a metric."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import softplus


def layers(inputs: int, width: int, outputs: int) -> nn.Module:
    return nn.Sequential(
        nn.Linear(inputs, width),
        nn.LeakyReLU(0.2),
        nn.Linear(width, width),
        nn.LeakyReLU(0.2),
        nn.Linear(width, outputs),
    )


class Gan(nn.Module):
    def __init__(self, latent: int, width: int, side: int = 8) -> None:
        super().__init__()
        self.latent = latent
        self.generator = nn.Sequential(
            layers(latent, width, side * side), nn.Unflatten(1, (1, side, side))
        )
        self.discriminator = nn.Sequential(nn.Flatten(), layers(side * side, width, 1))

    def forward(self, real: Tensor) -> Tensor:
        """As many new images as `real` holds."""
        return self.generator(torch.randn(len(real), self.latent, device=real.device))


def discriminator_loss(model: Gan, real: Tensor) -> Tensor:
    judge = model.discriminator
    fake = model(real).detach()
    return softplus(-judge(real)).mean() + softplus(judge(fake)).mean()


def generator_loss(model: Gan, real: Tensor) -> Tensor:
    return softplus(-model.discriminator(model(real))).mean()


def sample(model: Gan, real: Tensor) -> tuple[Tensor, Tensor]:
    return model(real), real


def nearest_distances(
    fakes: Sequence[Tensor], reals: Sequence[Tensor]
) -> dict[str, float]:
    """Do the fakes look real, and does each real image have a fake like it?"""
    fake, real = (torch.stack(list(images)).flatten(1) for images in (fakes, reals))
    distances = torch.cdist(fake, real)
    return {
        "fake_to_real": distances.amin(dim=1).mean().item(),
        "real_to_fake": distances.amin(dim=0).mean().item(),
    }
