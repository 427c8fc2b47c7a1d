"""Owning a work folder: its lock, its text log and its status."""

import atexit
import fcntl
import logging
import multiprocessing
import shutil
import signal
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from tqdm import tqdm

from runtime.errors import Refusal, RunError, log
from runtime.files import write_json
from runtime.world import world


class Console(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        with suppress(OSError):  # A closed terminal must not cost the last save.
            tqdm.write(self.format(record))
            sys.stdout.flush()


def lock(folder: Path, stack: ExitStack) -> None:
    """The system frees this lock when the process dies, and workers never hold it."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        file = stack.enter_context((folder / ".lock").open("w"))
        fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise Refusal(f"A running job is using {folder}. Give --work-dir.") from None
    except OSError as error:
        raise Refusal(f"Cannot lock the work folder {folder}: {error}") from None


@contextmanager
def work_folder(folder: Path, log_name: str, level: str) -> Iterator[None]:
    """Hold `folder` and log into it. A failure is recorded there, and ends the job."""
    with ExitStack() as stack:
        world.on_main(lambda: lock(folder, stack))
        log.propagate = False
        log.setLevel("ERROR" if world.rank else "INFO")
        text_log = logging.FileHandler(folder / log_name, encoding="utf-8", delay=True)
        for handler in (Console(), text_log):
            handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%F %T"))
            handler.setLevel(level)
            log.addHandler(handler)
        try:
            yield
        except (RunError, Exception) as error:
            if not isinstance(error, RunError):
                log.exception(f"Rank {world.rank} failed:")
            elif world.rank == 0:
                log.error(f"Error: {error}")
            if not isinstance(error, Refusal):
                with suppress(RunError):
                    write_json(folder / "status.json", {"state": "failed"})
            sys.exit(1)
        finally:
            # Loader workers ignore the SIGTERM with which Python would end them.
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            for child in multiprocessing.active_children():
                child.kill()


def smoke_folder(parent: str | None = None) -> Path:
    folder = world.on_main(lambda: tempfile.mkdtemp(prefix="smoke_", dir=parent))
    if world.rank == 0:
        atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)
