"""Weights that `load_from` names by their address."""

import sys
import zlib
from pathlib import Path
from urllib.parse import urlsplit

import torch


def downloaded(path: str) -> str:
    """The local copy, which is fetched once. Any other path stays as it is."""
    if not str(path).startswith(("http://", "https://")):
        return path
    name = f"{zlib.crc32(path.encode()):08x}_{Path(urlsplit(path).path).name}"
    copy = Path(torch.hub.get_dir(), "checkpoints", name)
    try:
        if not copy.exists():
            copy.parent.mkdir(parents=True, exist_ok=True)
            torch.hub.download_url_to_file(path, str(copy), progress=False)
    except OSError as error:
        sys.exit(f"Cannot download {path}: {error}")
    return str(copy)
