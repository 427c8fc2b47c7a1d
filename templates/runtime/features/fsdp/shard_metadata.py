"""Reading the index of a folder of shards without running what it names."""

import pickle
import re
from pathlib import Path
from typing import Any

import torch
from torch.distributed import checkpoint as dcp

# An entry that is stored as bytes would be unpickled too, so that kind is not here.
METADATA_NAMES = (
    r"torch\.distributed\.checkpoint\.metadata\.(Metadata(Index)?|StorageMeta"
    r"|(Tensor|Chunk)StorageMetadata|TensorProperties|_MEM_FORMAT_ENCODING)"
    r"|torch\.distributed\.checkpoint\.filesystem\._StorageInfo"
    r"|torch\.(Size|serialization\._get_layout)"
    r"|pathlib(\._local)?\.(Posix|Windows)Path"
)


class MetadataUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        is_dtype = module == "torch" and isinstance(vars(torch).get(name), torch.dtype)
        if not (is_dtype or re.fullmatch(METADATA_NAMES, f"{module}.{name}")):
            raise pickle.UnpicklingError(f"loading it would run {module}.{name}")
        return super().find_class(module, name)


class SafeShardReader(dcp.FileSystemReader):
    """torch's own reader unpickles whatever the index holds."""

    def read_metadata(self, *_: Any, **__: Any) -> Any:
        with Path(self.path, ".metadata").open("rb") as file:
            return MetadataUnpickler(file).load()
