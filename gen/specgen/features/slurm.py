"""The `#SBATCH` lines of a job."""

import hashlib
import re
from dataclasses import dataclass
from typing import Any

from specgen.basis.rule import Problems, conflict, exclusive, idle, rule
from specgen.basis.traits import Traits
from specgen.language.diagnostics import Problem
from specgen.language.nodes import Node


@dataclass(frozen=True)
class Job:
    options: list[str]
    setup: list[str]  # shell lines, as written
    requeues: bool
    sweep_checksum: str  # of sweep.txt, where the job is an array over its lines


def sbatch_quoted(value: object) -> str:
    """Quoted as sbatch reads its own lines, which no shell sees."""
    return '"' + re.sub(r'["\\]', r"\\\g<0>", str(value)) + '"'


def requeues(traits: Traits) -> bool:
    """Whether a second run of the job would go on where the first one stopped."""
    further = {key: node.value for key, node in further_options(traits.spec).items()}
    declined = further.get("no-requeue") or further.get("requeue") is False
    resumes = traits.trains and traits.spec["resume.from"].value != "never"
    return resumes and not declined


def sbatch_options(traits: Traits, runs: int) -> list[str]:
    spec = traits.spec
    slurm = traits.spec["slurm"]
    further = {key: node.value for key, node in further_options(spec).items()}
    asks_for_gpus = any(re.match("gpus|gres$", key) for key in further)
    needs_gpus = spec["gpus"] and spec["device"].value != "cpu" and not asks_for_gpus
    options: dict[str, Any] = {
        "job-name": spec["name"].value,
        "partition": slurm["partition"].value,
        "account": slurm["account"].value,
        "time": slurm["time"].value,
        "nodes": spec["dist.nodes"].value if traits.distributed else 1,
        "ntasks-per-node": traits.gpus_per_node if traits.distributed else 1,
        "gpus-per-node": traits.gpus_per_node if needs_gpus else None,
        "cpus-per-task": slurm["cpus"].value,
        "mem": slurm["memory"].value,
        "signal": f"B:USR1@{slurm['warn_seconds'].value}" if traits.trains else None,
        "open-mode": "append",
    }
    if "gpus-per-task" in further and traits.distributed:
        options["gpu-bind"] = "none"  # NCCL must see the GPUs of the other tasks.
    options |= dict(sorted(further.items()))
    if runs:
        options["array"] = f"1-{runs}{further.get('array', '')}"
    if traits.trains:
        options |= {"requeue": requeues(traits), "no-requeue": not requeues(traits)}
    return [
        f"--{name}" if value is True else f"--{name}={sbatch_quoted(value)}"
        for name, value in options.items()
        if value is not None and value is not False
    ]


def plan_job(traits: Traits, sweep: str) -> Job:
    """`sweep` is the text of sweep.txt, with a line for each run."""
    options = sbatch_options(traits, sweep.count("\n"))
    setup = [line.value for line in traits.spec["slurm.setup"]]
    checksum = hashlib.sha256(sweep.encode()).hexdigest()[:16]
    return Job(options, setup, "--requeue" in options, checksum if sweep else "")


def further_options(spec: Node) -> dict[str, Node]:
    """`slurm.options`, by the names that sbatch knows."""
    return {
        str(key).removeprefix("--").replace("_", "-"): node
        for key, node in spec["slurm.options"].items()
    }


def seconds_in(time: str) -> int:
    """Slurm's forms are M, M:S, H:M:S, D-H, D-H:M and D-H:M:S."""
    days, _, clock = time.rpartition("-")
    parts = [int(part) for part in clock.split(":")]
    units = (3600, 60, 1) if days or len(parts) == 3 else (60, 1)
    within_day = sum(part * unit for part, unit in zip(parts, units, strict=False))
    return 86400 * int(days or 0) + within_day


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
        limit = seconds_in(str(slurm["time"].value))
        warning = slurm["warn_seconds"]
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
