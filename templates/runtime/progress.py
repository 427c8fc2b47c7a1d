"""The position in a run."""

from runtime.aliases import State
from runtime.errors import RunError, log


class Progress:
    """How far the run has come. Data order, schedules and seeds follow from this."""

    iteration = 0  # completed iterations
    epoch = 0  # completed epochs
    sample = 0  # consumed samples of this epoch, on all ranks together
    ended_early = False

    def __init__(
        self, samples: int, batch: int, drop_last: bool, epochs: int = 0, iters: int = 0
    ) -> None:
        self.samples, self.batch, self.epochs = samples, batch, epochs
        self.smallest_batch = batch if drop_last else 1
        self.iters_per_epoch = self.batches_from(0)
        if self.iters_per_epoch < 1:
            needed = f"a batch of {batch} under `drop_last`" if drop_last else "a batch"
            raise RunError(f"data.train has {samples} samples: too few for {needed}.")
        self.max_iters = self.last_iteration = iters or epochs * self.iters_per_epoch
        # The place among `max_iters`. Unlike `iteration`, it follows a new batch size.
        self.elapsed = 0

    def batches_from(self, sample: int) -> int:
        return (self.samples - sample - self.smallest_batch) // self.batch + 1

    @property
    def inner_iter(self) -> int:
        return self.iters_per_epoch - self.batches_from(self.sample)

    @property
    def finished(self) -> bool:
        return self.iteration >= self.last_iteration or self.ended_early

    def advance(self) -> None:
        self.iteration += 1
        self.elapsed += 1
        self.sample += self.batch
        if self.batches_from(self.sample) < 1:
            self.epoch, self.sample = self.epoch + 1, 0

    def save(self) -> State:
        names = ("iteration", "epoch", "sample", "batch", "ended_early")
        return {"progress": {name: getattr(self, name) for name in names}}

    def restore(self, checkpoint: State) -> None:
        saved = dict(checkpoint["progress"])
        if (batch := saved.pop("batch")) != self.batch:
            log.warning(f"The global batch changes from {batch} to {self.batch}.")
        vars(self).update(saved, elapsed=saved["iteration"])
        if self.batches_from(self.sample) < 1:
            self.epoch, self.sample = self.epoch + 1, 0
        if self.epochs:
            self.elapsed = self.epoch * self.iters_per_epoch + self.inner_iter
        self.last_iteration = self.iteration + self.max_iters - self.elapsed
