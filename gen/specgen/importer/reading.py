"""Loading a config with mmengine's own reader."""

import contextlib
import re
import sys
import traceback
import warnings
from pathlib import Path
from typing import Any
from unittest.mock import patch

from specgen.language.diagnostics import Place, Problem, SpecError


def config_class() -> Any:
    try:
        from mmengine.config import Config  # type: ignore[import-untyped]
    except ImportError as error:
        message = f"`specgen import` needs mmengine-lite: {error}"
        hint = "install specgen's extra `import`, or `pip install mmengine-lite`"
        raise SpecError(Problem(message, help=hint)) from None
    return Config


def open_skipping_mark(file: Any, mode: str = "r", **options: Any) -> Any:
    """mmengine reads plain UTF-8, and would trip over an editor's byte order mark."""
    if mode == "r":
        options["encoding"] = "utf-8-sig"
    return open(file, mode, **options)


def failure(path: Path, error: BaseException) -> Problem:
    message = f"{type(error).__name__}: {error}"
    hint = None
    place = Place(str(path))
    frames = traceback.extract_tb(error.__traceback__)
    if own := [frame for frame in frames if frame.name == "<module>"][:1]:
        place = Place(own[0].filename, own[0].lineno or 1)
    if isinstance(error, UnicodeDecodeError):
        hint = "save the config and its bases as UTF-8"
    elif isinstance(error, SyntaxError):
        # mmengine parses a copy, so the file is known only by its text.
        text = (error.text or "").rstrip("\n")
        place = Place(str(path), error.lineno or 1, error.offset or 1, 1, text)
        if text not in path.read_text("utf-8"):
            hint = "that line is in one of its `_base_` files"
    return Problem(f"the config does not load: {message}", place, hint)


def read_config(path: Path) -> dict[str, Any]:
    """A Python config is executed. The modules in its `custom_imports` are not."""
    if not path.is_file():
        raise SpecError(Problem(f"there is no file `{path}`"))
    if not re.sub(rb"#.*", b"", path.read_bytes()).strip():
        return {}  # mmengine's reader trips over an empty YAML file.
    reader = config_class()
    try:
        with (
            warnings.catch_warnings(),
            contextlib.redirect_stdout(sys.stderr),
            patch.dict(vars(sys.modules[reader.__module__]), open=open_skipping_mark),
        ):
            warnings.simplefilter("ignore")
            # mmcv's configs may import NumPy, which mmengine takes for its newer style.
            is_lazy = path.suffix == ".py" and "read_base" in path.read_text("utf-8")
            config = reader.fromfile(
                path, import_custom_modules=False, lazy_import=is_lazy
            )
            return dict(config.to_dict())
    except (Exception, SystemExit) as error:  # noqa: BLE001  A config is any code.
        raise SpecError(failure(path, error)) from None
