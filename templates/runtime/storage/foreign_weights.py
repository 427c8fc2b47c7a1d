"""Opening files that other tools wrote: checkpoints with objects in them, and safetensors."""

import sys
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import load_file
from torch.serialization import add_safe_globals, clear_safe_globals, get_safe_globals

from parts.files.unpickling import refused_name, stand_in
from runtime.core.names import State
from runtime.slots import has
from runtime.storage.checkpoints import read_checkpoint


def read_foreign_checkpoint(path: str | Path) -> State:
    """Also opens files that hold other objects, and runs nothing stored in them."""
    if not has.safe_loading:
        return read_checkpoint(path, passes_over_objects=True)
    else:
        allowed, names = list(get_safe_globals()), {""}
        try:
            while True:
                try:
                    return read_checkpoint(path)
                except SystemExit as refusal:
                    if (name := refused_name(refusal.__context__ or refusal)) in names:
                        break
                    names.add(name)
                    add_safe_globals([stand_in(name)])
        finally:
            clear_safe_globals()
            add_safe_globals(allowed)
        return read_checkpoint(path)  # Its refusal names the object.


def read_safetensors(path: str | Path) -> State:
    if Path(path).suffix != ".safetensors":
        return read_foreign_checkpoint(path)
    try:
        return load_file(Path(path).expanduser())
    except (OSError, SafetensorError) as error:
        sys.exit(f"Cannot read {path}: {error}")
