"""In a script for torch before 2.4, these replace the definitions of the same names."""

import pickle
import re
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch

from parts.files.unpickling import stand_in

PLAIN_NAMES = (
    r"collections\.(OrderedDict|Counter)|_codecs\.encode"
    r"|(builtins|__builtin__)\.(set|complex|bytearray)"
    r"|torch\.(Size|device|Tensor|\w+Storage|nn\.parameter\.Parameter)"
    r"|torch\.(serialization\._get_layout|_tensor\._rebuild_from_type_v2)"
    r"|torch\._utils\._rebuild_(tensor(_v\d)?|parameter(_with_state)?|sparse_tensor)"
    r"|torch\.(_utils\._rebuild_qtensor|per_(tensor|channel)_affine)"
    r"|torch\.storage\.UntypedStorage"
)


def load_plain(path: Any, device: Any, other_class: Callable[[str], Any]) -> Any:
    """Calls nothing that the file names, but for what makes tensors and containers."""

    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            is_dtype = module == "torch" and isinstance(
                vars(torch).get(name), torch.dtype
            )
            if is_dtype or re.fullmatch(PLAIN_NAMES, f"{module}.{name}"):
                return super().find_class(module, name)
            return other_class(f"{module}.{name}")

    def load(file: Any, **options: Any) -> Any:
        return Unpickler(file, **options).load()

    module = SimpleNamespace(__name__="pickle", Unpickler=Unpickler, load=load)
    reader = torch.serialization  # In 1.13, `torch.load` ignores its `pickle_module`.
    with reader._open_file_like(path, "rb") as file:
        if not reader._is_zipfile(file):
            return reader._legacy_load(file, device, module, encoding="utf-8")
        with reader._open_zipfile_reader(file) as archive:
            return reader._load(archive, device, module, encoding="utf-8")


def refuse_class(name: str) -> Any:
    raise pickle.UnpicklingError(f"Unsupported global: GLOBAL {name}")


def load_safely(file: Any, device: Any = "cpu", mmap: bool = False) -> Any:
    """This torch's `weights_only` refuses too much, and it cannot map a file."""
    return load_plain(file, device, refuse_class)


def load_beside_objects(file: Any, mmap: bool = False) -> Any:
    return load_plain(file, "cpu", stand_in)


def autocast_in_bfloat16() -> None:
    torch.set_autocast_gpu_dtype(torch.bfloat16)
