"""How a run ends when it cannot go on."""

import logging

log = logging.getLogger("train")


class RunError(SystemExit):
    """A failure that every rank raises, and whose message needs no traceback."""


class Refusal(RunError):
    """The run never began, so its folder keeps the status that it had."""
