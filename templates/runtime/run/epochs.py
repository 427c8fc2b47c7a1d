"""The start and the end of training."""

import time
from collections.abc import Iterator
from contextlib import ExitStack

from torch import nn
from tqdm import tqdm

from parts.base.warning import warn_once
from parts.training.optimizers import trainable
from runtime.core.names import log
from runtime.core.stopping import stop
from runtime.core.world import on_main, world
from runtime.guards.source import record_source
from runtime.run.provenance import record_start
from runtime.run.resuming import resume
from runtime.run.saving import save
from runtime.run.state import Run
from runtime.run.work_folder import write_status
from runtime.slots import args, has, spec
from runtime.step.optimizers import log_parameters, warn_of_untrained
from runtime.step.profiling import make_profiler
from runtime.storage.background import writer
from runtime.storage.log_files import rewind_logs

cleanup = ExitStack()


def epochs_left(run: Run) -> Iterator[int]:
    """Takes up the logs and an open evaluation, counts epochs, and keeps the status."""
    progress = run.progress
    on_main(lambda: record_start(progress.iteration, progress.finished))
    if progress.finished and not run.evaluation_owed:
        write_status("finished")
        log.info(f"The run has finished at iteration {progress.iteration}.")
        return
    on_main(lambda: record_source(progress.iteration))
    on_main(lambda: rewind_logs(run.sizes))
    write_status("running")
    log.info("The model and the loader are ready.")
    devices = f"{world.size} x {world.device.type}, global batch {progress.batch}"
    log.info(f"Training in {args.work_dir} on {devices}.")
    log_parameters(run.model, spec.groups)
    if has.chooses_parameters:
        warn_of_untrained(run.model, spec.groups)
    if has.plateau:
        if args.no_validate:
            warn_once("With --no-validate, `policy: plateau` never lowers the rate.")
    if has.foreign_loss:
        if isinstance(spec.loss, nn.Module) and trainable(spec.loss):
            warn_once("The parameters of `loss` do not train: see `include_loss`.")
    if has.open_ended_schedule:
        for key, (count, length) in spec.schedule_reaches.items():
            if count >= length:
                warn_once(f"`{key}` has {count}, and the run ends at {length}.")
    total = progress.iteration + progress.iters_left
    hidden = True if world.rank else None  # None: shown on a terminal alone
    run.bar = tqdm(total=total, initial=progress.iteration, leave=False, disable=hidden)
    if has.trackers:
        if world.rank == 0 and not args.smoke:
            for tracker in spec.trackers:
                opened = tracker(args.work_dir, progress.iteration, vars(args))
                run.trackers.append(cleanup.enter_context(opened))
    if has.profiler:
        run.profiler = cleanup.enter_context(make_profiler())
    run.logged_at = (progress.iteration, time.perf_counter())
    if has.user_hooks:
        run.hooks.begin()
    if has.validates_first:
        run.rates = run.rates or spec.rates(run.optimizer)
    if has.validates:
        if run.evaluation_owed:  # The run was stopped in the middle of one.
            spec.validate(run)
            if has.validates_first:
                if progress.iteration:
                    save(run)
            else:
                save(run)
            if has.repeats_rates:
                run.as_read = {}
    while not (progress.finished or stop.agreed):
        yield progress.epoch
        if has.may_unfreeze_untrained:
            warn_of_untrained(run.model, spec.groups)
    finished = (
        progress.finished and not run.evaluation_owed
        if has.validates
        else progress.finished
    )
    if has.user_hooks:
        if finished:
            if not has.by_epoch:
                run.hooks.call("after_epoch")
            run.hooks.call("after_run")
    if has.saves_in_background:
        writer.finish()
    run.bar.close()
    if args.smoke:
        resume(run)  # Does the checkpoint load?
    write_status(state := "finished" if finished else "stopped")
    log.info(f"The run has {state} at iteration {progress.iteration}.")
