"""Sharing this machine's GPUs and ports out among the runs."""

import os
import random
import socket
import subprocess
from collections.abc import Collection
from contextlib import suppress

# Below the ports that the system hands out by itself, which any connection could take
# while torchrun is still starting.
PORTS = range(20000, 29000)


def visible_gpus() -> list[str]:
    """As `CUDA_VISIBLE_DEVICES` names them. Asking torch would take seconds."""
    if (named := os.getenv("CUDA_VISIBLE_DEVICES")) is not None:
        names = [name.strip() for name in named.split(",")]
        # CUDA reads the list up to the first entry that names no device.
        ends = (n for n, name in enumerate(names) if name[:1] in ("", "-"))
        return names[: next(ends, None)]
    try:
        listed = subprocess.run(
            ["nvidia-smi", "-L"], capture_output=True, check=True, timeout=120
        ).stdout
    except (OSError, subprocess.SubprocessError):
        return []
    count = sum(line.startswith(b"GPU ") for line in listed.splitlines())
    return list(map(str, range(count)))


class Gpus:
    """Each entry of `names` serves one run at a time. A GPU may be listed twice."""

    def __init__(self, names: list[str]) -> None:
        self.names = names
        self.distinct = list(dict.fromkeys(names))

    def pick(self, wanted: int | list[int], busy: list[str]) -> list[str] | None:
        """The GPUs for a run, or None while they are not free."""
        if not self.names:  # The scripts fall back on the CPU, or say why not.
            return []
        free = [n for n in self.distinct if busy.count(n) < self.names.count(n)]
        if isinstance(wanted, list):
            own = [self.distinct[i] for i in wanted if i < len(self.distinct)]
            return own if len(own) == len(wanted) and set(own) <= set(free) else None
        return sorted(free, key=busy.count)[:wanted] if len(free) >= wanted else None

    def shown_to(self, wanted: int | list[int], picked: list[str]) -> dict[str, str]:
        """A script with a list of ids picks its own among all of them."""
        names = self.distinct if isinstance(wanted, list) else picked
        return {"CUDA_VISIBLE_DEVICES": ",".join(names)} if picked else {}


def free_port(taken: Collection[int]) -> int:
    """At random, since another command may be looking for one too."""
    for port in random.SystemRandom().sample(PORTS, 200):
        with suppress(OSError), socket.socket() as probe:
            probe.bind(("", port))
            if port not in taken:
                return port
    raise OSError(0, f"no port is free from {PORTS.start} to {PORTS.stop}")
