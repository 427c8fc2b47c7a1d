"""The `#SBATCH` lines of a job."""

import re

from specgen.traits import Traits


def sbatch_quoted(value: object) -> str:
    """Quoted as sbatch reads its own lines, which no shell sees."""
    return '"' + re.sub(r'["\\]', r"\\\g<0>", str(value)) + '"'


def gpus_per_node(traits: Traits) -> int:
    gpus = traits.spec["gpus"].value
    return len(gpus) if isinstance(gpus, list) else gpus or 1


def sbatch_options(traits: Traits) -> list[str]:
    spec, slurm = traits.spec, traits.spec["slurm"]
    further = {
        key.removeprefix("--").replace("_", "-"): node.value
        for key, node in slurm["options"].items()
    }
    asks_for_gpus = any(key.startswith(("gres", "gpus")) for key in further)
    needs_gpus = spec["gpus"] and spec["device"].value != "cpu" and not asks_for_gpus
    options = {
        "job-name": spec["name"].value,
        "partition": slurm["partition"].value,
        "account": slurm["account"].value,
        "time": slurm["time"].value,
        "nodes": spec["dist.nodes"].value if traits.distributed else 1,
        "ntasks-per-node": gpus_per_node(traits) if traits.distributed else 1,
        "gpus-per-node": gpus_per_node(traits) if needs_gpus else None,
        "cpus-per-task": slurm["cpus"].value,
        "mem": slurm["memory"].value,
        "signal": f"B:USR1@{slurm['warn_seconds'].value}",
        "requeue": "no-requeue" not in further,
        "open-mode": "append",
    } | dict(sorted(further.items()))
    return [
        f"--{name}" if value is True else f"--{name}={sbatch_quoted(value)}"
        for name, value in options.items()
        if value is not None and value is not False
    ]
