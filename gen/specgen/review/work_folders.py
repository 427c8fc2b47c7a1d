"""What differs between the runs in two work folders."""

from pathlib import Path
from typing import Any

from specgen.language.diagnostics import Problem, SpecError
from specgen.output.patches import unified_diff
from specgen.review.changes import Change, SettingChange
from specgen.runs.folders import LOG, WorkFolder
from specgen.runs.labels import value_text
from specgen.runs.settings import Run
from specgen.runs.spec_settings import SCRIPT


def is_work_folder(path: Path) -> bool:
    return any((path / name).is_file() for name in (LOG, "runs.jsonl"))


def recorded_run(path: Path) -> Run:
    run = Run(WorkFolder(path))
    if not run.starts:
        raise SpecError(Problem(f"`{path}` has no record of how its run was started"))
    return run


def code_of(run: Run) -> str:
    """A plain script records its code in the log, and a full one keeps a copy."""
    if run.is_plain:
        return "".join(f"{line}\n" for line in run.starts[-1].get("code") or [])
    return run.folder.read(SCRIPT).decode(errors="replace")


def settings_of(run: Run, modules: set[str]) -> dict[str, Any]:
    settings = {k: v for k, v in run.spec_settings.items() if k != SCRIPT}
    checksums = {
        name: f"code {run.folder.modules[name][1]:08x}" for name in sorted(modules)
    }
    flags = {f"--{name.replace('_', '-')}": value for name, value in run.values.items()}
    flags["processes"] = flags.pop("--world-size")
    return {"--seed": run.seed} | flags | settings | checksums


def compare_runs(first: Path, second: Path) -> Change:
    runs = [recorded_run(first), recorded_run(second)]
    modules = runs[0].folder.modules.keys() & runs[1].folder.modules.keys()
    old, new = (settings_of(run, modules) for run in runs)
    changes = []
    for key in new | old:
        values = [side.get(key) for side in (old, new)]
        if values[0] != values[1]:
            texts = [None if value is None else value_text(value) for value in values]
            changes.append(SettingChange(key, *texts))
    codes = [code_of(run) for run in runs]
    patch = unified_diff(codes[0], codes[1], str(first / SCRIPT), str(second / SCRIPT))
    patches = {SCRIPT: patch} if patch else {}
    return Change(runs[1].experiment, str(first), str(second), changes, patches)
