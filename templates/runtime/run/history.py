"""The lines of the logs."""

import math
import sys
import time
from collections import Counter
from typing import Any

import torch
from tqdm import tqdm

from runtime.core.names import State, log
from runtime.core.stopping import stop
from runtime.core.world import world
from runtime.run.state import Run
from runtime.slots import has, spec
from runtime.storage.log_files import append_json, describe, headline


def record_step(run: Run, losses: State) -> None:
    """Losses stay on their device until a line is due, so no step waits for them."""
    values = {k: v.detach() if torch.is_tensor(v) else v for k, v in losses.items()}
    if has.cuda_graphs:
        # The next replay of the graph would overwrite them.
        values = {k: v.clone() if torch.is_tensor(v) else v for k, v in values.items()}
    now = run.progress
    run.unlogged.append((now.iteration + 1, world.rank, now.share, values))
    run.rates = spec.rates(run.optimizer)
    run.bar.update()


def checked_steps(run: Run) -> list[Any]:
    """The steps that are not logged yet. A loss that is not finite ends the run."""
    for *_, values in run.unlogged:
        values.update({name: float(value) for name, value in values.items()})
    if has.distributed:
        ranks, signals = zip(*world.gather((run.unlogged, stop.signalled)))
        steps = sorted(step for own in ranks for step in own)
        stop.next_vote = 0 if any(signals) else stop.next_vote
    else:
        steps = run.unlogged
    for iteration, rank, _, values in steps:
        for name, value in values.items():
            if "loss" in name and not math.isfinite(value):
                sys.exit(f"At iteration {iteration} on rank {rank}: {name} is {value}.")
    return steps


def log_record(run: Run, mode: str, values: State) -> None:
    """As in mmcv's logs, `epoch` and `iter` count from 1."""
    now = run.progress
    if has.validates_first:
        epoch = now.epoch + (now.sample > 0 or now.iteration == 0)
        inner = (
            now.inner_iter or min(now.iters_per_epoch, now.iteration)
            if has.by_epoch
            else now.iteration
        )
    elif has.by_epoch:
        epoch = now.epoch + (now.sample > 0)
        inner = now.inner_iter or now.iters_per_epoch
    else:
        epoch, inner = now.epoch + (now.sample > 0), now.iteration
    text = describe(headline(values) if mode == "val" else values)
    if mode == "train":
        text += f"  eta {tqdm.format_interval(values['time'] * now.iters_left)}"
    log.info(f"{mode} epoch {epoch}  iter {inner}  {text}")
    if world.rank == 0:
        place = {"mode": mode, "epoch": epoch, "iter": inner, "step": now.iteration}
        record = place | {"lr": run.rates["lr"]} | values
        if has.optional_rates:
            record = {key: value for key, value in record.items() if value is not None}
        append_json(record)
        if has.trackers:
            for tracker in run.trackers:
                tracker(record)


def log_losses(run: Run) -> None:
    """One line, with the means over the samples and ranks since the last one."""
    totals, counts = Counter[str](), Counter[str]()
    for _, _, samples, values in checked_steps(run):
        if has.models_losses:
            samples = values.pop("num_samples", samples)
        for name, value in values.items():
            if (
                math.isfinite(value) and samples
                if has.models_losses
                else math.isfinite(value)
            ):
                totals[name] += value * samples
                counts[name] += samples
    values = run.rates | {name: totals[name] / counts[name] for name in totals}
    if has.fp16:
        values["skipped"] = int(run.scaler.skipped)
    before, run.logged_at = run.logged_at, (run.progress.iteration, time.perf_counter())
    steps = run.progress.iteration - before[0]
    values["time"], run.unlogged = (run.logged_at[1] - before[1]) / steps, []
    values["data_time"], run.progress.waited = run.progress.waited / steps, 0.0
    if world.device.type == "cuda":
        values["memory"] = torch.cuda.max_memory_allocated() // 2**20
    log_record(run, "train", values)
