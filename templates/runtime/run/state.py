"""What a run consists of."""

from dataclasses import dataclass, field
from typing import Any

from torch import nn

from parts.schedules.schedulers import Scheduler
from parts.scoring.best import Best
from runtime.core.names import State
from runtime.core.progress import Progress
from runtime.slots import has, spec
from runtime.step.ema import MovingAverage
from runtime.step.hooks import Hooks
from runtime.step.precision import LossScaler


@dataclass
class Run:
    """A run that is going on. Its checkpoints hold all that changes here."""

    model: nn.Module
    optimizer: Any
    progress: Progress
    train_set: Any
    if has.validates:
        val_set: Any
    if has.keeps_wrapper:
        parallel: nn.Module
    if has.may_stream:
        stream: Any
    if has.fp16:
        scaler: LossScaler
    if has.ema:
        ema: MovingAverage
    if has.best:
        best: Best
    if has.early_stopping:
        stalling: Best
    if has.user_hooks:
        hooks: Hooks
    if has.schedulers:
        schedulers: list[Scheduler]
    if has.trainable_only:
        frozen: dict[str, int]  # checksums of the weights that checkpoints leave out
    unlogged: list[Any] = field(default_factory=list)  # steps since the last log line
    rates: State = field(default_factory=dict)  # of the latest step
    sizes: State = field(default_factory=dict)  # of the logs, at the checkpoint
    files: list[str] = field(default_factory=list)  # its checkpoints, oldest first
    origins: list[str] = field(default_factory=list)  # what --resume-from named
    # A resume warns of a change in these, and refuses one in `settings`.
    flags: State = field(default_factory=lambda: spec.flags)
    logged_at: tuple[int, float] = (0, 0.0)  # the iteration and the time of that line
    evaluation_owed: bool = False
    if has.repeats_rates:
        as_read: State = field(default_factory=dict)  # the optimizer's state as loaded
    if has.trackers:
        trackers: list[Any] = field(default_factory=list)
    if has.profiler:
        profiler: Any = None
    bar: Any = None

    def __post_init__(self) -> None:
        self.settings: State = spec.guarded_settings(self.train_set)
