"""Which settings of their specs, and which of the user's modules, tell runs apart."""

import json
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from specgen.runs.settings import Run
from specgen.runs.spec_settings import SCRIPT, is_of_data

MOST_BETWEEN_EXPERIMENTS = 6  # columns, where the rows' names tell them apart already


def varies(values: Sequence[Any]) -> bool:
    return len({json.dumps(value, sort_keys=True) for value in values}) > 1


def follows_from_over(name: str, runs: Sequence[Run]) -> bool:
    """As the size of a fold does."""
    by_values: dict[str, list[Any]] = {}
    for run in runs:
        own = by_values.setdefault(str(run.averaged_values), [])
        own.append(run.spec_settings.get(name))
    is_explained = not any(map(varies, by_values.values()))
    return is_explained and is_of_data(name)


def differing_settings(runs: Sequence[Run]) -> list[str]:
    """Among the runs of one script, the vars and the seed account for all of them."""
    runs = [run for run in runs if run.spec_settings]
    if not varies([run.starts[-1].get("script") for run in runs]):
        return []
    flags = {name for run in runs for name in run.values}
    shown = [[run.values.get(name) for run in runs] for name in flags]
    shown += map(list, zip(*(run.averaged_values for run in runs), strict=True))
    found = []
    for name in sorted({name for run in runs for name in run.spec_settings}):
        values = [run.spec_settings.get(name) for run in runs]
        if varies(values) and values not in shown and not follows_from_over(name, runs):
            found.append(name)
    if all(run.starts[-1].get("is_as_rendered") for run in runs):
        return [name for name in found if name != SCRIPT]  # The settings tell all.
    return found


def differing_modules(runs: Sequence[Run]) -> list[str]:
    """One that only some of the runs have imported is no difference."""
    checksums: dict[str, set[int]] = {}
    for run in runs:
        for name, (_, of_code) in run.folder.modules.items():
            checksums.setdefault(name, set()).add(of_code)
    return sorted(name for name, found in checksums.items() if len(found) > 1)


def by_name(runs: Sequence[Run]) -> list[list[Run]]:
    found: dict[str, list[Run]] = {}
    for run in runs:
        found.setdefault(run.experiment, []).append(run)
    return list(found.values())


def between_experiments(runs: Sequence[Run]) -> list[str]:
    """Both forms of script name their settings in a way of their own."""
    runs = [run for run in runs if run.starts]
    forms = ([r for r in runs if r.is_plain == is_plain] for is_plain in (True, False))
    found = {name for same in forms for name in differing_settings(same)}
    return sorted(found - {SCRIPT})


def with_differences(runs: Sequence[Run]) -> list[Run]:
    """The runs, whose `values` now also hold whatever else differs among them."""
    recorded = [run for run in runs if run.starts]
    everywhere = between_experiments(recorded)
    if len(everywhere) > MOST_BETWEEN_EXPERIMENTS:
        everywhere = []
    modules = differing_modules(recorded)
    told = [run for run in runs if not run.starts]
    for same in by_name(recorded):
        names = {*everywhere, *differing_settings(same)}
        for run in same:
            settings = run.spec_settings
            own_names = [n for n in sorted(names) if not (run.over and is_of_data(n))]
            values = {name: settings.get(name) for name in own_names if settings}
            own = run.folder.modules
            values |= {name: f"{own[name][1]:08x}" for name in modules if name in own}
            told.append(replace(run, differences=values))
    return told
