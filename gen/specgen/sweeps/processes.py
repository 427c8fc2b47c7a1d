"""Claiming a run, starting it, and finding out why it failed."""

import errno
import json
import os
import re
import signal
import subprocess
import time
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO

from specgen.runs.folders import LOG, RUN_OUTPUT
from specgen.sweeps.tasks import Task

NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP)
TAIL = 200_000  # bytes of output in which to look for the reason
LONGEST_REASON = 400
PREFIX = re.compile(
    r"^(\[rank\d+\]: ?|\d{4}-\d\d-\d\d \d\d:\d\d:\d\d |[\d:]{8}  )+", re.MULTILINE
)
# Where torchrun starts to speak of a process that has ended.
TORCHRUN = re.compile(
    r"^.*torch[./]distributed[./]elastic[./]multiprocessing", re.MULTILINE
)
# What a script logs while all is well, and the frames of a traceback.
PROGRESS = re.compile(
    r"^(?:start|train|val|test|Training|Resumed|Loaded|The model|WARNING:|Traceback|  File) "
    r".*\n(?:    .*\n)*|^.*Warning: .*\n(?:  .*\n)?|^[WI]\d{4} .*\n",
    re.MULTILINE,
)


def is_in_use(task: Task) -> bool:
    """Whether a script holds the folder's lock, as one that was launched by hand may."""
    try:
        with open(task.record().path / ".lock", "rb") as lock:
            os.lockf(lock.fileno(), os.F_TEST, 0)
    except OSError as error:
        return error.errno in (errno.EACCES, errno.EAGAIN) and not error.filename
    return False


def claim(task: Task) -> tuple[BinaryIO, bool] | None:
    """The run's output file and whether it is locked, or None while another holds it.

    The lock belongs to the open file, which every process of the run inherits as its
    output. So it lasts until the last of them has ended, whichever of them is killed.
    """
    import fcntl

    if is_in_use(task):
        return None
    task.work_dir.mkdir(parents=True, exist_ok=True)
    output = open(task.work_dir / RUN_OUTPUT, "ab", buffering=0)  # noqa: SIM115
    try:
        fcntl.flock(output, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        if error.errno in NO_LOCKS:
            return output, False
        output.close()
        if isinstance(error, BlockingIOError):
            return None
        raise
    return output, True


def command_of(task: Task, python: str, port: int, fresh: bool) -> list[str]:
    launcher = []
    if task.processes > 1:
        # Every version of torch knows these spellings. Without `--`, torchrun takes a
        # var such as `--r` for short for its own flags.
        launcher = ["-m", "torch.distributed.run", f"--nproc_per_node={task.processes}"]
        launcher += ["--master_addr=127.0.0.1", f"--master_port={port}", "--"]
    script = re.sub("^-", "./-", str(task.script))
    flags = [*task.run.flags, "--fresh"] if fresh and task.trains else task.run.flags
    return [python, *launcher, script, *flags]


def last_words(output: str) -> str:
    """The last exception, or else the message that the script has left with."""
    torchrun = TORCHRUN.search(output)
    own = PREFIX.sub("", output[: torchrun.start()] if torchrun else output) + "\n"
    matches = list(PROGRESS.finditer(own))
    last = matches[-1] if matches else None
    lines = (line.strip() for line in own[last.end() if last else 0 :].splitlines())
    text = " ".join(dict.fromkeys(filter(None, lines)))  # Each rank may say the same.
    if not text and torchrun:
        code = re.search(r"failed \(exitcode: (-?\d+)\)", output)
        return ending(int(code[1])) if code else ""
    text = "".join(c if c.isprintable() else " " for c in text)
    if len(text) <= LONGEST_REASON:
        return text
    # An exception starts where its frames end. A message follows whatever was printed.
    is_exception = last and last[0].startswith("  File ")
    return (
        f"{text[:LONGEST_REASON]}..."
        if is_exception
        else f"...{text[-LONGEST_REASON:]}"
    )


def ending(code: int) -> str:
    if code >= 0:
        return f"it exited with status {code}"
    hint = ", as when memory runs out" if code == -signal.SIGKILL else ""
    return f"it was ended by signal {-code} ({signal.strsignal(-code)}){hint}"


@dataclass
class Process:
    """A run that is going on."""

    task: Task
    output: BinaryIO
    gpus: list[str]
    port: int
    started: float = field(default_factory=time.monotonic)

    @property
    def status(self) -> Path:
        return self.task.record().path / "status.json"

    def status_stamp(self) -> tuple[int, int] | None:
        name = "status.json"
        if self.task.is_plain:
            name = LOG if self.task.trains else "flags.json"
        with suppress(OSError):
            found = self.status.with_name(name).stat()
            return found.st_ino, found.st_mtime_ns
        return None

    def state(self) -> str | None:
        """What this start has written, and not an earlier one."""
        return None if self.status_stamp() == self.stamp else self.task.record().state

    def start(self, python: str, environment: dict[str, str], fresh: bool) -> None:
        self.offset = self.output.seek(0, os.SEEK_END)
        self.stamp = self.status_stamp()
        if self.task.is_plain and not self.task.trains:
            self.record_start()
        # In a session of its own, it gets a Ctrl-C once, from here. A second signal
        # would break into torchrun's wait for the save.
        self.child = subprocess.Popen(
            command_of(self.task, python, self.port, fresh),
            stdin=subprocess.DEVNULL,
            stdout=self.output,
            stderr=self.output,
            env={"PYTHONUNBUFFERED": "1"} | os.environ | environment,
            start_new_session=True,
        )

    def record_start(self) -> None:
        """A plain script's test does not record which script it was."""
        start = {
            "command": [str(self.task.script)],
            "flags": self.task.values,
            "script": self.task.checksum,
            "world_size": self.task.processes,
            "time": time.strftime("%Y-%m-%dT%H:%M:%S%z"),
        }
        self.status.parent.mkdir(exist_ok=True)
        self.status.with_name("runs.jsonl").write_text(f"{json.dumps(start)}\n")

    def signal(self, number: int) -> None:
        if self.child.poll() is None:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self.child.pid, number)

    def reason(self) -> str:
        code = self.child.returncode
        text = b""
        if code == 0:
            return "it ended without saying that it had finished"
        with suppress(OSError), open(self.task.work_dir / RUN_OUTPUT, "rb") as file:
            file.seek(max(self.offset, file.seek(0, os.SEEK_END) - TAIL))
            text = file.read()
        return (code > 0 and last_words(text.decode(errors="replace"))) or ending(code)
