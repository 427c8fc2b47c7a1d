"""What each form of script calls the device, and the position in the run."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Words:
    device_type: str
    iteration: str  # those that are done
    elapsed: str  # the same, but it follows the data when the batch size changes
    iterations: str
    epoch: str
    epochs: str
    steps: str  # in an epoch


FULL_WORDS = Words(
    device_type="world.device.type",
    iteration="progress.iteration",
    elapsed="progress.elapsed",
    iterations="progress.max_iters",
    epoch="progress.epoch",
    epochs="progress.epochs",
    steps="progress.iters_per_epoch",
)
PLAIN_WORDS = Words(
    device_type="args.device",
    iteration="iteration",
    elapsed="iteration",
    iterations="iterations",
    epoch="epoch",
    epochs="epochs",
    steps="steps",
)
