"""In a script for torch before 2.3, these replace the definitions of the same names."""

import sys
from typing import Any

import torch


class GradScaler(torch.cuda.amp.GradScaler):
    """Takes a device first, as that of later versions does."""

    def __init__(self, device: str, *arguments: Any, **options: Any) -> None:
        if device != "cuda":
            sys.exit('`fp16` without a GPU needs `torch: "2.3"` or later.')
        super().__init__(*arguments, **options)
