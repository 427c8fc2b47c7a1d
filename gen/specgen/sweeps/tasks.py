"""The runs that specs ask for, and what their work folders say of them."""

import os
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from specgen.basis.identity import credentials, without_passwords
from specgen.basis.traits import Traits
from specgen.checks.experiment import Experiment
from specgen.checks.sweeps import completed, refilled
from specgen.language.diagnostics import Problem, SpecError
from specgen.language.schema import Spec
from specgen.plan.sweeps import SweepRun, own_work_dir, plan_sweep
from specgen.runs.folders import WorkFolder, content
from specgen.runs.labels import value_text


@dataclass(frozen=True)
class Task:
    script: Path
    checksum: str  # of the script, as runs.jsonl has it
    run: SweepRun
    values: dict[str, Any]  # what the script will have for each var, and `seed`
    trains: bool
    is_plain: bool
    processes: int
    gpus: int | list[int]  # how many, or which of the visible ones
    module_folders: list[str]
    load_from: str | None

    @property
    def work_dir(self) -> Path:
        return Path(os.path.expanduser(self.run.work_dir))

    def record(self) -> WorkFolder:
        """Read again at each call."""
        folder = WorkFolder(self.work_dir)
        return folder if self.trains else folder.test


def checksum_of(script: Path) -> str:
    return f"{zlib.crc32(script.read_bytes()):08x}"


def tasks_of(experiment: Experiment, output: Path) -> Iterator[Task]:
    """A spec without `sweep` is one run, in its own work folder."""
    spec = experiment.spec
    script = output / experiment.name / "train.py"
    checksum = checksum_of(script)
    used = spec.variables().difference(credentials(spec)) | {"seed"}
    folders = [".", *(folder.value for folder in spec["python_path"])]
    runs = plan_sweep(experiment) or [SweepRun({}, own_work_dir(spec, {}))]
    for run, swept in zip(runs, experiment.sweep or [{}], strict=True):
        values = completed(spec, swept)
        placing = {key: refilled(spec[key], values) for key in ("gpus", "device")}
        own = Traits(Spec(spec.value | placing))
        wants_gpus = own.spec["device"].value in ("auto", "cuda")
        yield Task(
            script,
            checksum,
            run,
            {k: without_passwords(v.plain()) for k, v in values.items() if k in used},
            own.trains,
            own.plain,
            own.gpus_per_node if own.distributed else 1,
            (own.spec["gpus"].plain() or 1) if wants_gpus else 0,
            folders,
            without_passwords(refilled(spec["load_from.path"], values).value),
        )


def refuse_several_nodes(experiments: Sequence[Experiment]) -> None:
    problems = [
        Problem(
            "`specgen sweep` runs on one machine, and this spec needs several",
            each.spec["dist.nodes"].place,
            "add `slurm`, render it, and submit its `train.sbatch`",
        )
        for each in experiments
        if Traits(each.spec).multi_node
    ]
    if problems:
        raise SpecError(*problems)


def refuse_shared_folders(tasks: Sequence[Task]) -> None:
    owners: dict[str, Task] = {}
    for task in tasks:
        first = owners.setdefault(os.path.realpath(task.work_dir), task)
        if first is not task:
            message = (
                f"`{first.script}` and `{task.script}` would share `{task.work_dir}`"
            )
            raise SpecError(Problem(message, help="give one spec another `work_dir`"))


def other_values(task: Task, record: WorkFolder) -> str:
    """How the folder's run differs from the one that is asked for, if it does."""
    flags = record.starts[-1]["flags"] if record.starts else {}
    return "; ".join(
        f"{name}={value_text(flags[name])}, not {value_text(value)}"
        for name, value in task.values.items()
        if flags.get(name, value) != value and "***" not in str(flags[name])
    )


def may_have_changed(task: Task, record: WorkFolder) -> bool:
    """Whether the script or a module has other bytes than at the run's last start.

    Only the script can tell whether that makes it another experiment.
    """
    starts = list(record.all_starts())
    if starts and starts[-1].get("script") != task.checksum:
        return True
    flags = starts[-1].get("flags", {}) if starts else {}
    if flags.get("load_from", task.load_from) != task.load_from or "***" in str(flags):
        return True
    for name, (of_bytes, _) in record.modules.items():
        sources = (
            content(os.path.join(folder, name)) for folder in task.module_folders
        )
        if zlib.crc32(next(filter(None, sources), b"")) != of_bytes:
            return True
    return False
