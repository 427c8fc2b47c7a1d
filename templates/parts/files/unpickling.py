"""Reading checkpoints without running what they name."""

import pickle
import re
from collections import OrderedDict
from typing import Any

import torch
from torch.serialization import add_safe_globals, clear_safe_globals, get_safe_globals


def load_safely(file: Any, device: Any = "cpu", mmap: bool = False) -> Any:
    return torch.load(file, device, weights_only=True, mmap=mmap)


def refused_name(error: BaseException) -> str:
    """The class or function that a safe load would not call."""
    found = re.search(r"GLOBAL (\S+)", str(error))
    return found[1] if found else ""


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


def stand_in(path: str) -> type:
    module, _, name = path.rpartition(".")
    base = IgnoredConfig if name.lower().endswith("dict") else Ignored
    return type(name, (base,), {"__module__": module or "builtins"})


def load_beside_objects(file: Any, mmap: bool = False) -> Any:
    """Each class that a safe load refuses gets a harmless stand-in, one per attempt."""
    allowed = list(get_safe_globals())
    replaced = set()
    try:
        while True:
            try:
                content = load_safely(file, mmap=mmap)
                if not isinstance(content, Ignored):
                    return content
                break  # The file is one object, such as a whole model.
            except pickle.UnpicklingError as error:
                name = refused_name(error)
                if not name or name in replaced:
                    break
                replaced.add(name)
                add_safe_globals([stand_in(name)])
    finally:
        clear_safe_globals()
        add_safe_globals(allowed)
    return load_safely(file)  # Its refusal names the first object.
