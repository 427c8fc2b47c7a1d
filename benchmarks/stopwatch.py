"""The part of a model that times whichever loop runs it. `players` is the other end."""

import os
import re
import socket
import time
from pathlib import Path

import torch


def peak_mib() -> float:
    """Not from `getrusage`, whose peak includes that of the launching process."""
    status = Path("/proc/self/status").read_text()
    return int(re.findall(r"VmHWM:\s*(\d+)", status)[0]) / 1024


class Stopwatch:
    """Reports at the first step and after each turn, and then waits for the next turn."""

    def __init__(self) -> None:
        self.turn = int(os.getenv("TURN", "0"))
        self.steps = 0
        self.started = time.perf_counter()
        if self.turn:
            self.referee = socket.socket(socket.AF_UNIX)
            self.referee.connect(os.environ["REFEREE"])

    def step(self) -> None:
        if self.turn and self.steps % self.turn == 0:
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()
            seconds = time.perf_counter() - self.started
            self.referee.sendall(f"{seconds} {peak_mib()}\n".encode())
            self.referee.recv(1)
            self.started = time.perf_counter()
        self.steps += 1
