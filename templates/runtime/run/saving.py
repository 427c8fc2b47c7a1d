"""Writing a checkpoint."""

import itertools
import sys

import torch

from parts.base.devices import to_cpu, to_device
from runtime.core.names import State
from runtime.core.world import on_main, world
from runtime.data.class_names import classes_of, plain_facts
from runtime.run.history import checked_steps
from runtime.run.state import Run
from runtime.slots import args, has, spec
from runtime.storage.background import store_in_background
from runtime.storage.checkpoints import store
from runtime.storage.frozen_weights import leave_frozen_out
from runtime.storage.gradients import pending_gradients
from runtime.storage.optimizer_state import optimizer_state
from runtime.storage.sharded_checkpoints import store_sharded
from runtime.storage.weights import differing_buffers, loss_state


def save(run: Run, name: str = "") -> None:
    """Write a checkpoint. All ranks call this together."""
    model, now, unlogged = run.model, run.progress, checked_steps(run)
    named = model.named_parameters()
    if has.trains_loss:
        named = itertools.chain(named, spec.loss.named_parameters("loss"))
    bad = [key for key, p in named if p.requires_grad and not p.isfinite().all()]
    if has.distributed:
        bad = max(world.gather(bad))
    if bad:
        sys.exit(f"Not saving: an update has made {bad[0]} non-finite.")
    if has.saves_by_epoch:
        own = f"iter_{now.iteration}" if now.sample else f"epoch_{now.epoch}"
    else:
        own = f"iter_{now.iteration}"
    name = f"{name or own}.pth"
    if has.sharded:
        name = name if name == "best.pth" else name.replace(".pth", ".dcp")
    if has.best:
        if name != "best.pth":
            run.files = [file for file in run.files if file != name] + [name]
    else:
        run.files = [file for file in run.files if file != name] + [name]
    sizes = {path.name: path.stat().st_size for path in args.work_dir.glob("*.log*")}
    place = ("iteration", "epoch", "sample", "batch", "ended_early")
    notes = ("settings", "files", "origins", "flags", "evaluation_owed")
    if has.several_optimizers:
        optimizers = {k: optimizer_state(model, v) for k, v in run.optimizer.items()}
    checkpoint: State = {
        "meta": (
            spec.meta | {"epoch": now.epoch, "iter": now.iteration}
            if has.meta
            else {"epoch": now.epoch, "iter": now.iteration}
        ),
        "state_dict": model.state_dict(),
        "rank_buffers": differing_buffers(model) if has.distributed else [{}],
        "optimizer": (
            optimizers
            if has.several_optimizers
            else optimizer_state(model, run.optimizer)
        ),
        "progress": {key: getattr(now, key) for key in place},
        "history": {"unlogged": unlogged, "rates": run.rates, "sizes": sizes},
        "run": {key: getattr(run, key) for key in notes} | {"format": 1},
    }
    if classes := classes_of(run.train_set):
        checkpoint["meta"].setdefault("CLASSES", classes)
    if has.mmengine_model:
        if facts := getattr(run.train_set, "metainfo", None):
            checkpoint["meta"].setdefault("dataset_meta", plain_facts(facts))
    if has.mmcv_data:
        if (palette := getattr(run.train_set, "PALETTE", None)) is not None:
            checkpoint["meta"].setdefault("PALETTE", plain_facts(palette))
    if has.plateau:
        checkpoint["progress"]["scores"] = now.scores
    if has.schedulers:
        checkpoint["schedulers"] = [scheduler.state() for scheduler in run.schedulers]
    if has.repeats_rates:
        checkpoint |= run.as_read
    if has.user_hooks:
        checkpoint["hooks"] = run.hooks.state()
    if has.pending_gradients:
        checkpoint["gradients"] = pending_gradients(model)
        if has.trains_loss:
            checkpoint["loss_gradients"] = pending_gradients(spec.loss)
    if has.fp16:
        checkpoint["scaler"] = run.scaler.state_dict() | {
            "skipped": int(run.scaler.skipped)
        }
    if has.ema:
        checkpoint |= run.ema.state()
    if has.trainable_only:
        leave_frozen_out(checkpoint, run.frozen)
    if has.best:
        checkpoint["best"] = run.best.state_dict()
    if has.early_stopping:
        checkpoint["early_stopping"] = run.stalling.state_dict()
    if has.own_loss:
        checkpoint["loss"] = loss_state(spec.loss)
    if has.may_stream:
        if run.stream:
            if has.splits_itself:
                checkpoint["stream_parts"] = world.gather(run.stream.place)
            else:
                checkpoint["stream"] = run.stream.place
    if has.sharded:
        store_sharded(name, checkpoint, now.finished)
    elif has.saves_in_background:
        store_in_background(name, checkpoint)
    elif has.distributed:
        on_main(lambda: store(name, to_cpu(checkpoint)))
    elif world.rank == 0:
        store(name, to_device(checkpoint, torch.device("cpu")))
    if has.keep:
        run.files = run.files[-max(spec.keep, 0) :]
