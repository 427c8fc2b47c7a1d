"""The log on the console, and its copies in the work folder."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from tqdm import tqdm

from parts.base.warning import warn_once
from parts.records.secrets import Secrets
from runtime.core.names import State, log
from runtime.core.world import world


class Console(logging.Handler):
    """Writes above the progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        with suppress(OSError):  # A closed terminal must not cost the last save.
            tqdm.write(self.format(record))
            sys.stdout.flush()


class Discreet(logging.Formatter):
    """Hides secrets, in tracebacks too."""

    def __init__(self, secrets: Secrets) -> None:
        super().__init__("%(asctime)s %(message)s", "%F %T")
        self.secrets = secrets

    def format(self, record: logging.LogRecord) -> str:
        return str(self.secrets.hidden(super().format(record)))


@contextmanager
def logging_to(path: Path, secrets: Secrets, level: str) -> Iterator[None]:
    handlers = [Console(), logging.FileHandler(path, "a", "utf-8", delay=True)]
    for handler in handlers:
        handler.setFormatter(Discreet(secrets))
        handler.setLevel(level)
        log.addHandler(handler)
    log.setLevel("ERROR" if world.rank else "INFO")
    log.propagate = False
    try:
        yield
    finally:
        for each in list(log.handlers):
            log.removeHandler(each)
            with suppress(OSError):  # A full disk has been named already.
                each.close()
        log.setLevel(logging.NOTSET)
        log.propagate = True
        warn_once.cache_clear()


def log_evaluations_to(path: Path) -> None:
    """A further log, of the tables of scores and the lines that start with "val"."""

    def is_of_evaluation(record: logging.LogRecord) -> bool:
        return record.name != log.name or record.getMessage().startswith("val ")

    handler = logging.FileHandler(path, "a", "utf-8", delay=True)
    handler.addFilter(is_of_evaluation)
    log.addHandler(handler)


def describe(values: State) -> str:
    def show(value: Any) -> str:
        if isinstance(value, dict):
            return f"({describe(value)})"
        return f"{value:.4g}" if isinstance(value, float) else str(value)

    return "  ".join(f"{k} {show(v)}" for k, v in values.items() if v is not None)


def headline(metrics: State) -> State:
    """Names with a `/` are cells of a table."""
    return {name: value for name, value in metrics.items() if "/" not in name}
