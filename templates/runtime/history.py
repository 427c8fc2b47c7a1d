"""The record of a run: console lines, text logs and JSON lines."""

import json
import math
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

from runtime.aliases import Losses, State
from runtime.errors import RunError, log
from runtime.files import append_line
from runtime.log_files import logs_in, rewind_logs
from runtime.means import Means
from runtime.progress import Progress
from runtime.stopping import stop
from runtime.world import world

Step = tuple[int, int, int, Losses]  # iteration, rank, samples, values


def describe(values: Mapping[str, Any]) -> str:
    def show(value: Any) -> str:
        if isinstance(value, Mapping):
            return f"({describe(value)})"
        return f"{value:.4g}" if isinstance(value, float) else str(value)

    return "  ".join(f"{k} {show(v)}" for k, v in values.items() if v is not None)


class History:
    """Keeps losses on their device until a line is due, so no step waits for them."""

    def __init__(
        self, folder: Path, progress: Progress, batches: Any, rates: Callable[[], State]
    ) -> None:
        self.folder, self.progress, self.batches = folder, progress, batches
        self.read_rates, self.rates = rates, rates()
        self.trackers: list[Callable[[State], None]] = []
        self.unlogged: list[Step] = []
        self.sizes: dict[str, int] = {}  # of the logs, when the checkpoint was saved

    def start(self) -> None:
        world.on_main(lambda: rewind_logs(self.folder, self.sizes))
        self.bar = tqdm(
            total=self.progress.last_iteration,
            initial=self.progress.iteration,
            leave=False,
            disable=True if world.rank else None,  # None: shown on a terminal alone
        )
        self.timed_from = (self.progress.iteration, time.perf_counter())

    def add(self, losses: Losses) -> None:
        values = {k: v.detach() if torch.is_tensor(v) else v for k, v in losses.items()}
        step = self.progress.iteration + 1
        self.unlogged.append((step, world.rank, self.batches.size, values))
        self.rates = self.read_rates()
        self.bar.update()

    def checked_steps(self) -> list[Step]:
        """The unlogged steps of all ranks. A loss that is not finite ends the run."""
        for *_, values in self.unlogged:
            values.update({name: float(value) for name, value in values.items()})
        steps = sorted(step for own in world.gather(self.unlogged) for step in own)
        for iteration, rank, _, values in steps:
            for name, value in values.items():
                if "loss" in name and not math.isfinite(value):
                    place = f"iteration {iteration} on rank {rank}"
                    raise RunError(f"Non-finite loss at {place}: {name} is {value}.")
        stop.next_vote = 0  # The ranks are in step now, so a vote is cheap.
        return steps

    def write(self, **counts: int) -> None:
        means, now = Means(), self.progress
        for _, _, samples, values in self.checked_steps():
            means.add({k: v for k, v in values.items() if math.isfinite(v)}, samples)
        values = self.rates | means.result() | counts
        steps = now.iteration - self.timed_from[0]
        values["time"] = (time.perf_counter() - self.timed_from[1]) / steps
        values["data_time"] = self.batches.waited / steps
        if world.device.type == "cuda":
            values["memory"] = torch.cuda.max_memory_allocated() // 2**20
        self.unlogged, self.batches.waited = [], 0.0
        self.timed_from = (now.iteration, time.perf_counter())
        left = values["time"] * (now.last_iteration - now.iteration)
        text = f"{describe(values)}  eta {tqdm.format_interval(left)}"
        self.record("train", values, text)

    def record(self, mode: str, values: State, text: str) -> None:
        """Write one line to every log. As in mmcv, `epoch` and `iter` count from 1."""
        now = self.progress
        epoch = now.epoch + (now.sample > 0 or now.iteration == 0)
        inner = now.inner_iter or min(now.iters_per_epoch, now.iteration)
        place = {"epoch": epoch, "iter": inner if now.epochs else now.iteration}
        if world.rank == 0:
            log.info(f"{mode} {describe(place)}  {text}")
            record = {"mode": mode, **place, "step": now.iteration}
            record |= {k: v for k, v in values.items() if v is not None}
            line = json.dumps(record, default=float)
            append_line(self.folder / "train.log.json", line)
            for tracker in self.trackers:
                tracker(record)

    def save(self) -> State:
        sizes = {path.name: path.stat().st_size for path in logs_in(self.folder)}
        saved = {"unlogged": self.checked_steps(), "rates": self.rates, "sizes": sizes}
        return {"history": saved}

    def restore(self, checkpoint: State) -> None:
        vars(self).update(checkpoint.get("history", {}))
        if world.rank:  # Rank 0 takes over the unlogged steps of all.
            self.unlogged = []
