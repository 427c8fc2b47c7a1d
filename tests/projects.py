"""A user's folder, and the command run inside it."""

import os
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from lab import PATIENCE, ROOT
from specgen.cli import main

SPEC = """\
model: {_target_: toys.models.Net}
data:
  train: {_target_: toys.data.Points}
  batch_size: 4
epochs: 2
optimizer: {type: SGD, lr: 0.1}
"""
SPECGEN = [sys.executable, "-m", "specgen"]


@dataclass
class Reply:
    code: int
    out: str
    err: str


def clean_environment(**more):
    """Nothing of the checkout on the path, and none of the developer's git settings."""
    kept = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith("GIT_") and name not in ("PYTHONPATH", "NO_COLOR")
    }
    git = {"GIT_CONFIG_GLOBAL": os.devnull, "GIT_CONFIG_NOSYSTEM": "1"}
    for role in ("AUTHOR", "COMMITTER"):
        git |= {f"GIT_{role}_NAME": "test", f"GIT_{role}_EMAIL": "test@localhost"}
    quiet = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    return kept | git | quiet | {name: str(value) for name, value in more.items()}


def shell(*command, cwd=None, code=0, **env):
    done = subprocess.run(
        list(map(str, command)),
        cwd=cwd,
        env=clean_environment(**env),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
        timeout=2 * PATIENCE,
        check=False,
    )
    assert done.returncode == code, done.stdout
    return done.stdout


def commit(folder):
    shell("git", "init", "--quiet", "--initial-branch=main", cwd=folder)
    shell("git", "add", "--all", cwd=folder)
    shell("git", "commit", "--quiet", "--message=test", cwd=folder)
    return shell("git", "rev-parse", "HEAD", cwd=folder).strip()


def source_files():
    """What git tracks in the checkout, or would at the next `git add`."""
    listed = shell("git", "ls-files", "-z", "-co", "--exclude-standard", cwd=ROOT)
    return [name for name in listed.split("\0") if (ROOT / name).is_file()]


def publish(folder):
    """A git repository of the checkout as it is now. Returns its URL and revision."""
    for name in source_files():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, folder / name)
    return folder.as_uri(), commit(folder)


class Project:
    def __init__(self, folder, capsys):
        self.folder, self.capsys = folder, capsys

    def write(self, name, text=SPEC):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return path

    def edit(self, name, old, new):
        text = Path(name).read_text()
        assert old in text
        self.write(name, text.replace(old, new))

    def snapshot(self):
        return {
            str(path.relative_to(self.folder)): path.is_file() and path.read_bytes()
            for path in self.folder.rglob("*")
        }

    def run(self, *argv, code=0):
        try:
            status = main(list(map(str, argv)))
        except SystemExit as stop:
            status = stop.code
        reply = Reply(status, *self.capsys.readouterr())
        assert reply.code == code, reply
        return reply

    def run_untouched(self, *argv, code=1):
        """The command must leave every file and folder as it was."""
        before = self.snapshot()
        reply = self.run(*argv, code=code)
        assert self.snapshot() == before
        return reply
