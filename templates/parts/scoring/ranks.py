"""How a scorer learns what the other processes have counted."""

from collections.abc import Callable
from typing import Any

Gather = Callable[[Any], list[Any]]


def alone(value: Any) -> list[Any]:
    """Gathers `value` from all processes, where there is only this one."""
    return [value]
