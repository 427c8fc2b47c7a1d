"""Keeping some runs going at a time, until each has ended or a signal comes."""

import os
import shutil
import signal
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from specgen.checks.experiment import load_experiment
from specgen.language.diagnostics import Problem, SpecError
from specgen.output.batch import render_all
from specgen.output.cores import usable_cores
from specgen.output.discover import AnyPath, Paths, find_specs
from specgen.output.transaction import change_files
from specgen.output.write import update_output
from specgen.sweeps import tasks
from specgen.sweeps.devices import Gpus, free_port, visible_gpus
from specgen.sweeps.processes import Process, claim, is_in_use
from specgen.sweeps.tasks import Task

PAUSE = 0.05  # seconds between two looks at the runs


@dataclass(frozen=True)
class RunReport:
    """How one run stands.

    In the end its `state` is `finished`, `failed`, `stopped` or `pending`; before that
    it may be `started`, `saving`, or `waiting` for another command. `seconds` is None
    for a run that this call has not run. `remark` is a failure's reason, or a warning.
    """

    work_dir: Path
    values: dict[str, Any]
    state: str
    remark: str = ""
    seconds: float | None = None


Listener = Callable[[RunReport], object]


def stop_signals() -> list[int]:
    numbers: list[int] = [signal.SIGINT, signal.SIGTERM]
    if os.name == "posix" and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        numbers.append(signal.SIGHUP)  # unless under nohup
    return numbers


@contextmanager
def noting_signals() -> Iterator[list[tuple[int, float]]]:
    """Holds signals back, each with its time, and passes the first on at the end."""
    noted: list[tuple[int, float]] = []
    is_main = threading.current_thread() is threading.main_thread()
    numbers = stop_signals() if is_main else []
    before = {
        number: signal.signal(number, lambda n, _: noted.append((n, time.monotonic())))
        for number in numbers
    }
    try:
        yield noted
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
    if noted:
        signal.raise_signal(noted[0][0])


class Sweep:
    def __init__(
        self,
        todo: list[Task],
        python: str,
        jobs: int | None,
        fresh: bool,
        listener: Listener,
    ) -> None:
        self.fresh = fresh
        self.python = python
        self.listener = listener
        self.reports = {t.work_dir: self.report(t, "pending") for t in todo}
        self.queue = deque(todo)
        self.held: list[Task] = []  # by another command, or by what is left of one
        self.running: list[Process] = []
        self.gpus = Gpus([])
        self.jobs = jobs
        self.signals: list[tuple[int, float]] = []

    @staticmethod
    def report(task: Task, *news: Any) -> RunReport:
        return RunReport(task.work_dir, task.run.values, *news)

    def tell(self, task: Task, *news: Any) -> None:
        report = self.report(task, *news)
        if report.state not in ("started", "saving", "waiting"):
            self.reports[task.work_dir] = report
        self.listener(report)

    def is_settled(self, task: Task) -> bool:
        """Whether its folder holds a finished run, be it this one or another."""
        record = task.record()
        if self.fresh or record.state != "finished":
            return False
        if others := tasks.other_values(task, record):
            remedy = "Give --fresh, or set another `work_dir`."
            self.tell(
                task, "failed", f"It holds a finished run with {others}. {remedy}"
            )
            return True
        if tasks.may_have_changed(task, record):
            return False
        self.tell(task, "finished")
        return True

    def is_outdated(self, task: Task) -> bool:
        """Its flags were checked against the script as it was."""
        if has_changed := tasks.checksum_of(task.script) != task.checksum:
            news = f"{task.script} has changed since this command began."
            self.tell(task, "failed", f"{news} Give the command again.")
        return has_changed

    def has_room(self, task: Task) -> bool:
        if self.jobs:
            return len(self.running) < self.jobs
        on_cpus = [process for process in self.running if not process.gpus]
        return bool(self.gpus.names and task.gpus) or not on_cpus

    def environment(self, task: Task, gpus: list[str]) -> dict[str, str]:
        variables = self.gpus.shown_to(task.gpus, gpus)
        # Each run would otherwise start a thread for every core. torchrun sees to its own.
        at_once = self.jobs or len(self.gpus.names)
        if at_once > 1 and task.processes == 1 and "OMP_NUM_THREADS" not in os.environ:
            variables["OMP_NUM_THREADS"] = str(max(usable_cores() // at_once, 1))
        return variables

    def start(self, task: Task, gpus: list[str]) -> bool:
        """False while someone else has the run."""
        output = None
        try:
            if not (claimed := claim(task)):
                return False
            output, is_locked = claimed
            # Whoever had it may have finished it.
            if self.is_settled(task) or self.is_outdated(task):
                output.close()
                return True
            others = "" if self.fresh else tasks.other_values(task, task.record())
            taken = [process.port for process in self.running]
            port = free_port(taken) if task.processes > 1 else 0
            process = Process(task, output, gpus, port)
            process.start(self.python, self.environment(task, gpus), self.fresh)
        except OSError as error:
            if output:
                output.close()
            where = f"{error.filename}: " if error.filename else ""
            self.tell(task, "failed", f"It cannot start: {where}{error.strerror}")
            return True
        self.running.append(process)
        remarks = [f"on GPU {','.join(gpus)}"] if gpus else []
        if others:
            remarks.append(f"its last start had {others}")
        if not is_locked:
            remarks.append("without a lock, so start no second sweep")
        self.tell(task, "started", ", ".join(remarks))
        return True

    def free_gpus(self, task: Task) -> list[str] | None:
        """None while the machine has no room for the run."""
        busy = [name for process in self.running for name in process.gpus]
        return self.gpus.pick(task.gpus, busy) if self.has_room(task) else None

    def start_what_fits(self) -> None:
        for task in list(self.held):
            gpus = None if self.signals else self.free_gpus(task)
            if gpus is not None and self.start(task, gpus):
                self.held.remove(task)
        while self.queue and not self.signals:
            if (gpus := self.free_gpus(self.queue[0])) is None:
                return
            if not self.start(task := self.queue.popleft(), gpus):
                self.held.append(task)
                self.tell(task, "waiting", "another process has it")

    def collect(self, process: Process) -> None:
        task = process.task
        seconds = time.monotonic() - process.started
        with process.output:
            # torchrun exits with 1 after a signal, so the status file is what counts.
            state = process.state()
            if state == "finished":
                self.tell(task, "finished", "", seconds)
            elif state == "stopped" or (self.signals and state != "failed"):
                self.tell(task, "stopped", "", seconds)
            else:
                is_unsaid = state == "running" or not task.record().state
                if is_unsaid and not is_in_use(task):
                    with suppress(SpecError):  # It could not say so itself.
                        change_files({process.status: b'{"state": "failed"}\n'})
                self.tell(task, "failed", process.reason(), seconds)

    def collect_ended(self) -> None:
        for process in [p for p in self.running if p.child.poll() is not None]:
            self.running.remove(process)
            self.collect(process)

    def stop(self) -> None:
        """Lets each run save. A Ctrl-C that comes later is from a person who won't wait."""
        asked = time.monotonic()
        for process in self.running:
            process.signal(signal.SIGTERM)
        if self.signals:
            for process in self.running:
                self.tell(process.task, "saving", "Ctrl-C would kill it")
        while any(process.child.poll() is None for process in self.running):
            if any(n == signal.SIGINT and at > asked + 1 for n, at in self.signals):
                for process in self.running:
                    process.signal(signal.SIGKILL)
            time.sleep(PAUSE)

    def run(self) -> None:
        self.queue = deque(task for task in self.queue if not self.is_settled(task))
        if any(task.gpus for task in self.queue):
            self.gpus = Gpus(visible_gpus())
        for task in [t for t in self.queue if self.gpus.pick(t.gpus, []) is None]:
            self.queue.remove(task)
            visible = f"{len(self.gpus.distinct)} can be seen"
            self.tell(task, "failed", f"It needs `gpus: {task.gpus}`, and {visible}.")
        with noting_signals() as self.signals:
            try:
                while (self.queue or self.held or self.running) and not self.signals:
                    self.start_what_fits()
                    time.sleep(PAUSE)
                    self.collect_ended()
            finally:
                self.stop()
            self.collect_ended()


def interpreter(python: AnyPath | None) -> str:
    name = os.fspath(python or "python")
    if found := shutil.which(name):
        return found
    hint = "activate the environment that has torch, or give `--python PATH`"
    raise SpecError(Problem(f"there is no program `{name}` to run scripts", help=hint))


def sweep(
    specs: Paths,
    output: AnyPath = "generated",
    *,
    jobs: int | None = None,
    python: AnyPath | None = None,
    fresh: bool = False,
    on_start: Callable[[int], object] = lambda count: None,
    on_change: Listener = lambda report: None,
) -> list[RunReport]:
    """Render, then run what is not finished. Returns how each run stands.

    `jobs` is the most runs at once: by default what the GPUs have room for, or one.
    With `fresh`, each run moves what its folder holds aside, and starts over.
    `on_start` gets the number of runs, and `on_change` each piece of news. A signal has
    its usual effect once every run has saved, so Ctrl-C raises KeyboardInterrupt.
    """
    if jobs is not None and jobs < 1:
        raise ValueError("`jobs` must be at least 1")
    if os.name != "posix":
        raise SpecError(Problem("`specgen sweep` needs Linux or macOS"))
    folder = Path(output)
    files = find_specs(specs, Path(output))
    rendered = render_all(files)
    program = interpreter(python)
    experiments = list(map(load_experiment, files))
    tasks.refuse_several_nodes(experiments)
    update_output(rendered, folder, leaves_conflicts=False)
    todo = [task for each in experiments for task in tasks.tasks_of(each, folder)]
    tasks.refuse_shared_folders(todo)
    on_start(len(todo))
    whole = Sweep(todo, program, jobs, fresh, on_change)
    whole.run()
    return list(whole.reports.values())
