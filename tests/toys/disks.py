"""Disks that stall, fill up or lose their power while a checkpoint is written."""

import errno
import os
import re
import time

import torch

from toys.faults import rank, trip


def watched(model):
    """Make `serialize` and `disk` places to trip at.

    `serialize` comes before a rank's first tensor is written, and `disk` before each
    step that syncs, renames or deletes a part of a checkpoint.
    """

    def watch(function):
        def step(first, *others, **options):
            name = (
                os.readlink(f"/proc/self/fd/{first}") if type(first) is int else first
            )
            if re.search(r"\.pth|\.dcp|\.outdated|\.latest|latest\.tmp", str(name)):
                trip("disk")
            return function(first, *others, **options)

        return step

    for name in ("fsync", "rename", "replace", "unlink", "rmdir"):
        setattr(os, name, watch(getattr(os, name)))
    return before_serializing(model, lambda: trip("serialize"))


def before_serializing(model, action):
    save = torch.save

    def write(value, file, **options):
        if not options:  # Pickling a tensor for another rank comes here too, with some.
            action()
        save(value, file, **options)

    torch.save = write
    return model


def filling(model):
    """The disk of the rank that FULL names is full."""

    def write():
        if os.getenv("FULL") == str(rank()):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    return before_serializing(model, write)


def slow(model, seconds):
    """Rank 0's first write takes `seconds`."""
    delays = [seconds] if rank() == 0 else []
    return before_serializing(model, lambda: delays and time.sleep(delays.pop()))
