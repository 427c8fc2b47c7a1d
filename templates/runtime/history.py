"""The record of a run: console lines, text logs and JSON lines."""

import json
import math
import re
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

from runtime.errors import RunError, log
from runtime.files import append_line
from runtime.losses import Losses
from runtime.means import Means
from runtime.progress import Progress, State
from runtime.stopping import stop
from runtime.world import world

LOG_FILES = ("train.log", "train.log.json", "eval.log")


def describe(values: Mapping[str, Any]) -> str:
    words = []
    for name, value in values.items():
        if isinstance(value, Mapping):
            words.append(f"{name} ({describe(value)})")
        elif value is not None:
            words.append(
                f"{name} {value:.4g}" if isinstance(value, float) else f"{name} {value}"
            )
    return "  ".join(words)


class History:
    """Keeps losses on their device until a line is due, so no step waits for them."""

    def __init__(
        self,
        folder: Path,
        progress: Progress,
        batches: Any,
        read_rates: Callable[[], State],
    ) -> None:
        self.folder, self.progress, self.batches = folder, progress, batches
        self.read_rates, self.rates = read_rates, read_rates()
        self.trackers: list[Callable[[State], None]] = []
        self.unlogged: list[tuple[int, int, int, Losses]] = []
        self.sizes: dict[str, int] = {}

    def start(self) -> None:
        world.on_main(self.rewind)
        self.bar = tqdm(
            total=self.progress.last_iteration,
            initial=self.progress.iteration,
            leave=False,
            disable=True if world.rank else None,  # None: shown on a terminal alone
        )
        self.clock = (self.progress.iteration, time.perf_counter(), 0.0)

    def rewind(self) -> None:
        """Drop the records that came after the checkpoint; they are about to repeat."""
        for name in LOG_FILES:
            if (self.folder / name).exists():
                with (self.folder / name).open("r+b") as file:
                    kept = file.seek(min(self.sizes.get(name, 0), file.seek(0, 2)))
                    later = file.read() if name == "train.log" else b""
                    file.seek(kept)
                    file.write(re.sub(rb"(?m)^\S+ \S+ (train|val) .*\n", b"", later))
                    file.truncate()
        path = self.folder / "train.log.json"
        if not path.exists() or not path.stat().st_size:
            header = {"torch": str(torch.__version__), "world_size": world.size}
            append_line(path, json.dumps(header))

    def add(self, losses: Losses) -> None:
        values = {
            k: v.detach() if isinstance(v, Tensor) else v for k, v in losses.items()
        }
        step = self.progress.iteration + 1
        self.unlogged.append((step, world.rank, self.batches.size, values))
        self.rates = self.read_rates()
        self.bar.update()

    def checked_losses(self) -> list[tuple[int, int, int, Losses]]:
        """The unlogged losses of all ranks. One that is not finite ends the run."""
        own = [
            (*row[:3], {k: float(v) for k, v in row[3].items()})
            for row in self.unlogged
        ]
        rows = sorted(
            (row for rows in world.gather(own) for row in rows), key=lambda row: row[:2]
        )
        for step, rank, _, values in rows:
            bad = [
                f"{k} is {v}"
                for k, v in values.items()
                if "loss" in k and not math.isfinite(v)
            ]
            if bad:
                raise RunError(
                    f"Non-finite loss at iteration {step} on rank {rank}: {', '.join(bad)}."
                )
        stop.next_vote = 0  # The ranks are in step now, so a vote is cheap.
        return rows

    def write(self, **counts: int) -> None:
        means = Means()
        for _, _, size, values in self.checked_losses():
            means.add({k: v for k, v in values.items() if math.isfinite(v)}, size)
        self.unlogged.clear()
        before, now = self.clock, (
            self.progress.iteration,
            time.perf_counter(),
            self.batches.waited,
        )
        steps, seconds, waited = (
            new - old for new, old in zip(now, before, strict=True)
        )
        self.clock = now
        values = self.rates | means.result() | counts
        values |= {"time": seconds / steps, "data_time": waited / steps}
        if world.device.type == "cuda":
            values["memory"] = torch.cuda.max_memory_allocated() // 2**20
        eta = (self.progress.last_iteration - self.progress.iteration) * values["time"]
        self.record(
            "train", values, f"{describe(values)}  eta {tqdm.format_interval(eta)}"
        )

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
            append_line(
                self.folder / "train.log.json", json.dumps(record, default=float)
            )
            for tracker in self.trackers:
                tracker(record)

    def save(self) -> State:
        paths = [self.folder / name for name in LOG_FILES]
        sizes = {path.name: path.stat().st_size for path in paths if path.exists()}
        saved = {"unlogged": self.checked_losses(), "rates": self.rates, "sizes": sizes}
        return {"history": saved}

    def restore(self, checkpoint: State) -> None:
        vars(self).update(checkpoint.get("history", {}))
        if world.rank:
            self.unlogged = []
