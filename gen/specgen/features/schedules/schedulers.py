"""Scheduler objects of torch and timm."""

from dataclasses import dataclass

from specgen.basis.code import Builder, Code
from specgen.basis.traits import inner_schedulers, unit_of
from specgen.language.nodes import Node


@dataclass(frozen=True)
class Scheduler:
    variable: str
    builder: str
    position: str  # how many steps it has taken when an iteration begins


def scheduler_call(node: Node, code: Code) -> str:
    """Those that `SequentialLR` and `ChainedScheduler` join get the optimizer too."""
    if not (inner := inner_schedulers(node)):
        return code.call(node, first="optimizer")
    joined = f"[{', '.join(scheduler_call(each, code) for each in inner)},]"
    is_chain = str(node.callee.value).endswith("ChainedScheduler")
    first = joined if is_chain else f"optimizer, {joined}"
    return code.call(node, ("schedulers",), first)


def updates_made(accumulate: str, turn: str) -> str:
    """`turn` is the distance between the optimizer's turns, if it does not take all."""
    if not (accumulate and turn):
        return " // ".join(filter(None, ["progress.iteration", accumulate or turn]))
    windows = f"progress.iteration // {accumulate}"
    return f"min({windows}, {windows} * {accumulate} // {turn})"


def plan_scheduler(
    node: Node, key: str, variable: str, updates: str, code: Code
) -> Scheduler:
    name = "build_scheduler" if key == "lr_schedule" else f"build_{variable}"
    call = scheduler_call(node["scheduler"], code)
    unit = unit_of(node["every"])
    code.builder(Builder(name, key, call, "Any", "optimizer: Optimizer"), node)
    code.note(f"{key}.every", Node(unit))
    return Scheduler(variable, name, "progress.epoch" if unit == "epochs" else updates)
