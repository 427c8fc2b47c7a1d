"""Rules for the form of the script."""

from specgen.basis.rule import Problems, rule
from specgen.basis.traits import Traits
from specgen.checks.plain_keys import obstacles
from specgen.language.diagnostics import Problem
from specgen.language.nodes import Node


@rule
def plain_has_what_is_asked(spec: Node, traits: Traits) -> Problems:
    if not traits.plain:
        return
    for obstacle in obstacles(traits):
        yield Problem(
            f"a plain script cannot have {obstacle.what}",
            obstacle.node.where or spec["script"].place,
            "write `script: full`, or leave this out",
            spec["script"].place if obstacle.node.where else None,
        )
