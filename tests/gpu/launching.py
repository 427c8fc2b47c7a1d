"""Launching the committed scripts on the GPU, or on the CPU as a rehearsal."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).resolve().parents[2]
DEVICE = os.getenv("SPECGEN_TEST_DEVICE", "cuda")
HAS_CUDA = DEVICE == "cuda" and torch.cuda.is_available()
TORCHRUN = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
needs_cuda = pytest.mark.skipif(not HAS_CUDA, reason="needs a CUDA device")
needs_two = pytest.mark.skipif(
    HAS_CUDA and torch.cuda.device_count() < 2, reason="needs two CUDA devices"
)


def launch(name, work, *flags, launcher=(), **env):
    script = ROOT / "generated" / name / "train.py"
    command = [sys.executable, *launcher, Path(__file__).with_name("watch_script.py")]
    command += [script, "--work-dir", work, "--device", DEVICE, *flags]
    return subprocess.run(
        command,
        cwd=ROOT,
        env=os.environ | env,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=600,
        check=False,
    )


def train(*arguments, **options):
    done = launch(*arguments, **options)
    assert done.returncode == 0, done.stdout
    return done.stdout
