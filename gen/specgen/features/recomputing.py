"""`activation_checkpointing`: layers whose activations are computed twice, and not kept."""

from specgen.basis.code import Code
from specgen.basis.rule import Problems, conflict, exclusive, rule
from specgen.basis.traits import Traits
from specgen.language.nodes import Node


def recomputed_classes(has: Traits, code: Code) -> str:
    if has.spec["activation_checkpointing"]:
        return code.value("activation_checkpointing")
    choice = has.spec["dist.activation_checkpointing"].value
    if not choice or (choice is True and not has.sharded):
        return ""
    if choice is True:
        return code.value("dist.shard", "SHARD")
    return code.value("dist.activation_checkpointing", "ACTIVATION_CHECKPOINTING")


@rule
def recomputed_classes_are_named(spec: Node, traits: Traits) -> Problems:
    own = spec["activation_checkpointing"]
    in_dist = spec["dist.activation_checkpointing"]
    if own and in_dist.value:
        keys = ("activation_checkpointing", "dist.activation_checkpointing")
        yield exclusive(*keys, own, in_dist)
    is_in_use = traits.trains and (traits.sharded or not in_dist.inherited)
    if (
        in_dist.value is True
        and is_in_use
        and not (traits.sharded and spec["dist.shard"])
    ):
        message = "`activation_checkpointing: true` needs the classes in `shard`"
        hint = "or list the names of the classes to recompute"
        yield conflict(message, in_dist, spec["dist.mode"], hint)
