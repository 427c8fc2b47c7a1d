"""Render a YAML spec into a standalone PyTorch training script.

Every function here raises `SpecError` for a bad spec or a refusal.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from specgen.api import (
        check,
        json_schema,
        render,
        render_into,
        validate,
        warnings_for,
    )
    from specgen.language.diagnostics import Problem, SpecError
    from specgen.output.drift import Drift, State
    from specgen.output.folder_update import Outcome
    from specgen.plots.plotting import Plot, plot
    from specgen.review.changes import Comparison
    from specgen.review.comparison import diff
    from specgen.review.explanation import Explanation, explain
    from specgen.starting.from_data import init_from_data
    from specgen.starting.starters import init
    from specgen.sweeps.running import RunReport, sweep
    from specgen.tables.collecting import Results, results

__all__ = [
    "Comparison",
    "Drift",
    "Explanation",
    "Outcome",
    "Plot",
    "Problem",
    "Results",
    "RunReport",
    "SpecError",
    "State",
    "check",
    "diff",
    "explain",
    "init",
    "init_from_data",
    "json_schema",
    "plot",
    "render",
    "render_into",
    "results",
    "sweep",
    "validate",
    "warnings_for",
]
_HOMES = {
    "api": (
        "check",
        "json_schema",
        "render",
        "render_into",
        "validate",
        "warnings_for",
    ),
    "review.changes": ("Comparison",),
    "review.comparison": ("diff",),
    "language.diagnostics": ("Problem", "SpecError"),
    "output.drift": ("Drift", "State"),
    "review.explanation": ("Explanation", "explain"),
    "plots.plotting": ("Plot", "plot"),
    "starting.from_data": ("init_from_data",),
    "starting.starters": ("init",),
    "sweeps.running": ("RunReport", "sweep"),
    "tables.collecting": ("Results", "results"),
    "output.folder_update": ("Outcome",),
}


def __getattr__(name: str) -> object:
    """Each public name is imported on first use, so that the command starts fast."""
    for home, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f"specgen.{home}"), name)
    raise AttributeError(f"module 'specgen' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
