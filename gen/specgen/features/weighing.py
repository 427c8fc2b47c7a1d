"""`weigh_by`, and the labels by which a batch's loss counts."""

from dataclasses import dataclass

from specgen.basis.code import Code
from specgen.basis.literals import call, only_if
from specgen.basis.rule import Problems, conflict, idle, rule
from specgen.basis.switches import Switches
from specgen.basis.traits import Traits
from specgen.language.nodes import Node


@dataclass(frozen=True)
class Weighing:
    labels: str  # of a training batch, where the script can know them
    ignored: str  # the label that the loss ignores, where that is not -100
    shares: str  # builds the `LabelShares`, where updates may be weighed by labels
    held_out: str  # the weight of an evaluation batch
    means: str  # builds the `Means` of an evaluation loss


def has_labels(traits: Traits) -> bool:
    """Whether there is one loss, of which the script knows the labels."""
    is_split = traits.mode == "dp" and traits.forward == "loss_dict"
    has_own_passes = traits.takes_turns or traits.needs_closure
    is_known = traits.forward in ("supervised", "loss_dict") and not traits.detects
    return traits.uses_forward and is_known and not (has_own_passes or is_split)


@rule
def weighing_can_apply(spec: Node, traits: Traits) -> Problems:
    if not traits.trains:
        yield from idle(spec, "weigh_by", "in a spec that only tests")
    elif spec["weigh_by"].value == "labels" and not has_labels(traits):
        yield conflict(
            "`weigh_by: labels` needs one loss, over labels that the script can see",
            spec["weigh_by"],
            spec["optimizers"] or spec["optimizer"],
            "use `forward: supervised`, or `loss_dict` with `labels` in the batch",
        )


def targets_in_batch(has: Switches, code: Code) -> str:
    if has.forward == "loss_dict":
        return "labels_in(batch, model)"
    if not (has.uses_forward and has.supervised):
        return ""
    if not has.spec["select.inputs"]:
        return "batch[1]"
    return (
        f"batch[{code.value('select.targets')}]" if has.spec["select.targets"] else ""
    )


def label_shares(has: Switches, criterion: str) -> str:
    choice = has.spec["weigh_by"].value
    is_wanted = choice == "labels" or (has.accumulates and not choice)
    if not (has.trains and is_wanted and has_labels(has)):
        return ""
    trained = "[model, build_loss()]" if has.trains_loss else "[model]"
    return f"LabelShares({trained}, {criterion or None}, always={choice == 'labels'})"


def plan_weighing(has: Switches, code: Code, is_unpacked: bool = False) -> Weighing:
    """With `is_unpacked`, the loop has the batch's `targets` by that name."""
    criterion = only_if(has.own_loss, "build_loss()")
    targets = "" if has.takes_turns or has.detects else targets_in_batch(has, code)
    scored = "scored_labels(batch, model)" if has.perplexity_from_loss else targets
    return Weighing(
        labels="targets" if is_unpacked else only_if(has_labels(has), targets),
        ignored=only_if(criterion, ", ignored_by(build_loss())"),
        shares=label_shares(has, criterion),
        held_out=(
            call("denominator", scored, "indices", criterion)
            if targets
            else "len(indices)"
        ),
        means=f"Means({only_if(criterion, 'is_summed(build_loss())')})",
    )
