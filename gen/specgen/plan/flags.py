"""The script's command line."""

from dataclasses import dataclass

from specgen.basis.code import Code
from specgen.basis.literals import literal
from specgen.language.nodes import Node
from specgen.plan.bounds import Bound, plan_bounds

# The built-in flags that replace a value of the spec.
KEYS = {
    "work_dir": "work_dir",
    "seed": "seed",
    "device": "device",
    "load_from": "load_from.path",
}
SEED = Bound("not 0 <= args.seed < 2**32", '"--seed must be from 0 to 4294967295"')


@dataclass(frozen=True)
class Flag:
    name: str
    default: str
    reading: str = ""  # the arguments of `add_argument` that parse it
    help: str = ', help="%(default)s"'

    @property
    def option(self) -> str:
        return self.name.replace("_", "-")


@dataclass(frozen=True)
class Flags:
    values: list[Flag]
    switches: list[Flag]
    derived: list[Flag]  # built-in flags whose defaults use vars
    bounds: list[Bound]
    # `default=..., ` where the built-in flag has a fixed one:
    work_dir: str
    seed: str
    device: str
    load_from: str


def plan_flag(name: str, node: Node, code: Code) -> Flag:
    types = {type(item.value).__name__ for item in node} or {"str"}
    kind = min(types).replace("bool", "truth")  # `float` comes before `int`.
    reading = (
        f'type={kind}, nargs="*"' if isinstance(node.value, list) else f"type={kind}"
    )
    if isinstance(node.value, bool):
        reading += ', nargs="?", const=True'
    if name in code.secret or "@" in str(node.value):  # The default may be a secret.
        return Flag(name, code.expression(node), reading, help="")
    return Flag(name, code.expression(node), reading)


def plan_flags(spec: Node, code: Code) -> Flags:
    values: list[Flag] = []
    switches: list[Flag] = []
    for name in sorted(spec.variables()):
        node = spec["vars"][name]
        group = switches if isinstance(node.value, bool) else values
        group.append(plan_flag(name, node, code))
    nodes = {name: spec[key] for name, key in KEYS.items()}
    if not (nodes["work_dir"].value or nodes["work_dir"].parts):
        nodes["work_dir"] = Node(f"work_dirs/{spec['name'].value}")
    derived = [
        Flag(k, code.expression(node)) for k, node in nodes.items() if node.parts
    ]
    defaults = {
        name: f"default={literal(node.value)}, " if node and not node.parts else ""
        for name, node in nodes.items()
    }
    return Flags(values, switches, derived, [*plan_bounds(spec), SEED], **defaults)
