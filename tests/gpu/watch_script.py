"""`python watch_script.py SCRIPT FLAGS...` runs a script and acts after given updates.

STOP_AT=N sends it SIGTERM. NO_SYNC="A B" makes a host sync an error from A until B.
"""

import os
import runpy
import signal
import sys

import torch
from torch import distributed as dist
from torch.optim.optimizer import register_optimizer_step_post_hook

updates = 0


def after_update(optimizer, *_):
    global updates
    updates += 1
    if updates == 1:
        device = optimizer.param_groups[0]["params"][0].device.type
        backend = dist.get_backend() if dist.is_initialized() else "no backend"
        print(f"watched: {device}, {backend}")
        if dist.is_initialized():
            ranks = torch.ones((), device=device)
            dist.all_reduce(ranks)
            print(f"reduced over {int(ranks)}")
    if str(updates) == os.getenv("STOP_AT"):
        signal.raise_signal(signal.SIGTERM)
    window = os.getenv("NO_SYNC", "").split()
    if str(updates) in window:
        mode = "error" if str(updates) == window[0] else "default"
        torch.cuda.set_sync_debug_mode(mode)
        print(f"sync mode: {mode}")


if __name__ == "__main__":
    register_optimizer_step_post_hook(after_update)
    del sys.argv[0]
    runpy.run_path(sys.argv[0], run_name="__main__")
