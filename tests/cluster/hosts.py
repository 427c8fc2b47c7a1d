"""Two hosts on one machine: namespaces with their own names, joined by a veth pair."""

import os
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest

from lab import environment

ADDRESSES = {"alpha": "10.77.0.1", "beta": "10.77.0.2"}
DIES_WITH_PYTEST = ["setpriv", "--pdeathsig", "KILL"]
OWN_PROCESSES = ["unshare", "--pid", "--fork", "--kill-child", "--mount-proc"]


def require(*programs):
    if missing := [name for name in programs if not shutil.which(name)]:
        pytest.skip(f"needs {', '.join(missing)}")


def require_namespaces():
    require("ip", "unshare", "nsenter", "setpriv")
    if os.geteuid() != 0:
        pytest.skip("needs root, for network namespaces")
    trial = [*OWN_PROCESSES, "--net", "--uts", "ip", "link", "add", "type", "veth"]
    tried = subprocess.run(trial, capture_output=True, text=True, check=False)
    if tried.returncode:
        pytest.skip(f"needs namespaces and veth: {tried.stderr.strip()}")


class Host:
    """Nothing here has a name outside, so it all goes when its processes end."""

    def __init__(self, name, lab):
        self.name, self.lab, self.programs = name, lab, []
        self.env = environment(GLOO_SOCKET_IFNAME=name)
        lines = [f"{address} {host}\n" for host, address in ADDRESSES.items()]
        names = lab.write(f"{name}.hosts", "".join(["127.0.0.1 localhost\n", *lines]))
        boot = f"hostname {name} && mount --bind {shlex.quote(str(names))} /etc/hosts"
        boot += " && ip link set lo up && echo up && exec cat"
        self.holder = subprocess.Popen(
            ["unshare", "--net", "--uts", "--mount", "sh", "-c", boot],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        assert self.holder.stdout.readline() == b"up\n"

    def inside(self, command):
        enter = ["nsenter", f"--target={self.holder.pid}", "--net", "--uts", "--mount"]
        return [*enter, "env", "--chdir", str(self.lab.folder), *map(str, command)]

    def run(self, *command):
        done = subprocess.run(
            self.inside(command),
            env=self.env,
            capture_output=True,
            text=True,
            check=False,
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout.strip()

    def start(self, *command, env=None):
        """A program whose descendants all die with it. Its `output` is a file."""
        output = self.lab.new_file(self.name)
        # torchrun tells agents apart by their process ids, so use some up first.
        reaper = ["bash", "-c", "(:); " * len(self.programs) + '"$@"; exit', "-"]
        with output.open("w") as file:
            program = subprocess.Popen(
                [*DIES_WITH_PYTEST, *self.inside([*OWN_PROCESSES, *reaper, *command])],
                env=self.env | (env or {}),
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=file,
            )
        program.output = output
        self.programs.append(program)
        return program

    def hide(self, folder, size="10m"):
        """Give this host a disk of its own at `folder`."""
        Path(folder).mkdir(exist_ok=True)
        self.run("mount", "-t", "tmpfs", "-o", f"size={size}", "local", folder)

    def crash(self):
        for program in self.programs:
            program.kill()
            program.wait()

    def remove(self):
        self.crash()
        self.holder.communicate()


def connect(first, second):
    peer = ["peer", "name", second.name, "netns", second.holder.pid]
    first.run("ip", "link", "add", "name", first.name, "type", "veth", *peer)
    for host in (first, second):
        host.run("ip", "addr", "add", f"{ADDRESSES[host.name]}/24", "dev", host.name)
        host.run("ip", "link", "set", "dev", host.name, "up")
