"""scikit-learn's 8 x 8 handwritten digits, and a small classifier for them."""

import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import Tensor, nn
from torch.utils.data import Dataset


class Digits(Dataset[tuple[Tensor, int]]):
    """A stratified 80/20 split: 1,437 images to train on and 360 held out."""

    def __init__(self, train: bool) -> None:
        digits = load_digits()
        parts = train_test_split(
            digits.images,
            digits.target,
            test_size=0.2,
            stratify=digits.target,
            random_state=0,
        )
        images, labels = parts[0::2] if train else parts[1::2]
        self.images = torch.tensor(images, dtype=torch.float32)[:, None] / 16
        self.labels: list[int] = labels.tolist()

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        return self.images[index], self.labels[index]


class DigitNet(nn.Sequential):
    def __init__(self, width: int = 16) -> None:
        super().__init__(
            nn.Conv2d(1, width, 3, padding=1),
            nn.BatchNorm2d(width),
            nn.ReLU(),
            nn.Conv2d(width, 2 * width, 3, padding=1),
            nn.BatchNorm2d(2 * width),
            nn.ReLU(),
            nn.MaxPool2d(2),
            nn.Flatten(),
            nn.Linear(2 * width * 4 * 4, 10),
        )
