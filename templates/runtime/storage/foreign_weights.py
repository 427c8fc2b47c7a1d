"""Opening files that other tools wrote: checkpoints with objects in them, and safetensors."""

import sys
from collections import OrderedDict
from contextlib import suppress
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load_file
from torch.serialization import get_unsafe_globals_in_checkpoint, safe_globals

from runtime.core.names import State
from runtime.storage.checkpoints import read_checkpoint


class Ignored:
    """Stands in for an object beside the weights, such as a run's arguments."""

    def __init__(self, *_: Any) -> None:
        pass

    def __setstate__(self, _: Any) -> None:
        pass


class IgnoredConfig:
    """Stands in for a kind of dict, such as mmcv's ConfigDict."""

    def __new__(cls, *_: Any) -> Any:
        return OrderedDict()


def read_foreign_checkpoint(path: str | Path) -> State:
    """Also opens files that hold other objects, and runs nothing stored in them."""
    names = ["argparse.Namespace", "mmcv.utils.config.ConfigDict"]
    names += ["numpy.dtype", "numpy.ndarray"]
    for package in ("numpy.core", "numpy._core"):
        names += [f"{package}.multiarray.scalar", f"{package}.multiarray._reconstruct"]
    with suppress(Exception):  # Only a file of torch 1.6 or later tells what it holds.
        names += get_unsafe_globals_in_checkpoint(Path(path).expanduser())
    stand_ins: list[Any] = [
        (IgnoredConfig if name.lower().endswith("dict") else Ignored, name)
        for name in names
    ]
    with suppress(SystemExit), safe_globals(stand_ins):
        return read_checkpoint(path)
    return read_checkpoint(path)  # Its refusal names the object.


def read_safetensors(path: str | Path) -> State:
    if Path(path).suffix != ".safetensors":
        return read_foreign_checkpoint(path)
    try:
        return load_file(Path(path).expanduser())
    except (OSError, SafetensorError) as error:
        sys.exit(f"Cannot read {path}: {error}")
