"""The lines of the logs."""

import json
import math
import os
import shutil
import sys
import time
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

from runtime.core.names import State, log
from runtime.core.progress import Progress
from runtime.core.stopping import stop
from runtime.core.world import on_main, world
from runtime.folder.text_logs import describe, headline
from runtime.folder.work_folder import WorkFolder
from runtime.step.optimizers import Optimizers, rates_of


def append_record(folder: WorkFolder, record: State) -> None:
    path = folder.own("train.log.json")
    try:
        with path.open("a") as file:
            print(json.dumps(record, default=float), file=file)
    except OSError as error:
        sys.exit(f"Cannot write {path}: {error}")


def rewind_logs(folder: WorkFolder, sizes: dict[str, int]) -> None:
    """Cut off the records that came after a checkpoint, since they are about to repeat."""
    records = folder.own("train.log.json")
    paths = [path for path in (records, folder.own("eval.log")) if path.exists()]
    if not sizes and records.exists() and b'{"mode"' in records.read_bytes():
        aside = folder.make_room()  # No checkpoint here leads up to them.
        for path in paths:
            shutil.copy(path, aside)
    for path in paths:
        os.truncate(path, min(sizes.get(path.name, 0), path.stat().st_size))
    if not (records.exists() and records.stat().st_size):
        header = {"torch": str(torch.__version__), "world_size": world.size}
        append_record(folder, header)


def mean_losses(steps: list[Any]) -> dict[str, float]:
    """Over the samples. A model may count those itself, as `num_samples`."""
    totals = Counter[str]()
    counts = Counter[str]()
    for _, _, share, values in steps:
        samples = values.get("num_samples", share)
        for name, value in values.items():
            if name != "num_samples" and samples and math.isfinite(value):
                totals[name] += value * samples
                counts[name] += samples
    return {name: totals[name] / counts[name] for name in totals}


class History:
    """Keeps each step's losses until a line of the log is due, and writes the lines."""

    def __init__(
        self, folder: WorkFolder, optimizer: Optimizers, progress: Progress
    ) -> None:
        self.folder = folder
        self.optimizer = optimizer
        self.progress = progress
        self.unlogged: list[Any] = []  # an iteration, a rank, its samples and losses
        self.waits: list[float] = []  # for their batches, in seconds
        self.rates: State = {}  # of the latest step
        self.sizes: dict[str, int] = {}  # of the logs, at the checkpoint
        self.track: Callable[[State], None] | None = None
        self.observe: Callable[[list[Any]], None] | None = None  # the logged steps

    def open(self) -> None:
        on_main(lambda: rewind_logs(self.folder, self.sizes))
        self.rates = self.rates or rates_of(self.optimizer)
        done = self.progress.iteration
        total = done + self.progress.iters_left
        is_hidden = True if world.rank else None  # None: shown on a terminal alone
        self.bar = tqdm(total=total, initial=done, leave=False, disable=is_hidden)
        self.folder.cleanup.callback(self.bar.close)
        self.logged_at = time.perf_counter()

    def record_step(self, losses: State) -> None:
        """Losses stay on their device until a line is due, so no step waits for them."""
        values = {
            # A loss may share a large storage, or one that a CUDA graph overwrites.
            name: value.detach().clone() if isinstance(value, Tensor) else value
            for name, value in losses.items()
        }
        progress = self.progress
        self.unlogged.append(
            (progress.iteration + 1, world.rank, progress.share, values)
        )
        self.rates = rates_of(self.optimizer)
        self.bar.update()

    def gather_steps(self) -> list[Any]:
        """All ranks' steps since the last line, with their losses as numbers."""
        for *_, values in self.unlogged:
            values.update({name: float(value) for name, value in values.items()})
        ranks, signals = zip(
            *world.gather((self.unlogged, stop.signalled)), strict=True
        )
        if any(signals):
            stop.next_vote = 0
        return sorted(step for own in ranks for step in own)

    def require_finite(self, steps: list[Any]) -> None:
        for iteration, rank, _, values in steps:
            for name, value in values.items():
                if "loss" in name and not math.isfinite(value):
                    place = f"iteration {iteration} on rank {rank}"
                    sys.exit(f"At {place}: {name} is {value}.")

    def log_losses(self, **counts: int) -> None:
        """One line, with the means over the samples and ranks since the last one."""
        steps = self.gather_steps()
        self.require_finite(steps)
        if self.observe:
            self.observe(steps)
        values = self.rates | mean_losses(steps) | counts
        now = time.perf_counter()
        values["time"] = (now - self.logged_at) / len(self.waits)
        values["data_time"] = sum(self.waits) / len(self.waits)
        if world.device.type == "cuda":
            values["memory"] = torch.cuda.max_memory_allocated() // 2**20
        left = tqdm.format_interval(values["time"] * self.progress.iters_left)
        self.write("train", values, f"{describe(values)}  eta {left}")
        self.unlogged.clear()
        self.waits.clear()
        self.logged_at = now

    def log_evaluation(self, metrics: State) -> None:
        self.folder.write_json("metrics.json", metrics)
        self.write("val", metrics, describe(headline(metrics)))

    def write(self, mode: str, values: State, text: str = "") -> None:
        """As in mmcv's logs, `epoch` and `iter` count from 1."""
        progress = self.progress
        has_ended_epoch = progress.between_epochs and progress.iteration > 0
        epoch = progress.epoch if has_ended_epoch else progress.epoch + 1
        inner = progress.iteration
        if progress.epochs and progress.iteration:
            inner = progress.inner_iter or progress.iters_per_epoch
        if world.rank == 0:
            record = {"mode": mode, "epoch": epoch, "iter": inner}
            record |= {"step": progress.iteration, "lr": self.rates["lr"]} | values
            record = {key: value for key, value in record.items() if value is not None}
            append_record(self.folder, record)
            if self.track:
                self.track(record)
        log.info(f"{mode} epoch {epoch}  iter {inner}  {text or describe(values)}")

    def state_dict(self) -> State:
        logs = self.folder.path.glob("*.log*")
        sizes = {path.name: path.stat().st_size for path in logs}
        return {"unlogged": self.gather_steps(), "rates": self.rates, "sizes": sizes}

    def load_state_dict(self, state: State) -> None:
        if world.rank == 0:  # It takes over those of all ranks.
            self.unlogged = state.get("unlogged", [])
        self.rates = state.get("rates", {})
        self.sizes = state.get("sizes", {})
