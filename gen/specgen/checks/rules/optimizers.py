"""Rules for an optimizer's arguments."""

from specgen.checks.rules.rule import Problems, conflict, exclusive, idle, rule
from specgen.checks.traits import Traits, is_on, is_timms_factory
from specgen.language.diagnostics import Problem
from specgen.language.nodes import Node
from specgen.language.schema import resolve, root_schema


def arguments_agree(node: Node) -> Problems:
    looks_ahead = node["type"].value == "SGD" and node["nesterov"].value
    if looks_ahead and (not is_on(node["momentum"]) or node["dampening"].value):
        message = "`nesterov` needs a `momentum` above 0 and no `dampening`"
        yield Problem(message, node["nesterov"].where)
    for key in ("foreach", "differentiable"):
        if node["fused"].value and node[key].value:
            yield exclusive("fused", key, node["fused"], node[key])
    decays = node["weight_decay"] or node["type"].value in ("AdamW", "Muon")
    if not decays and not node["paramwise"].is_call:
        keys = "bias_decay_mult norm_decay_mult dwconv_decay_mult"
        yield from idle(node["paramwise"], keys, "without a `weight_decay`")


def has_momentum_for(schedule: Node, node: Node) -> Problems:
    name = node["type"].value
    known = resolve(root_schema()["$defs"]["optimizer"], node)["properties"]
    is_zero = name in ("SGD", "RMSprop") and not node["momentum"]
    if not {"momentum", "betas"} & known.keys():
        yield conflict(f"{name} has no momentum to schedule", schedule, node["type"])
    elif is_zero and schedule["policy"].value != "OneCycle":
        message = "`momentum_schedule` needs the optimizer's `momentum`"
        yield conflict(message, schedule, node["type"])


@rule
def built_in_optimizers_can_be_made(spec: Node, traits: Traits) -> Problems:
    for node in traits.optimizers if traits.trains else ():
        if not node.is_call:
            yield from arguments_agree(node)
            if schedule := node["momentum_schedule"] or spec["momentum_schedule"]:
                yield from has_momentum_for(schedule, node)


@rule
def shared_defaults_are_used(spec: Node, traits: Traits) -> Problems:
    for key in ("lr_schedule", "momentum_schedule", "grad_clip"):
        if traits.several_optimizers and all(node[key] for node in traits.optimizers):
            yield from idle(spec, key, "where each optimizer has its own")


@rule
def factories_get_what_they_need(_: Node, traits: Traits) -> Problems:
    for node in filter(is_timms_factory, traits.optimizers):
        if node["paramwise"] and node["layer_decay"]:
            message = (
                "timm ignores `layer_decay` when it gets the groups of `paramwise`"
            )
            hint = "use `paramwise.layer_decay`"
            yield conflict(message, node["layer_decay"], node["paramwise"], hint)


@rule
def the_loss_can_train(spec: Node, traits: Traits) -> Problems:
    asked = [n["include_loss"] for n in traits.optimizers if n["include_loss"].value]
    if not (traits.trains and asked):
        return
    hint = "make the loss a part of the model, with `forward: loss_dict`"
    if len(asked) > 1:
        yield conflict(
            "one optimizer alone can have `include_loss`", asked[0], asked[1]
        )
    elif not traits.own_loss:
        yield Problem("`include_loss` needs a `loss` that is in use", asked[0].where)
    elif traits.sharded or traits.needs_closure or traits.takes_turns:
        cause = "`dist: fsdp`" if traits.sharded else "LBFGS or turns"
        other = spec["dist.mode"] if traits.sharded else Node()
        yield conflict(
            f"`include_loss` does not go with {cause}", asked[0], other, hint
        )
