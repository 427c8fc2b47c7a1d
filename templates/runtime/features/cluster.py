"""Launches that span machines"""

import os
import subprocess
import sys
import time
import uuid
from datetime import timedelta
from pathlib import Path

from torch import distributed as dist

from runtime.core.world import on_main, world


def adopt_srun() -> None:
    """Give a task of srun the variables that torchrun would have set."""
    environ = os.environ
    if "RANK" in environ or int(environ.get("SLURM_STEP_NUM_TASKS", "1")) == 1:
        return
    if "MASTER_ADDR" not in environ:
        command = ["scontrol", "show", "hostnames", environ["SLURM_STEP_NODELIST"]]
        environ["MASTER_ADDR"] = subprocess.check_output(command, text=True).split()[0]
    # Jobs and steps that share a node must not share a port.
    step = int(environ["SLURM_JOB_ID"]) * 7 + int(environ["SLURM_STEP_ID"])
    environ.setdefault("MASTER_PORT", str(20000 + step % 10000))
    environ["RANK"] = environ["SLURM_PROCID"]
    environ["WORLD_SIZE"] = environ["SLURM_STEP_NUM_TASKS"]
    # --gpus-per-task shows each task its own device alone.
    sees_one = "," not in environ.get("CUDA_VISIBLE_DEVICES", ",")
    environ["LOCAL_RANK"] = "0" if sees_one else environ["SLURM_LOCALID"]


def connect_nodes(timeout: timedelta) -> tuple[dist.Store, int, int]:
    """The launcher's store, under a prefix that no earlier attempt has used.

    Each node counts its own restarts, so the ranks have to agree on the prefix. Rank 0
    answers whatever greeting it finds, and a stale one is never confirmed.
    """
    store, rank, size = next(dist.rendezvous("env://", timeout=timeout))
    token = uuid.uuid4().hex
    if rank > 0:
        store.set(f"greeting/{rank}", token)
        token = store.get(f"answer/{token}").decode()
        store.add(f"{token}/confirmed/{rank}", 1)
        return dist.PrefixStore(token, store), rank, size
    deadline = time.monotonic() + timeout.total_seconds()
    for peer in range(1, size):
        while not store.add(f"{token}/confirmed/{peer}", 0):
            store.set(f"answer/{store.get(f'greeting/{peer}').decode()}", token)
            if time.monotonic() > deadline:
                sys.exit(f"Rank {peer} did not join within {timeout}.")
            time.sleep(0.01)
    return dist.PrefixStore(token, store), rank, size


def require_shared(folder: Path) -> None:
    """Refuse a work folder that some node cannot see."""
    probe = folder / on_main(lambda: f".probe-{uuid.uuid4().hex}")
    on_main(probe.touch)
    # A network file system may take a moment to show a new file.
    deadline = time.monotonic() + 10
    while not probe.exists() and time.monotonic() < deadline:
        time.sleep(0.2)
    blind = [rank for rank, seen in enumerate(world.gather(probe.exists())) if not seen]
    on_main(probe.unlink)
    if blind:
        sys.exit(
            f"Ranks {blind} cannot see {folder}, which every rank reads and writes. "
            "Give --work-dir a folder on a file system that all nodes share."
        )
