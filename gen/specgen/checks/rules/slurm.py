"""Rules for `slurm`."""

import re

from specgen.checks.rules.rule import Problems, conflict, exclusive, idle, rule
from specgen.checks.sbatch import further_options, seconds_in
from specgen.checks.traits import Traits
from specgen.language.diagnostics import Problem
from specgen.language.nodes import Node

SET_BY_KEY = {
    "nodes": "dist.nodes",
    "signal": "slurm.warn_seconds",
    "partition": "slurm.partition",
    "account": "slurm.account",
    "time": "slurm.time",
    "cpus-per-task": "slurm.cpus",
    "mem": "slurm.memory",
}
EARLY_WARNING = 60  # Slurm may signal this many seconds sooner than it was asked to.


@rule
def sbatch_can_read_the_options(spec: Node, _: Traits) -> Problems:
    further = further_options(spec)
    for name, node in further.items():
        key = SET_BY_KEY.get(name)
        if not re.fullmatch(r"[a-z][a-z0-9-]+", name):
            yield Problem(
                f"{name!r} is not the long name of an sbatch option",
                node.key_place,
                "write it as in `mail-type: END`, or `exclusive: true`",
            )
        elif key:
            yield Problem(
                f"`--{name}` has a key of its own", node.key_place, f"use `{key}`"
            )
    for name in further.keys() & {"mem-per-cpu", "mem-per-gpu"}:
        if memory := spec["slurm.memory"]:
            yield exclusive(f"--{name}", "memory", further[name], memory)
    own = [spec[key] for key in SET_BY_KEY.values()]
    for node in (*own, *further.values()):
        if str(node.value).endswith("\n"):
            yield Problem(
                "an sbatch option must be one line of text",
                node.where,
                "after `|` or `>`, add `-` to drop the final line break",
            )


@rule
def the_sweep_is_the_array(spec: Node, _: Traits) -> Problems:
    array = further_options(spec).get("array")
    if array and spec["sweep"] and not re.fullmatch(r"%[1-9]\d*", str(array.value)):
        yield conflict(
            "`sweep` sets the indices of the job array",
            array,
            spec["sweep"],
            'to run at most 4 at once, write `array: "%4"`',
        )


@rule
def the_warning_leaves_time_to_train(spec: Node, traits: Traits) -> Problems:
    slurm = spec["slurm"]
    if not traits.trains:
        yield from idle(slurm, "warn_seconds", "in a spec that only tests", "slurm.")
    elif slurm["time"]:
        limit, warning = seconds_in(str(slurm["time"].value)), slurm["warn_seconds"]
        if 0 < limit <= warning.value + EARLY_WARNING:
            yield conflict(
                f"a job of {limit} seconds would be told to stop as soon as it starts",
                slurm["time"],
                warning,
                f"make `time` over a minute longer than `warn_seconds` ({warning.value})",
            )


@rule
def slurm_picks_the_devices(spec: Node, _: Traits) -> Problems:
    ids = spec["gpus"].plain()
    if spec["slurm"] and isinstance(ids, list) and max(ids) >= len(ids):
        yield conflict(
            "Slurm picks a job's GPUs and numbers them from 0",
            spec["gpus"],
            spec["slurm"],
            f"write `gpus: {len(ids)}`",
        )
