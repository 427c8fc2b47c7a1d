"""All that differs between versions of torch."""

from dataclasses import dataclass

from specgen.basis.traits import Traits, is_on
from specgen.language.nodes import Node

Version = tuple[int, int]
OLDEST = (1, 13)
DEFAULT = (2, 4)
NEWEST = (2, 14)

# What the plan asks for, and the first version that has it.
SINCE: dict[str, Version] = {
    "mps": (2, 0),
    "dashed launcher flags": (2, 0),
    "v2 transforms": (2, 1),
    "loss scaling on any device": (2, 3),
    "safe loading": (2, 4),
    "fused optimizers": (2, 4),
    "fused optimizers on mps": (2, 5),
    "fused Adagrad on cuda": NEWEST,
}
# What a spec can ask for. NEWEST stands where no older version has been tried.
NEEDS: dict[str, Version] = {
    "`compile`": (2, 4),
    "`dist: fsdp`": NEWEST,
    "`export: torch`": NEWEST,
    "`export: onnx`": NEWEST,
    "`device: mps`": SINCE["mps"],
    "`fp16` on a CPU": SINCE["loss scaling on any device"],
    "`torchvision.transforms.v2`": SINCE["v2 transforms"],
    "`fused`": SINCE["fused optimizers"],
    "Adafactor": (2, 5),
    "Muon": (2, 9),
    "Adam's `decoupled_weight_decay`": (2, 7),
    "NAdam's `decoupled_weight_decay`": (2, 1),
    "RAdam's `decoupled_weight_decay`": (2, 2),
}
# The optimizers that took an option later than the others did.
for _option, _version, _names in (
    ("differentiable", (2, 0), "Adadelta Adagrad AdamW Adamax ASGD NAdam RAdam Rprop"),
    ("maximize", (2, 4), "NAdam RAdam"),
    ("capturable", (2, 4), "Adadelta Adamax ASGD NAdam RAdam RMSprop Rprop"),
):
    NEEDS |= {f"{name}'s `{_option}`": _version for name in _names.split()}


@dataclass(frozen=True)
class Need:
    what: str
    node: Node

    @property
    def version(self) -> Version:
        return NEEDS[self.what]


def as_text(version: Version) -> str:
    return f"{version[0]}.{version[1]}"


def as_version(text: str) -> Version:
    major, minor, *_ = text.split(".")
    return int(major), int(minor)


def needs(traits: Traits) -> list[Need]:
    spec = traits.spec
    device = spec["device"]
    asked = list[tuple[str, Node]]()
    if is_on(spec["compile"]):
        asked.append(("`compile`", spec["compile"]))
    asked += [(f"`dist: {traits.mode}`", spec["dist.mode"])]
    asked += [(f"`export: {node.value}`", node) for node in spec["export"]]
    asked += [(f"`device: {device.value}`", device)]
    if traits.fp16 and device.value == "cpu":
        asked.append(("`fp16` on a CPU", device))
    for node in spec.walk():
        if str(node.callee.value).startswith("torchvision.transforms.v2"):
            asked.append(("`torchvision.transforms.v2`", node.callee))
    for node in traits.optimizers:
        source = node.callee if node.is_call else node["type"]
        name = str(source.value).removeprefix("torch.optim.")
        asked.append((name, source))
        asked += [(f"{name}'s `{k}`", v) for k, v in node.items() if v.written]
        if is_on(node["fused"]) and "." not in name:
            asked.append(("`fused`", node["fused"]))
    return [Need(what, node) for what, node in asked if what in NEEDS]


def oldest_torch(traits: Traits) -> Version:
    if named := traits.spec["torch"]:
        return as_version(named.value)
    return max([DEFAULT, *(need.version for need in needs(traits))])
