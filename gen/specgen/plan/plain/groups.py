"""mmcv's rules for parameters, as the few branches that this spec needs."""

from dataclasses import dataclass

from specgen.basis.code import Code
from specgen.basis.literals import identifier, literal
from specgen.features.optimizers import Entry
from specgen.language.nodes import Node

IS_BIAS = 'kind == "bias" and not in_deformable_conv(model, owner)'


@dataclass(frozen=True)
class Branch:
    condition: str
    lr_mult: str = "1"
    decay_mult: str = "1"


@dataclass(frozen=True)
class Grouping:
    """A function of the script. The first branch that fits a parameter counts."""

    name: str
    branches: list[Branch]

    def reads(self, name: str) -> bool:
        return any(name in branch.condition for branch in self.branches)


def multiplier(entry: Entry, key: str, name: str, node: Node, code: Code) -> str:
    if not node:
        return "1"
    return code.value(entry.key(f"paramwise.{key}"), entry.named(name).upper(), node)


def custom_branches(entry: Entry, code: Code) -> list[Branch]:
    rules = dict(entry.node["paramwise.custom_keys"].items())
    branches = []
    for key in sorted(rules, key=lambda key: (-len(key), key)):
        factors = [
            multiplier(
                entry,
                f"custom_keys.{key}.{option}",
                f"{identifier(key)}_{option}",
                rules[key][option],
                code,
            )
            for option in ("lr_mult", "decay_mult")
        ]
        # mmcv puts a dot before the name of a parameter of the model itself.
        name = 'f"{owner}.{kind}"' if key.startswith(".") else "name"
        branches.append(Branch(f"{literal(key)} in {name}", *factors))
    return branches


def layer_branches(entry: Entry, code: Code) -> list[Branch]:
    rules = entry.node["paramwise"]

    def given(name: str) -> str:
        return multiplier(entry, name, name, rules[name], code)

    branches = []
    if rules["dcn_offset_lr_mult"]:
        is_offset = 'in_deformable_conv(model, owner) and "conv_offset" in owner'
        branches.append(Branch(is_offset, given("dcn_offset_lr_mult")))
    convention = rules["convention"].value
    norm = "isinstance(module, NORM_LAYERS)" if convention else "is_norm(module)"
    depthwise = (
        "has_a_group_for_each_channel(module)" if convention else "is_depthwise(module)"
    )
    biases_first = convention == "mmengine" and rules["bias_decay_mult"]
    if biases_first:
        branches.append(
            Branch(IS_BIAS, given("bias_lr_mult"), given("bias_decay_mult"))
        )
    if rules["dwconv_decay_mult"] or (rules["bias_decay_mult"] and not biases_first):
        decay = given("dwconv_decay_mult")
        if rules["bias_lr_mult"] and not biases_first:
            is_both = f"{depthwise} and {IS_BIAS}"
            branches.append(Branch(is_both, given("bias_lr_mult"), decay))
        branches.append(Branch(depthwise, "1", decay))
    if (rules["bias_lr_mult"] or rules["bias_decay_mult"]) and not biases_first:
        branches.append(
            Branch(IS_BIAS, given("bias_lr_mult"), given("bias_decay_mult"))
        )
    if biases_first and not rules["norm_decay_mult"]:
        is_both = f'{norm} and kind == "bias"'
        branches.insert(0, Branch(is_both, "1", given("bias_decay_mult")))
    elif branches or rules["norm_decay_mult"]:
        branches.insert(0, Branch(norm, "1", given("norm_decay_mult")))
    return branches


def plan_grouping(entry: Entry, code: Code) -> Grouping:
    branches = custom_branches(entry, code) + layer_branches(entry, code)
    return Grouping(entry.named("parameter_groups"), branches)
