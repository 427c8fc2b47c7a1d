"""Rules for the oldest torch that a script must run on."""

from specgen.basis.rule import Problems, conflict, rule
from specgen.basis.torch_versions import OLDEST, as_text, needs, oldest_torch
from specgen.basis.traits import Traits
from specgen.language.diagnostics import Problem
from specgen.language.nodes import Node


@rule
def torch_has_what_is_asked(spec: Node, traits: Traits) -> Problems:
    if not spec["torch"]:
        return
    if (oldest := oldest_torch(traits)) < OLDEST:
        yield Problem(f"`torch` starts at {as_text(OLDEST)}", spec["torch"].place)
        return
    for what, need in {need.what: need for need in needs(traits)}.items():
        if need.version > oldest:
            message = f"{what} needs torch {as_text(need.version)}"
            hint = "leave it out, or raise `torch`"
            yield conflict(message, need.node, spec["torch"], hint)
