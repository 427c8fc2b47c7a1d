"""Models for pictures whose answers a test knows beforehand."""

import json
from pathlib import Path

import torch
from torch import nn

from toys.faults import trip


class MeanColour(nn.Linear):
    def __init__(self):
        super().__init__(3, 3)

    def forward(self, images):
        trip("step" if self.training else "evaluate")
        return super().forward(4 * images.mean((2, 3)))


def listed(model, batch):
    """The boxes, labels and scores that found.json has for each image."""
    found = json.loads(Path("found.json").read_text())
    rows = [found[target["image_id"]] for target in batch[1]]
    return [
        {
            key: torch.tensor([row[place] for row in own])
            for place, key in enumerate(["boxes", "labels", "scores"])
        }
        for own in rows
    ], batch[1]
