"""Machines that lack something. `MACHINE` names the one that a script is to run on."""

import errno
import fcntl
import os
import signal
import sys

import torch
from torch import nn

from toys.faults import trace


def failing(number):
    def fail(*_, **__):
        raise OSError(number, os.strerror(number))

    return fail


def bucket():
    os.symlink = os.link = failing(errno.EOPNOTSUPP)
    fcntl.lockf = os.lockf = failing(errno.ENOSYS)


def windows():
    sys.modules["fcntl"], opening = None, os.open
    os.symlink = failing(errno.EPERM)
    del os.lockf

    def open_no_folder(path, *arguments, **options):
        opener = failing(errno.EACCES) if os.path.isdir(path) else opening
        return opener(path, *arguments, **options)

    os.open = open_no_folder
    for name in ("SIGUSR1", "SIGCHLD", "SIG_BLOCK", "pthread_sigmask"):
        delattr(signal, name)
    torch.utils.data._utils.signal_handling.IS_WINDOWS = True


def mac():
    torch.backends.mps.is_available = lambda: True


def old_torch():
    torch.__version__ = "2.3.1+cu121"


class Follower:
    """A hook whose state is partly on the model's device, and partly not."""

    def before_run(self, runner):
        self.sums = ([torch.zeros_like(runner.model.head.bias)], torch.zeros(3))

    def after_train_iter(self, runner):
        bias = runner.model.head.bias.detach()
        self.sums = ([self.sums[0][0] + bias], self.sums[1] + bias.cpu())

    def state_dict(self):
        return {"sums": self.sums}

    def load_state_dict(self, state):
        self.sums = state["sums"]


class ActivatedNorm(nn.BatchNorm1d):
    def forward(self, values):
        return super().forward(values).relu()


class Asking(nn.Linear):
    def __init__(self):
        super().__init__(4, 3)
        warns = torch.is_deterministic_algorithms_warn_only_enabled()
        trace("deterministic", torch.are_deterministic_algorithms_enabled(), warns)
