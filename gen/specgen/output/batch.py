"""Rendering many specs, on several cores where that pays."""

import os
import signal
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from specgen.checks.experiment import load_experiment
from specgen.checks.plain_keys import plain_would_serve
from specgen.emit.rendering import render_files
from specgen.language.diagnostics import Place, Problem, SpecError
from specgen.output.discover import all_or_errors, attempt

SPECS_PER_PROCESS = 8  # Fewer do not pay for starting one.


@dataclass(frozen=True)
class Rendered:
    spec: Path
    name: str
    named_at: Place
    files: dict[str, str]
    could_be_plain: bool = False


def render_spec(path: Path) -> Rendered:
    experiment = load_experiment(path)
    named_at = experiment.spec["name"].place or Place(str(path))
    files = render_files(experiment)
    return Rendered(
        path, experiment.name, named_at, files, plain_would_serve(experiment.spec)
    )


def render_each(paths: Sequence[Path], jobs: int) -> Iterator[Rendered | SpecError]:
    work = partial(attempt, render_spec)
    jobs = min(jobs, len(paths) // SPECS_PER_PROCESS)
    if jobs < 2 or not hasattr(os, "fork"):
        yield from map(work, paths)
        return
    from concurrent.futures import ProcessPoolExecutor
    from multiprocessing import get_context

    yield work(paths[0])  # The forks then find the templates compiled.
    leave_ctrl_c_to_parent = (signal.SIGINT, signal.SIG_IGN)
    with ProcessPoolExecutor(
        jobs, get_context("fork"), signal.signal, leave_ctrl_c_to_parent
    ) as pool:
        yield from pool.map(work, paths[1:], chunksize=4)


def render_all(paths: Sequence[Path], jobs: int = 1) -> list[Rendered]:
    rendered = all_or_errors(render_each(paths, jobs))
    by_folder: dict[str, Rendered] = {}
    problems = []
    for each in rendered:
        # On macOS and Windows, names that differ only so are one folder.
        folder = unicodedata.normalize("NFC", each.name).casefold()
        if (first := by_folder.setdefault(folder, each)) is not each:
            message = (
                f"`{first.spec}` and `{each.spec}` have the same name, `{each.name}`"
            )
            hint = "give one of them another `name`"
            problems.append(Problem(message, each.named_at, hint, first.named_at))
    if problems:
        raise SpecError(*problems)
    return rendered
