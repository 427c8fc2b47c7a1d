"""A tiny diffusion model of scikit-learn's digits, and a hook that logs its samples."""

from typing import Any

import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.nn.functional import mse_loss
from torch.utils.data import TensorDataset

SIDE = 8


def digits() -> TensorDataset:
    """Pixels from -1 to 1, and labels."""
    pixels, labels = load_digits(return_X_y=True)
    return TensorDataset(torch.tensor(pixels / 8 - 1).float(), torch.tensor(labels))


def signal_and_noise(times: Tensor) -> tuple[Tensor, Tensor]:
    """The weights of the image and of the noise, at times from 0 to 1."""
    angles = times * torch.pi / 2
    return angles.cos(), angles.sin()


class Denoiser(nn.Module):
    """Guesses the clean image from a noisy one, its time and its label."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.start = nn.Linear(SIDE * SIDE + 1, width)
        self.label = nn.Embedding(10, width)
        self.rest = nn.Sequential(
            nn.SiLU(), nn.Linear(width, width), nn.SiLU(), nn.Linear(width, SIDE * SIDE)
        )

    def denoise(self, noisy: Tensor, times: Tensor, labels: Tensor) -> Tensor:
        return self.rest(self.start(torch.cat([noisy, times], 1)) + self.label(labels))

    def forward(self, images: Tensor, labels: Tensor) -> dict[str, Tensor]:
        times = torch.rand_like(images[:, :1])
        signal, noise = signal_and_noise(times)
        noisy = signal * images + noise * torch.randn_like(images)
        return {"loss": mse_loss(self.denoise(noisy, times, labels), images)}

    @torch.no_grad()
    def sample(self, noisy: Tensor, labels: Tensor, steps: int = 20) -> Tensor:
        for step in range(steps, 0, -1):
            times = torch.full_like(noisy[:, :1], step / steps)
            clean = self.denoise(noisy, times, labels).clamp(-1, 1)
            signal, noise = signal_and_noise(times)
            next_signal, next_noise = signal_and_noise(times - 1 / steps)
            noisy = next_signal * clean + next_noise * (noisy - signal * clean) / noise
        return noisy


class LogSamples:
    """After each epoch, ten of each digit from the averaged weights and the same noise."""

    def after_train_epoch(self, runner: Any) -> None:
        device = next(runner.model.parameters()).device
        noise = torch.randn(
            100, SIDE * SIDE, generator=torch.Generator().manual_seed(0)
        )
        labels = torch.arange(100, device=device) % 10
        with runner.averaged():
            samples = runner.model.sample(noise.to(device), labels)
        runner.log_image("samples", (samples.view(-1, 1, SIDE, SIDE) + 1) / 2)
        runner.log(variety=samples.view(10, 10, -1).std(0).mean())
