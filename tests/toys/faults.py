"""Faults and traces that a test switches on through the environment."""

import json
import os
import signal
import time
from collections import Counter
from pathlib import Path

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
