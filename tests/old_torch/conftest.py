"""Scripts are rendered here, and run by the interpreter of an old environment."""

import subprocess
from pathlib import Path

import pytest

import lab as lab_module

ENVIRONMENTS = Path(__file__).resolve().parents[2] / ".venv-torch"


class Process(subprocess.Popen):
    """With the two names of a forked one."""

    def is_alive(self):
        return self.poll() is None

    @property
    def exitcode(self):
        return self.poll()


@pytest.fixture(params=["1.13", "2.4"])
def version(request, monkeypatch):
    python = ENVIRONMENTS / request.param / "bin/python"

    def start(argv, env, cwd, output):
        if env.get("ON_TODAYS_TORCH"):
            return fork(argv, env, cwd, output)
        with open(output, "ab") as file:
            streams = {"stdout": file, "stderr": file}
            return Process(
                [python, *argv], env=env, cwd=cwd, start_new_session=True, **streams
            )

    fork = lab_module.fork
    monkeypatch.setattr(lab_module, "fork", start)
    return request.param
