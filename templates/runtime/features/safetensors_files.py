"""Weights in safetensors' format"""

import sys
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import load_file

from runtime.core.names import State


def read_safetensors(path: str) -> State:
    try:
        return load_file(Path(path).expanduser())
    except (OSError, SafetensorError) as error:
        sys.exit(f"Cannot read {path}: {error}")
