"""Sharing this machine's GPUs and ports out among the runs."""

import os
import random
import re
import socket
import subprocess
from collections.abc import Collection
from contextlib import suppress

# Below the ports that the system hands out by itself, which any connection could take
# while torchrun is still starting.
PORTS = range(20000, 29000)


def gpu_variables() -> list[str]:
    """Those that torch may go by. Under ROCm it reads HIP's first, and Slurm sets several."""
    own = ("HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES")
    found = [name for name in own if name in os.environ]
    return found or [own[0] if "ROCR_VISIBLE_DEVICES" in os.environ else own[1]]


def listed_gpus() -> list[str]:
    """Where a GPU is cut into MIG slices, each of those serves a run."""
    try:
        listed = subprocess.run(
            ["nvidia-smi", "-L"], capture_output=True, check=True, timeout=120
        ).stdout.decode(errors="replace")
    except (OSError, subprocess.SubprocessError):
        return []
    slices = re.findall(r"\(UUID: (MIG-[^)]+)\)", listed)
    count = len(re.findall(r"^GPU ", listed, re.MULTILINE))
    return slices or list(map(str, range(count)))


def visible_gpus() -> list[str]:
    """As `gpu_variables` name them. Asking torch would take seconds."""
    if (named := os.getenv(gpu_variables()[0])) is not None:
        names = [name.strip() for name in named.split(",")]
        # CUDA reads the list up to the first entry that names no device.
        ends = (n for n, name in enumerate(names) if name[:1] in ("", "-"))
        return names[: next(ends, None)]
    if (of_rocm := os.getenv("ROCR_VISIBLE_DEVICES")) is not None:
        # HIP counts within that list.
        return [str(n) for n, name in enumerate(of_rocm.split(",")) if name]
    return listed_gpus()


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
        return dict.fromkeys(gpu_variables(), ",".join(names)) if picked else {}


def free_port(taken: Collection[int]) -> int:
    """At random, since another command may be looking for one too."""
    for port in random.SystemRandom().sample(PORTS, 200):
        with suppress(OSError), socket.socket() as probe:
            probe.bind(("", port))
            if port not in taken:
                return port
    raise OSError(0, f"no port is free from {PORTS.start} to {PORTS.stop}")
