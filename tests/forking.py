"""Running scripts in processes forked from one that has imported torch already."""

import atexit
import itertools
import multiprocessing
import os
import pkgutil
import runpy
import signal
import socket
import sys
from contextlib import suppress

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(
    ["forking", "pytest", "torch", "torch._dynamo", "torchvision", "tqdm"]
    + ["torch.distributed.checkpoint", "torch.distributed.fsdp"]
)


# The kernel may give a port of its own range to any socket before a run binds it. These
# lie below that range, and each of pytest's workers has its own.
FIRST_PORT = 11000 + 500 * (int(os.getenv("PYTEST_XDIST_WORKER", "gw0")[2:]) % 16)
PORTS = itertools.cycle(range(FIRST_PORT, FIRST_PORT + 500))


def free_port():
    for port in itertools.islice(PORTS, 500):
        with socket.socket() as probe, suppress(OSError):
            probe.bind(("127.0.0.1", port))
            return port
    raise OSError("No port is free.")


def become(argv, env, cwd, output):
    """Behave like `python ARGV` in a session of its own, as torchrun starts a rank."""
    import torch

    os.setsid()
    signal.signal(signal.SIGINT, signal.default_int_handler)  # `pytest &` ignores it.
    descriptor = os.open(output, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    multiprocessing.set_start_method("fork", force=True)
    torch.set_num_threads(1)
    sys.argv = argv
    if machine := env.get("MACHINE"):
        pkgutil.resolve_name(machine)()
    atexit._clear()
    try:
        runpy.run_path(argv[0], run_name="__main__")
    finally:
        atexit._run_exitfuncs()


def fork(argv, env, cwd, output):
    process = CONTEXT.Process(target=become, args=(argv, env, str(cwd), str(output)))
    process.start()
    return process
