"""The `#SBATCH` lines of a job."""

import hashlib
import re
from dataclasses import dataclass
from typing import Any

from specgen.checks.sbatch import further_options
from specgen.checks.traits import Traits
from specgen.plan.sweeps import SweepRun, sweep_text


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
    spec, slurm = traits.spec, traits.spec["slurm"]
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


def plan_job(traits: Traits, sweep: list[SweepRun]) -> Job:
    options = sbatch_options(traits, len(sweep))
    setup = [line.value for line in traits.spec["slurm.setup"]]
    checksum = hashlib.sha256(sweep_text(sweep).encode()).hexdigest()[:16]
    return Job(options, setup, "--requeue" in options, checksum if sweep else "")
