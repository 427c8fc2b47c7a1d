"""The script's command line."""

from dataclasses import dataclass

from specgen.language.nodes import Node
from specgen.plan.code import Code


@dataclass(frozen=True)
class Flag:
    """A var as an attribute of `Args` and an argument of the parser."""

    name: str
    option: str
    annotation: str
    default: str
    parser_type: str
    is_list: bool

    @property
    def is_switch(self) -> bool:
        return self.annotation == "bool"


def plan_flag(name: str, node: Node, code: Code) -> Flag:
    types = {type(item.value).__name__ for item in node} or {"str"}
    kind, is_list = min(types), isinstance(node.value, list)  # `float` before `int`
    annotation = f"Sequence[{kind}]" if is_list else kind if node else "str | None"
    parser_type = "truth" if kind == "bool" else kind
    return Flag(
        name,
        name.replace("_", "-"),
        annotation,
        code.expression(node),
        parser_type,
        is_list,
    )


def plan_flags(spec: Node, code: Code) -> list[Flag]:
    used = spec.variables()
    return [plan_flag(name, spec["vars"][name], code) for name in sorted(used)]
