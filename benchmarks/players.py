"""Training processes that run a turn at a time, so that all meet the same machine."""

import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TextIO

TURN = 100  # steps
ROOT = Path(__file__).resolve().parents[1]
TORCHRUN = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]


class Player:
    """A contestant that stands at its first step, `startup` seconds after its launch."""

    def __init__(self, ranks: Sequence[TextIO], launched: float) -> None:
        self.ranks = ranks
        self.read_report()
        self.startup = time.perf_counter() - launched

    def read_report(self) -> float:
        reports = [rank.readline() for rank in self.ranks]
        seconds, peak = reports[0].split()
        self.peak_mib = float(peak)
        return float(seconds)

    def take_turn(self) -> float:
        """The seconds that the next steps take."""
        for rank in self.ranks:
            print(file=rank, flush=True)
        return self.read_report()


@contextmanager
def playing(
    arguments: list[str], ranks: int = 1, work: Path | None = None, turn: int = TURN
) -> Iterator[Player]:
    """Launch a contestant on one thread in an empty folder, or with a copy of `work`."""
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        if work:
            shutil.copytree(work, folder / "work", symlinks=True)
        referee = stack.enter_context(socket.socket(socket.AF_UNIX))
        referee.bind(str(folder / "referee"))
        referee.listen()
        referee.settimeout(120)
        launcher = [*TORCHRUN, f"--nproc-per-node={ranks}"] if ranks > 1 else []
        variables = {"REFEREE": "referee", "TURN": str(turn), "OMP_NUM_THREADS": "1"}
        variables |= {"PYTHONPATH": str(ROOT), "GLOO_SOCKET_IFNAME": "lo"}
        output = stack.enter_context((folder / "output").open("w"))
        launched = time.perf_counter()
        process = subprocess.Popen(
            [sys.executable, *launcher, *arguments],
            cwd=folder,
            env=os.environ | variables,
            stdout=output,
            stderr=output,
        )
        stack.callback(process.wait)
        stack.callback(process.terminate)
        try:
            links = [stack.enter_context(referee.accept()[0]) for _ in range(ranks)]
            files = [stack.enter_context(link.makefile("rw")) for link in links]
            yield Player(files, launched)
        except Exception:
            print((folder / "output").read_text(), file=sys.stderr)
            raise
