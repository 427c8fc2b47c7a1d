"""Going on from the checkpoint of a plain script."""

from typing import Any

from runtime.core.names import State
from runtime.run.state import Run
from runtime.slots import has, spec


def by_rank(state: Any) -> list[Any]:
    """A plain script for one process saves its own state, and not a list."""
    return state if isinstance(state, list) else [state]


def plain_optimizer(saved: State, layout: list[Any]) -> State:
    kind, *groups = layout
    names = [name for group in groups for name, _ in group]
    return saved | {"type": kind, "names": names}


def plain_average(plain: State, run: Run) -> State:
    """A plain script's average is a second model."""
    names = [*run.ema.average]
    if has.ema_buffers:
        names += run.ema.buffers.average
    updates = plain["meta"]["iter"]
    if has.accumulates:
        updates //= spec.accumulate
    return {"raw": {name: plain["trained"][name] for name in names}, "updates": updates}


def plain_hooks(ranks: list[State], optimizer: State, run: Run) -> State:
    optimizers = optimizer.values() if has.several_optimizers else [optimizer]
    groups = [group for each in optimizers for group in each.get("param_groups", [])]
    initial_lrs = [rates["initial_lr"] for rates in run.hooks.initial_rates]
    is_same = initial_lrs == [group.get("initial_lr") for group in groups]
    return {
        "ranks": [own["states"] for own in ranks],
        "on_device": [own["on_device"] for own in ranks],
        "metrics": ranks[0]["metrics"],
        # A hook may have changed the learning rate for good.
        "initial_rates": run.hooks.initial_rates if is_same else None,
        "rates": [{"lr": group["lr"]} for group in groups],
    }


def plain_progress(plain: State, run: Run) -> State:
    meta = plain["meta"]
    steps = round(meta.get("part_of_epoch", 0) * run.progress.iters_per_epoch)
    progress = {
        "iteration": meta["iter"],
        "epoch": meta["epoch"],
        "sample": steps * run.progress.batch,
        "batch": run.progress.batch,
    }
    if has.plateau:
        history = plain.get("evaluations", {"metrics": []})["metrics"]
        names = history[0] if history else []
        progress["scores"] = {n: tuple(each[n] for each in history) for n in names}
    return progress


def from_plain(plain: State, run: Run) -> State:
    """The same state, as this script would have saved it."""
    saved: State = plain | {
        "state_dict": plain.get("trained", plain["state_dict"]),
        "rank_buffers": [{}],
        "gradients": by_rank(plain.get("gradients", [])),
        "loss": by_rank(plain.get("loss", {})),
        "progress": plain_progress(plain, run),
        "history": {"sizes": {}},
        "run": {"format": 1, "settings": run.settings, "files": [], "origins": []},
    }
    saved["run"]["evaluation_owed"] = False
    if isinstance(plain["layout"], dict):
        saved["optimizer"] = {
            name: plain_optimizer(own, plain["layout"][name])
            for name, own in plain["optimizer"].items()
        }
    else:
        saved["optimizer"] = plain_optimizer(plain["optimizer"], plain["layout"])
    if has.ema:
        if "trained" in plain:
            saved["state_dict"] = plain["state_dict"]
            saved["ema"] = plain_average(plain, run)
    if has.user_hooks:
        if "hooks" in plain:
            saved["hooks"] = plain_hooks(
                by_rank(plain["hooks"]), plain["optimizer"], run
            )
    return saved
