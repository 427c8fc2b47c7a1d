"""Short names that most parts use."""

from typing import Any, TypeVar

import torch

CPU = torch.device("cpu")
T = TypeVar("T")
State = dict[str, Any]
Losses = dict[str, Any]
