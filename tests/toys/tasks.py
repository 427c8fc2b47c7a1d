"""Models, losses and datasets for the tasks beside classification."""

import random

import torch
from torch import nn
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import Dataset

from toys.faults import trace


class Colours(nn.Module):
    """Scores an image by its mean colour."""

    def __init__(self, outputs, flat=False):
        super().__init__()
        self.linear, self.flat = nn.Linear(3, outputs), flat

    def forward(self, images):
        scores = self.linear(4 * images.mean((2, 3)) - 2)
        return scores.squeeze(1) if self.flat else scores


class Block(nn.Sequential):
    """All that a second forward pass could get wrong: statistics, vectors and noise."""

    def __init__(self, width):
        super().__init__(
            nn.utils.parametrizations.spectral_norm(nn.Conv2d(width, width, 1)),
            nn.BatchNorm2d(width),
            nn.Dropout(0.1),
            nn.Tanh(),
        )

    def forward(self, features):
        trace("block", int(self.training))
        return features + super().forward(features)


def painter(outputs):
    return nn.Sequential(nn.Conv2d(3, 4, 1), Block(4), nn.Conv2d(4, outputs, 1))


def two_terms(logits, masks):
    logits = logits.squeeze(1)
    entropy = binary_cross_entropy_with_logits(logits, masks.float())
    return {"entropy": entropy, "size": (logits.sigmoid() - masks).square().mean()}


class Texts(Dataset):
    def __init__(self, size=14, seed=0):
        draw = random.Random(seed)
        lengths = [draw.randint(2, 9) for _ in range(size)]
        self.texts = [[draw.randrange(1, 7) for _ in range(n)] for n in lengths]

    def __len__(self):
        return len(self.texts)

    def __getitem__(self, index):
        return torch.tensor(self.texts[index])


def padded(texts):
    labels = pad_sequence(texts, batch_first=True, padding_value=-100)
    mask = (labels != -100).long()
    return {"input_ids": labels.clamp(min=0), "attention_mask": mask, "labels": labels}


def tiny_gpt():
    from transformers import GPT2Config, GPT2LMHeadModel

    sizes = {"vocab_size": 7, "n_embd": 8, "n_layer": 2, "n_head": 2, "n_positions": 16}
    return GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))


def next_token_loss(logits, labels):
    return cross_entropy(logits[:, :-1].transpose(1, 2), labels[:, 1:])


class Bigram(nn.Embedding):
    def __init__(self):
        super().__init__(7, 7)

    def forward(self, input_ids, attention_mask, labels):
        logits = super().forward((input_ids + attention_mask) % 3)
        return {"loss": cross_entropy(logits.transpose(1, 2), labels), "logits": logits}


class Patients(Dataset):
    """Lists its files in the order that `listing` draws, as a file system might."""

    def __init__(self, size=30, listing=0, noise=0.0):
        numbers = list(range(size))
        (random if listing is None else random.Random(listing)).shuffle(numbers)
        self.files = [f"scans/p{n // 3:03}_{n:04}.png" for n in numbers]
        self.numbers, self.noise = numbers, noise
        self.patient = [n // 3 for n in numbers]
        self.targets = [int(n % 5 == 0) for n in numbers]

    def __len__(self):
        return len(self.files)

    def __getitem__(self, index):
        number = self.numbers[index]
        trace("sample", number, self.noise)
        point = torch.randn(4, generator=torch.Generator().manual_seed(number))
        return point + self.noise * torch.randn(4), self.targets[index]


def next_letters(size=12):
    letters = torch.arange(3 * size).reshape(size, 3) % 7
    return torch.utils.data.TensorDataset(letters, (letters + 1) % 7)
