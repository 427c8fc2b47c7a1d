"""Reading checkpoints where torch's `weights_only` is not up to it."""

import pickle
import re
from collections import OrderedDict
from types import SimpleNamespace
from typing import Any

import torch

PLAIN_NAMES = (
    r"collections\.(OrderedDict|Counter)|_codecs\.encode"
    r"|(builtins|__builtin__)\.(set|complex|bytearray)"
    r"|torch\.(Size|device|Tensor|\w+Storage|nn\.parameter\.Parameter)"
    r"|torch\.(serialization\._get_layout|_tensor\._rebuild_from_type_v2)"
    r"|torch\._utils\._rebuild_(tensor(_v\d)?|parameter|sparse_tensor)"
)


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


def refused_name(error: BaseException) -> str:
    """The class or function that a safe load would not call."""
    found = re.search(r"GLOBAL (\S+)", str(error))
    return found[1] if found else ""


def load_plain(path: Any, passes_over_objects: bool = False, to: Any = "cpu") -> Any:
    """Calls nothing that the file names, but for what makes tensors and containers."""

    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            is_dtype = module == "torch" and isinstance(
                vars(torch).get(name), torch.dtype
            )
            if is_dtype or re.fullmatch(PLAIN_NAMES, f"{module}.{name}"):
                return super().find_class(module, name)
            if passes_over_objects:
                return stand_in(f"{module}.{name}")
            raise pickle.UnpicklingError(f"Unsupported global: GLOBAL {module}.{name}")

    def load(file: Any, **options: Any) -> Any:
        return Unpickler(file, **options).load()

    module = SimpleNamespace(__name__="pickle", Unpickler=Unpickler, load=load)
    reader = torch.serialization  # In 1.13, `torch.load` ignores its `pickle_module`.
    with reader._open_file_like(path, "rb") as file:
        if not reader._is_zipfile(file):
            return reader._legacy_load(file, to, module, encoding="utf-8")
        with reader._open_zipfile_reader(file) as archive:
            return reader._load(archive, to, module, encoding="utf-8")
