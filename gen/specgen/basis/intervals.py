"""When the loop logs, evaluates and saves."""

from specgen.basis.code import Code, Interval
from specgen.basis.traits import Traits

# The inner loop also ends when a signal cuts the epoch short.
EPOCH_ENDED = "progress.between_epochs or progress.finished"


def due(interval: Interval, start: str = "") -> str:
    arguments = ", ".join(filter(None, ["progress", interval.count, start]))
    return f"every_{interval.unit}({arguments})"


def section_interval(key: str, traits: Traits, code: Code) -> Interval:
    """`eval.every` or `checkpoint.every`: by default an epoch, or a tenth of the run."""
    node = traits.spec[f"{key}.every"]
    if node:
        return code.interval(f"{key}.every", f"{key.upper()}_EVERY", node)
    if traits.by_epoch:
        return Interval("epochs", "1")
    return Interval("iters", f"max({code.value('iters')} // 10, 1)")


def section_due(interval: Interval) -> str:
    return EPOCH_ENDED if interval == Interval("epochs", "1") else due(interval)


def log_due(traits: Traits, code: Code) -> str:
    interval = code.interval("log.every", "LOG_EVERY", traits.spec["log.every"])
    if traits.by_epoch and interval.unit == "iters":  # It counts within each epoch.
        return f"progress.inner_iter % {interval.count} == 0 or progress.finished"
    return due(interval)
