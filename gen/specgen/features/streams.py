"""Iterable datasets. A script holds the code for them where `data.split` is set."""

from dataclasses import dataclass

from specgen.basis.rule import Problems, idle, rule
from specgen.basis.switches import Switches
from specgen.basis.traits import Traits, is_scheduler, unit_of
from specgen.language.nodes import Node


@rule
def streams_can_be_split(spec: Node, traits: Traits) -> Problems:
    if not any(dataset.is_call for dataset in traits.datasets):
        yield from idle(
            spec, "data.split", "on built-in datasets, which are no streams"
        )


@dataclass(frozen=True)
class Streams:
    """A spec with `data.split` may still have datasets that are no streams."""

    trains: bool  # whether `data.train` can be one
    is_split: bool  # by the dataset
    epoch_length: str
    state_key: str
    kind: str  # the class that reads `data.train`
    refusal: str  # why an evaluation stream cannot serve


def counts_epochs(spec: Node) -> bool:
    intervals = [spec[f"{key}.every"] for key in ("eval", "checkpoint", "log")]
    intervals += [hook["every"] for hook in spec["hooks"] if not hook.is_call]
    intervals += [entry["until"] for entry in spec["freeze"]]
    intervals += [node["every"] for node in spec.walk() if is_scheduler(node)]
    phases = [*spec["lr_schedule"], *spec["momentum_schedule"]]
    return (
        spec["epochs"].exists
        or any(unit_of(node) == "epochs" for node in intervals)
        or any(node["warmup_by_epoch"].value for node in spec.walk())
        or any(phase["smooth"].value for phase in phases)
    )


def refusal(has: Switches, is_split: bool) -> str:
    if has.val_phases and not has.by_epoch:
        return "The `val` phases of an `iters` run take no stream. Use `eval: loss`."
    if has.scores_whole_set and is_split:
        return "`eval: dataset` needs the order of a whole stream, not its parts."
    return ""


def plan_streams(has: Switches) -> Streams | None:
    if not has.spec["data.split"]:
        return None
    is_split = has.spec["data.split"].value == "dataset"
    options = f"has_epochs={counts_epochs(has.spec)}"
    if is_split:
        options += ", is_split=True"
    parts = list(has.spec["data.train"])
    is_one_call = len(parts) == 1 and parts[0].is_call
    return Streams(
        trains=has.trains and is_one_call and not has.own_order,
        is_split=is_split,
        epoch_length=f"epoch_length(train_set, {options})",
        state_key="stream_parts" if is_split else "stream",
        kind="SplitStream" if is_split else "SharedStream",
        refusal=refusal(has, is_split),
    )
