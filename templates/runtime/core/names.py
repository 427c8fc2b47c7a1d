"""Short names that most parts use."""

import logging
from functools import cache
from typing import Any

State = dict[str, Any]
log = logging.getLogger("train")


@cache
def warn_once(text: str) -> None:
    log.warning(f"WARNING: {text}")
