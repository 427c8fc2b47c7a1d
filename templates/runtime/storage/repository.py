"""The git repository of the launch folder."""

import subprocess


def git(*words: str) -> bytes:
    """Empty without git, or outside a repository."""
    command = ["git", "--no-optional-locks", *words]
    try:
        return subprocess.check_output(command, stderr=subprocess.DEVNULL)
    except (OSError, subprocess.CalledProcessError):
        return b""
