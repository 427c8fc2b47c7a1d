"""Warnings that must not fill the log."""

import logging
from functools import cache


@cache
def warn_once(text: str) -> None:
    logging.getLogger("train").warning(f"WARNING: {text}")
