"""Taking a run up again."""

import os
import sys
import zlib
from pathlib import Path

import numpy as np

from runtime.core.names import State, log
from runtime.core.world import on_main, world
from runtime.guards.repairs import set_aside
from runtime.run.initial_weights import load_weights
from runtime.run.plain_checkpoints import from_plain
from runtime.run.state import Run
from runtime.scale.parallel import reopen_window
from runtime.scale.sharding import shard_checkpoint
from runtime.slots import args, has, spec
from runtime.storage.checkpoints import link_latest, read_checkpoint
from runtime.storage.frozen_weights import put_frozen_back
from runtime.storage.gradients import restore_gradients
from runtime.storage.optimizer_state import restore_optimizer
from runtime.storage.search import (
    newest_whole,
    peek,
    refuse_used_folder,
)
from runtime.storage.sharded_checkpoints import read_sharded
from runtime.storage.weights import restore_loss


def restore(run: Run, saved: State) -> None:
    model, ranks = run.model, saved["rank_buffers"]
    saved["state_dict"].update(ranks[world.rank % len(ranks)])
    if has.user_hooks:
        run.hooks.restore(saved)  # first, since some of the weights may be a hook's
    try:
        model.load_state_dict(saved["state_dict"])
    except RuntimeError as error:
        sys.exit(f"The checkpoint does not fit this model. {error}")
    if has.several_optimizers:
        for name, optimizer in run.optimizer.items():
            restore_optimizer(model, optimizer, saved["optimizer"].get(name, {}))
    else:
        restore_optimizer(model, run.optimizer, saved["optimizer"])
    if (batch := saved["progress"]["batch"]) != run.progress.batch:
        log.warning(f"The global batch changes from {batch} to {run.progress.batch}.")
    vars(run.progress).update(saved["progress"], batch=run.progress.batch)
    run.progress.advance(0)
    vars(run).update(
        saved["history"] | saved["run"], settings=run.settings, flags=run.flags
    )
    if has.distributed:
        run.unlogged = [] if world.rank else run.unlogged  # Rank 0 takes them all over.
    if has.repeats_rates:
        if run.evaluation_owed:  # Its save comes before any step has set the rates.
            run.as_read = {"optimizer": saved["optimizer"]}
    if has.pending_gradients:
        restore_gradients(model, saved.get("gradients", []))
        if has.trains_loss:
            restore_gradients(spec.loss, saved.get("loss_gradients", []))
    if has.schedulers:
        # With new settings, or without a state, they catch up from their start.
        if saved["run"].get("settings") == run.settings:
            for scheduler, state in zip(run.schedulers, saved.get("schedulers", [])):
                scheduler.restore(state)
    if has.reopens_window:
        reopen_window(run.parallel)
    if has.fp16:
        run.scaler.restore(saved.get("scaler"))
    if has.ema:
        run.ema.restore(saved)
    if has.best:
        run.best.load_state_dict(saved.get("best", {}))
    if has.early_stopping:
        run.stalling.load_state_dict(saved.get("early_stopping", {}))
    if has.own_loss:
        restore_loss(spec.loss, saved, run.settings)
    if has.may_stream:
        if run.stream:
            if has.splits_itself:
                key = "ranks and workers of data.split"
                is_same = saved["run"].get("settings", {}).get(key) == run.settings[key]
                run.stream.restore(saved.get("stream_parts", []), is_same)
            else:
                run.stream.place.update(saved.get("stream", {}))


def content_of(start: Path) -> str:
    if has.sharded:
        start = start / "rest.pth" if start.is_dir() else start
        return f"content {zlib.crc32(np.memmap(start, mode='r').data)}"
    else:
        return f"content {zlib.crc32(start.read_bytes())}"


def began_at(start: Path, origins: list[str]) -> bool:
    """Whether the run began at this file, and not at one that it has replaced."""
    is_named = os.path.abspath(start) in origins
    # The project may have been moved since.
    is_named |= os.path.relpath(start, args.work_dir) in origins
    # The run's own files change as it goes on, and older runs kept no content.
    is_own = start.resolve().parent == args.work_dir.resolve()
    knows_content = any(origin.startswith("content ") for origin in origins)
    if is_own or not knows_content or not start.exists():
        return is_named
    return is_named and content_of(start) in origins


def starting_point(settings: State) -> tuple[Path | None, bool]:
    """The checkpoint to go on from, and whether it is one that the user has named."""
    newest = newest_whole()
    if not (
        args.resume_from or spec.named_start if has.named_start else args.resume_from
    ):
        return newest, False
    start = Path(
        args.resume_from or spec.named_start if has.named_start else args.resume_from
    ).expanduser()
    notes = peek(newest).get("run", {}) if newest else {}
    if began_at(start, notes.get("origins", [])) and (
        notes["settings"] == settings or not args.resume_from
        if has.named_start
        else notes["settings"] == settings
    ):
        return newest, False
    return start, True


def resume(run: Run) -> None:
    """Go on from this run's newest checkpoint, or else from the one that is named."""
    if has.never_resumes:
        if not (args.resume_from or run.files):
            on_main(refuse_used_folder)
    path, is_named = on_main(lambda: starting_point(run.settings))
    if not path:
        on_main(lambda: set_aside([], 0))
        if has.loads_parts:
            if not has.trainable_only:
                spec.load_initial_weights(run.model)
                if has.ema:
                    run.ema.restore({})
        elif not has.trainable_only:
            if args.load_from:
                load_weights(run.model, args.load_from, strict=False)
                if has.ema:
                    run.ema.restore({})
        return
    if has.resumes_mmcv:
        if is_named:
            saved = spec.from_mmcv(path, run.model, run.optimizer, run.progress)
            if has.sharded:
                saved = shard_checkpoint(run.model, saved)
        else:
            saved = (
                read_sharded(path, run.model) if has.sharded else read_checkpoint(path)
            )
    else:
        saved = read_sharded(path, run.model) if has.sharded else read_checkpoint(path)
    if "experiment" in saved:
        if not is_named:
            remedy = f"Give another --work-dir, or --resume-from {path} to go on."
            sys.exit(f"{path} is a plain script's. {remedy}")
        saved = from_plain(saved, run)
    if saved.get("run", {}).get("format") != 1:
        sys.exit(f"{path} holds no run to resume. Try --load-from, or `format: mmcv`.")
    old, new = saved["run"].get("settings", run.settings), run.settings
    keys = [key for key in sorted(old | new) if old.get(key) != new.get(key)]
    changes = "".join(f"\n  {key}: {old.get(key)} -> {new.get(key)}" for key in keys)
    if changes and not is_named:
        remedy = f"Give another --work-dir, or --resume-from {path} to accept them."
        sys.exit(f"These settings differ from the checkpoint's:{changes}\n{remedy}")
    if is_named:
        saved["run"]["origins"] += [
            os.path.abspath(path),
            content_of(path),
        ]
        # This spelling stays the same when the project is moved.
        saved["run"]["origins"].append(os.path.relpath(path, args.work_dir))
        saved["progress"]["ended_early"] = False
        if has.drops_optimizer:
            saved["optimizer"] = saved["optimizer"] if spec.keeps_optimizer else {}
    if path.resolve().parent != args.work_dir.resolve():  # Its files are not here.
        saved["run"]["files"], saved["history"]["sizes"] = [], {}
    if not saved["run"]["files"] and path.resolve().parent == args.work_dir.resolve():
        saved["run"]["files"] = [path.resolve().name]
    if has.trainable_only:
        put_frozen_back(run.model, saved, path)
    restore(run, saved)
    for name, value in saved["run"].get("flags", {}).items():
        if run.flags.get(name, value) != value:
            change = f"{name} was {value!r} for {path}, and is {run.flags[name]!r} now"
            if run.progress.finished and not is_named:
                sys.exit(f"That run has finished: {change}. Give another --work-dir.")
            log.warning(f"WARNING: {change}. The run goes on from there.")
    if is_named:
        keep = [*run.files, path.resolve().name] if run.files else []
        on_main(lambda: set_aside(keep, run.progress.iteration))
    if has.best:
        # A score counts only on the same data, and while its file is here.
        if set(keys) & spec.val_keys or not (args.work_dir / "best.pth").exists():
            run.best.score = None
    if has.early_stopping:
        if set(keys) & spec.val_keys:
            run.stalling.score = None
    if not has.sharded:
        if not is_named and path.name != "latest.pth":
            on_main(lambda: link_latest(path.name))
    if changes:
        log.warning(f"Going on with new settings:{changes}")
    log.info(f"Resumed from {path} at iteration {run.progress.iteration}.")
