"""The flags and the work folder of each run of a sweep."""

import hashlib
import json
import math
import posixpath
import re
import shlex
from collections import Counter
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

from specgen.checks.experiment import Experiment
from specgen.checks.sweeps import Values, refilled
from specgen.language.nodes import Node

# In a folder's name, which may have 255 bytes.
LONGEST_VALUE = 48
LONGEST_NAME = 160


@dataclass(frozen=True)
class SweepRun:
    """`values` holds those that `sweep` sets for this run."""

    values: dict[str, Any]
    work_dir: str

    @property
    def flags(self) -> list[str]:
        words = [w for item in self.values.items() for w in as_flag(*item)]
        return [*words, f"--work-dir={self.work_dir}"]


def spelt(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value)


def as_flag(name: str, value: Any) -> list[str]:
    """With `=`, so that a value which starts with `-` is not taken for a flag."""
    option = f"--{name.replace('_', '-')}"
    if value is None:  # Only a var whose default it is can have it.
        return []
    items = value if isinstance(value, list) else [value]
    if len(items) == 1:
        return [f"{option}={spelt(items[0])}"]
    # argparse knows `-0.00001` for a number, but not `-1e-05`.
    return [
        option,
        *(
            (
                f"{Decimal(repr(item)):f}"
                if isinstance(item, float) and -math.inf < item < 0
                else spelt(item)
            )
            for item in items
        ),
    ]


def in_a_name(value: Any) -> str:
    items = value if isinstance(value, list) else [value]
    text = re.sub(r"[^A-Za-z0-9._+-]+", "_", "_".join(map(spelt, items)))
    return text[:LONGEST_VALUE].strip(".") or "_"


def keeps_its_spelling(value: Any) -> bool:
    if isinstance(value, list):
        is_whole = in_a_name(value) == "_".join(map(spelt, value))
        return is_whole and not any("_" in spelt(item) for item in value)
    return in_a_name(value) == spelt(value)


def folder_names(runs: list[dict[str, Any]]) -> list[str]:
    """A name that does not tell its run from every other ends in a hash of the values."""
    names = [
        ",".join(f"{name}={in_a_name(value)}" for name, value in run.items())
        or "defaults"
        for run in runs
    ]
    uses = Counter(name.lower() for name in names)  # macOS ignores letter case.
    for number, (name, run) in enumerate(zip(names, runs, strict=True)):
        is_exact = all(map(keeps_its_spelling, run.values()))
        if not is_exact or len(name) > LONGEST_NAME or uses[name.lower()] > 1:
            digest = hashlib.sha256(json.dumps(run).encode()).hexdigest()
            names[number] = f"{name[:LONGEST_NAME]}@{digest[:12]}"
    return names


def own_work_dir(spec: Node, run: Values) -> str:
    """The spec's `work_dir`. A swept value in it cannot lead anywhere else."""
    safe = {name: Node(in_a_name(node.plain())) for name, node in run.items()}
    values = dict(spec["vars"].items()) | safe
    folder = refilled(spec["work_dir"], values).value
    return str(folder or f"work_dirs/{spec['name'].value}")


def plan_sweep(experiment: Experiment) -> list[SweepRun]:
    runs = [{k: node.plain() for k, node in run.items()} for run in experiment.sweep]
    return [
        SweepRun(values, posixpath.join(own_work_dir(experiment.spec, run), name))
        for run, values, name in zip(
            experiment.sweep, runs, folder_names(runs), strict=True
        )
    ]


def sweep_text(runs: list[SweepRun]) -> str:
    """Each line is quoted for a POSIX shell."""
    return "".join(f"{shlex.join(run.flags)}\n" for run in runs)
