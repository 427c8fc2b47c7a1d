"""Resuming from the checkpoint of a plain script."""

from typing import Any

import torch

from runtime.checkpoints.optimizer_state import each_optimizer
from runtime.core.names import State
from runtime.core.progress import Progress


def by_rank(state: Any) -> list[Any]:
    """A plain script for one process saves its own state, and not a list."""
    return state if isinstance(state, list) else [state]


def plain_optimizer(saved: State, layout: Any) -> State:
    if isinstance(layout, dict):
        return {name: plain_optimizer(own, layout[name]) for name, own in saved.items()}
    kind, *groups = layout
    names = [name for group in groups for name, _ in group]
    return {"state": saved["state"], "type": kind, "names": names}


def plain_average(plain: State) -> State:
    """A plain script's `state_dict` is the average, beside the `trained` model."""
    raw = {
        name: value
        for name, value in plain["trained"].items()
        if torch.is_tensor(value) and not value.is_sparse
        if not value.equal(plain["state_dict"][name])
    }
    return {"raw": raw, "updates": plain["ema"]["updates"]}


def plain_hooks(plain: State) -> State:
    ranks = by_rank(plain["hooks"])
    optimizers = each_optimizer(plain["optimizer"])
    groups = [group for each in optimizers for group in each["param_groups"]]
    return {
        "ranks": [own["states"] for own in ranks],
        "on_device": [own["on_device"] for own in ranks],
        "metrics": ranks[0]["metrics"],
        "initial_rates": [{"initial_lr": group.get("initial_lr")} for group in groups],
        "rates": [{"lr": group["lr"]} for group in groups],
    }


def plain_progress(plain: State, progress: Progress) -> State:
    meta = plain["meta"]
    steps = round(meta.get("part_of_epoch", 0) * progress.iters_per_epoch)
    evaluations = plain.get("evaluations", {}).get("metrics", [])
    names = evaluations[0] if evaluations else []
    return {
        "iteration": meta["iter"],
        "epoch": meta["epoch"],
        "sample": steps * progress.batch,
        "batch": progress.batch,
        "scores": {name: tuple(each[name] for each in evaluations) for name in names},
    }


def from_plain(plain: State, progress: Progress, averages: bool) -> State:
    """The same state, as this script would have saved it."""
    saved = plain | {
        "optimizer": plain_optimizer(plain["optimizer"], plain["layout"]),
        "gradients": by_rank(plain.get("gradients", [])),
        "loss": by_rank(plain.get("loss", {})),
        "progress": plain_progress(plain, progress),
        "history": {},
        "run": {"format": 1},
    }
    if "trained" in plain and averages:
        saved["ema"] = plain_average(plain)
    elif "trained" in plain:
        saved["state_dict"] = plain["trained"]
    if "hooks" in plain:
        saved["hooks"] = plain_hooks(plain)
    return saved
