"""Opening files that other tools wrote: mmcv's checkpoints and safetensors."""

import sys
from collections import OrderedDict
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load_file
from torch.serialization import safe_globals

from runtime.core.names import State
from runtime.storage.checkpoints import read_checkpoint


class Ignored:
    """Stands in for a NumPy value in mmcv's metadata."""

    def __init__(self, *_: Any) -> None:
        pass

    def __setstate__(self, _: Any) -> None:
        pass


class IgnoredConfig:
    """Stands in for mmcv's ConfigDict."""

    def __new__(cls, *_: Any) -> Any:
        return OrderedDict()


def read_foreign_checkpoint(path: str | Path) -> State:
    """Also opens files with mmcv's extra metadata, and runs nothing stored in them."""
    names = ["numpy.dtype", "numpy.ndarray"]
    for package in ("numpy.core", "numpy._core"):
        names += [f"{package}.multiarray.scalar", f"{package}.multiarray._reconstruct"]
    stand_ins: list[Any] = [(Ignored, name) for name in names]
    with safe_globals([*stand_ins, (IgnoredConfig, "mmcv.utils.config.ConfigDict")]):
        return read_checkpoint(path)


def read_safetensors(path: str | Path) -> State:
    if Path(path).suffix != ".safetensors":
        return read_checkpoint(path)
    try:
        return load_file(Path(path).expanduser())
    except (OSError, SafetensorError) as error:
        sys.exit(f"Cannot read {path}: {error}")
