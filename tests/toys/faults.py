"""Faults and traces that a test switches on through the environment."""

import io
import json
import os
import signal
import time
from collections import Counter
from pathlib import Path

import torch

passes = Counter()


def rank():
    return int(os.getenv("RANK", "0"))


def trip(place):
    """With TRIP="step 3 SIGTERM 1", rank 1 (default 0) signals itself in its third step.

    In place of a signal, `raise` fails, `pause` waits for the file `go`, and `nan`
    makes this return True. With TRIP_ONCE, a restarted process is spared.
    """
    passes[place] += 1
    where, count, action, *who = os.getenv("TRIP", "- 0 -").split()
    if (where, int(count), int(who[0]) if who else 0) != (place, passes[place], rank()):
        return False
    if os.getenv("TRIP_ONCE") and Path("tripped").exists():
        return False
    Path("tripped").touch()
    if action == "raise":
        raise ValueError("planted fault")
    while action == "pause" and not Path("go").exists():
        time.sleep(0.01)
    if action.startswith("SIG"):
        os.killpg(0, getattr(signal, action))
    return action == "nan"


def trace(*values):
    """Append a JSON line to the file that TRACE names."""
    if path := os.getenv("TRACE"):
        with open(path, "a") as file:
            file.write(json.dumps(values) + "\n")


def read_trace(path, kind):
    lines = map(json.loads, Path(path).read_text().splitlines())
    return [line[1:] for line in lines if line[0] == kind]


def with_faulty_saves(model):
    """Make `write` a place to trip at, when half of a checkpoint is on the disk."""
    save = torch.save

    def save_in_halves(value, file):
        content = io.BytesIO()
        save(value, content)
        file.write(content.getvalue()[:1000])
        file.flush()
        trip("write")
        file.write(content.getvalue()[1000:])

    torch.save = save_in_halves
    return model
