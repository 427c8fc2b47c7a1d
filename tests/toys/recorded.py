"""The small problem on which mmcv's runs were recorded."""

import json
from pathlib import Path

import torch
from torch import nn

DATA = Path(__file__).parents[1] / "data" / "mmcv"
RECORDED = json.loads((DATA / "trajectories.json").read_text())
PROBLEM = RECORDED["problem"]


def tensor(values):
    return torch.tensor(values, dtype=torch.float64)


class Regressor(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc1, self.norm, self.fc2 = (
            nn.Linear(3, 4),
            nn.BatchNorm1d(4),
            nn.Linear(4, 2),
        )
        weights = {
            name: tensor(values) for name, values in PROBLEM["initial_weights"].items()
        }
        self.double().load_state_dict(weights, strict=False)

    def forward(self, inputs):
        return self.fc2(self.norm(self.fc1(inputs).tanh()))


def pairs(split, size=None):
    inputs, targets = tensor(PROBLEM[split]["inputs"]), tensor(
        PROBLEM[split]["targets"]
    )
    return [
        (inputs[i % len(inputs)], targets[i % len(inputs)])
        for i in range(size or len(inputs))
    ]
