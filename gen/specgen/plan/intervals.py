"""When the loop logs, evaluates and saves."""

from specgen.checks.traits import Traits
from specgen.language.nodes import Node
from specgen.plan.code import Code, Interval


def due(interval: Interval, start: str = "") -> str:
    return (
        f"every_{interval.unit}(progress, {interval.count}{', ' * bool(start)}{start})"
    )


def section_interval(key: str, traits: Traits, code: Code) -> Interval:
    """`eval.every` or `checkpoint.every`: by default an epoch, or a tenth of the run."""
    node = traits.spec[f"{key}.every"]
    if not node and not traits.by_epoch:
        return Interval("iters", f"max({code.value('iters')} // 10, 1)")
    return code.interval(
        f"{key}.every", f"{key.upper()}_EVERY", node or Node("1 epoch")
    )


def log_due(traits: Traits, code: Code) -> str:
    interval = code.interval("log.every", "LOG_EVERY", traits.spec["log.every"])
    if traits.by_epoch and interval.unit == "iters":
        return f"every_inner_iters(progress, {interval.count})"
    return due(interval)
