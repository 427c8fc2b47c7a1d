"""Optimizers, with what each one steps, clips and schedules."""

import math
from dataclasses import dataclass

from specgen.basis.code import Builder, Code
from specgen.basis.literals import call, identifier, literal, only_if
from specgen.basis.rule import Problems, conflict, exclusive, idle, rule
from specgen.basis.switches import Switches
from specgen.basis.traits import (
    Traits,
    has_users_groups,
    is_foreign_optimizer,
    is_on,
    is_scheduler,
    is_timms_factory,
    may_have_scales,
)
from specgen.features.schedules.policies import Schedule, plan_schedule
from specgen.features.schedules.schedulers import (
    Scheduler,
    plan_scheduler,
    updates_made,
)
from specgen.features.step import in_training, scaled
from specgen.language.calls import arguments
from specgen.language.diagnostics import Problem
from specgen.language.nodes import Node
from specgen.language.schema import resolve, root_schema

FUSED = ("SGD", "Adam", "AdamW", "Adagrad")
FUSED_WHEN_SHARDED = ("Adam", "AdamW")
ENTRY_KEYS = ("loss", "every", "lr_schedule", "momentum_schedule", "grad_clip")


@dataclass(frozen=True)
class Turn:
    """An optimizer's own forward and backward pass."""

    every: str
    outputs: str
    keeps_outputs: bool
    losses: str
    scaled_loss: str
    updates: str


@dataclass(frozen=True)
class Setup:
    """How an optimizer is built, scheduled and clipped, in either form of script."""

    name: str  # as a Python literal
    variable: str
    creation: str  # in `train`: the construction, or the call of the builder
    builder: str  # empty where the construction is all there is to it
    preparation: list[str]
    construction: str
    is_wrapped: bool
    has_multipliers: bool
    may_have_applied_scales: bool
    applies_scales: bool  # once, since no schedule does
    trains_loss: bool
    lr_factors: list[str]
    zeroes_momentum: bool
    lr: Schedule | None
    momentum: Schedule | None
    clipping: str  # the arguments of clip_grad_norm_ after the parameters


@dataclass(frozen=True)
class Optimizer(Setup):
    averages_loss: bool
    scheduler: Scheduler | None
    norm_name: str
    turn: Turn
    held_out_losses: str


@dataclass(frozen=True)
class Entry:
    """`optimizer`, or one entry of `optimizers`."""

    node: Node
    name: str = ""
    stem: str = ""

    def key(self, option: str = "") -> str:
        section = "optimizers" if self.stem else "optimizer"
        return ".".join(filter(None, [section, self.name, option]))

    def named(self, word: str) -> str:
        return f"{self.stem}_{word}".lstrip("_")

    def own(self, option: str) -> Node:
        """An option that only an entry of `optimizers` has."""
        return self.node[option] if self.stem else Node()


def layer_groups(entry: Entry, groups: str, code: Code) -> list[str]:
    """The lines that leave `groups` split by layer."""
    node = entry.node["paramwise.layer_decay"]
    key = entry.key("paramwise.layer_decay")
    if not node or entry.node["paramwise"].is_call:
        return []
    depths = "timm_layers(model)"
    if node["layers"]:
        name = entry.named("layers").upper()
        depths = (
            f"named_layers(model, {code.value(f'{key}.layers', name, node['layers'])})"
        )
    rate = code.value(f"{key}.rate", entry.named("layer_decay").upper(), node["rate"])
    return [f"groups = {groups}", f"groups = split_by_layer(groups, {depths}, {rate})"]


def parameters(entry: Entry, has: Switches, code: Code) -> str:
    rules = entry.node["paramwise"]
    key = entry.key("paramwise")
    if rules.is_call:
        return f"{code.function(key, entry.named('parameter_groups'), rules)}(model)"
    if has_multipliers(entry.node):
        own = rules.holding({k: v for k, v in rules.items() if k != "layer_decay"})
        name = entry.named("paramwise").upper()
        frozen = only_if(has.may_unfreeze, "with_frozen=True")
        return call("parameter_groups", "model", code.value(key, name, own), frozen)
    stays_frozen = has.spec["freeze"] and not has.may_unfreeze
    each = "trainable(model)" if stays_frozen else "model.parameters()"
    if rules:
        return f'[{{"params": {each}}}]'
    factory = str(entry.node.callee.value)
    if not is_foreign_optimizer(entry.node):
        return each
    if is_timms_factory(entry.node):
        return "model"
    return f"model if asks_for_model({code.imported(factory)}) else {each}"


def has_multipliers(node: Node) -> bool:
    rules = node["paramwise"]
    is_decay_alone = [key for key, _ in rules.items()] == ["layer_decay"]
    return rules.exists and not (rules.is_call or is_decay_alone)


def is_fused(node: Node, has: Switches) -> bool:
    offered = FUSED_WHEN_SHARDED if has.sharded else FUSED
    is_offered = has.fuses and node["type"].value in offered
    if node["fused"] or node.is_call or not is_offered:
        return is_on(node["fused"]) and not node.is_call
    return not (node["foreach"] or node["differentiable"] or is_on(node["dampening"]))


def where_fused(node: Node, has: Switches, device_type: str) -> str:
    """Not every device has every fused kernel."""
    is_adagrad = node["type"].value == "Adagrad"
    if is_adagrad and not has.fuses_adagrad_on_cuda:
        return f'{device_type} == "cpu"'
    return "True" if has.fuses_on_mps and not is_adagrad else f'{device_type} != "mps"'


def construction(entry: Entry, groups: str, has: Switches, code: Code) -> str:
    node = entry.node
    if node["include_loss"].value:
        code.note(entry.key("include_loss"), node["include_loss"])
    own_keys = ("paramwise", "include_loss", *(ENTRY_KEYS if entry.stem else ()))
    if node.is_call:
        made = code.call(node, own_keys, first="parameters")
        builder = Builder(
            f"create_{entry.named('optimizer')}",
            entry.key(),
            made,
            "Any",
            "parameters: Any",
        )
        passed = [value for _, value in arguments(node, own_keys)] + [node["_args_"]]
        return f"{code.builder(builder, Node(passed))}({groups})"
    code.note(entry.key("type"), node["type"])
    named = []
    for option, value in arguments(node, (*own_keys, "type")):
        if option == "fused" and not has.fuses:  # It is off, and unknown there.
            continue
        text = code.value(entry.key(option), entry.named(option).upper(), value)
        named.append(
            f"{option}=tuple({text})"
            if isinstance(value.value, list)
            else f"{option}={text}"
        )
    if is_fused(node, has) and not node["fused"]:
        named.append(f"fused={where_fused(node, has, code.words.device_type)}")
    return f"torch.optim.{node['type'].value}({groups}, {', '.join(named)})"


def schedule_of(entry: Entry, kind: str, spec: Node) -> tuple[Node, str, str]:
    """The entry's own or the shared one, with its key and the stem of its names."""
    key = f"{kind}_schedule"
    own = entry.own(key)
    return (own, entry.key(key), entry.stem) if own else (spec[key], key, "")


def schedule(entry: Entry, kind: str, has: Switches, code: Code) -> Schedule | None:
    node, key, stem = schedule_of(entry, kind, has.spec)
    if not node or is_scheduler(node):
        return None
    return plan_schedule(node, key, kind, stem, has.by_epoch, code)


def scheduler(entry: Entry, turn: Turn, has: Switches, code: Code) -> Scheduler | None:
    node, key, _ = schedule_of(entry, "lr", has.spec)
    if not is_scheduler(node):
        return None
    accumulate = code.value("accumulate") if has.accumulates else ""
    updates = updates_made(accumulate, turn.every)
    return plan_scheduler(node, key, entry.named("scheduler"), updates, code)


def clipping(entry: Entry, spec: Node, code: Code) -> str:
    node = spec["grad_clip"]
    key = "grad_clip"
    stem = "GRAD"
    if own := entry.own("grad_clip"):
        node = own
        key = entry.key("grad_clip")
        stem = entry.named("grad").upper()
    if not node:
        return ""
    order = node["norm_type"]
    if order.value == "inf":
        order = Node(math.inf, order.place)
    limit = code.value(f"{key}.max_norm", f"{stem}_MAX_NORM", node["max_norm"])
    norm = code.setting(f"{key}.norm_type", f"{stem}_NORM_TYPE", order)
    passed = [limit, norm] if order.written else [limit]
    return ", ".join(passed)


def plan_turn(entry: Entry, loss: str, has: Switches, code: Code) -> Turn:
    every = ""
    turns = "window"
    updates = "updates"
    if node := entry.own("every"):
        every = code.interval(
            entry.key("every"), entry.named("every").upper(), node
        ).count
        if has.accumulates:
            turns = f"turns_in_window(progress, {code.value('accumulate')}, {every})"
            updates += f" and {turns}"
    outputs = in_training(has, loss or "compute_losses", "batch")
    return Turn(
        every=every,
        outputs=outputs,
        keeps_outputs=bool(loss) and has.keeps_outputs,
        losses=f"step_losses({outputs})" if loss else outputs,
        scaled_loss=scaled(has, 'turn["loss"]', turns),
        updates=updates,
    )


def has_zeroed_momentum(node: Node, is_scheduled: bool, has: Switches) -> bool:
    is_fused_sgd = node["type"].value == "SGD" and is_fused(node, has)
    has_momentum = node["momentum"].exists or is_scheduled
    return is_fused_sgd and has_momentum and not is_on(node["dampening"])


def plan_setup(
    entry: Entry, groups: str, has: Switches, code: Code, global_batch: str
) -> Setup:
    """`groups` is the expression for the parameters that it trains."""
    node = entry.node
    lr = schedule(entry, "lr", has, code)
    momentum = schedule(entry, "momentum", has, code)
    factors = [f'{lr.peak} / optimizer.defaults["lr"]'] if lr and lr.peak else []
    if has.spec["auto_scale_lr"]:
        base = code.value("auto_scale_lr.base_batch_size", "BASE_BATCH_SIZE")
        factors.append(f"{global_batch} / {base}")
    zeroes_momentum = has_zeroed_momentum(node, bool(momentum), has)
    preparation = layer_groups(entry, groups, code)
    built = construction(entry, "groups" if preparation else groups, has, code)
    trains_loss = bool(node["include_loss"].value)
    is_adjusted = has_multipliers(node) or may_have_scales(node) or zeroes_momentum
    needs_builder = entry.stem or factors or is_adjusted or trains_loss
    builder = f"build_{entry.named('optimizer')}" if needs_builder else ""
    module = f"model.get_submodule({literal(entry.name)})" if entry.stem else "model"
    has_scheduler = is_scheduler(schedule_of(entry, "lr", has.spec)[0])
    return Setup(
        name=literal(entry.name),
        variable=f"optimizers[{literal(entry.name)}]" if entry.stem else "optimizer",
        creation=f"{builder}({module})" if builder else built,
        builder=builder,
        construction=built,
        preparation=preparation,
        is_wrapped=node.callee.value == "mmengine.optim.build_optim_wrapper",
        has_multipliers=has_multipliers(node),
        may_have_applied_scales=has_users_groups(node),
        applies_scales=may_have_scales(node) and not (lr or has_scheduler),
        trains_loss=trains_loss,
        lr_factors=factors,
        zeroes_momentum=zeroes_momentum,
        lr=lr,
        momentum=momentum,
        clipping=clipping(entry, has.spec, code),
    )


def own_loss(entry: Entry, code: Code) -> str:
    """The function that gives this optimizer's loss, if it has one."""
    node = entry.own("loss")
    return code.function(entry.key("loss"), entry.named("loss"), node) if node else ""


def plan_optimizer(
    entry: Entry, has: Switches, code: Code, global_batch: str
) -> Optimizer:
    setup = plan_setup(entry, parameters(entry, has, code), has, code, global_batch)
    loss = own_loss(entry, code)
    turn = plan_turn(entry, loss, has, code)
    return Optimizer(
        **vars(setup),
        averages_loss=setup.trains_loss and has.distributed,
        scheduler=scheduler(entry, turn, has, code),
        norm_name=literal(f"grad_norm_{entry.name}" if entry.stem else "grad_norm"),
        turn=turn,
        held_out_losses=(
            f"step_losses({loss}(model, batch))"
            if loss
            else "compute_losses(model, batch)"
        ),
    )


def optimizer_entries(has: Switches) -> list[Entry]:
    if not has.trains:
        return []
    named = has.spec["optimizers"].items()
    if not has.takes_turns:
        named = sorted(named, key=lambda entry: entry[0])  # The order decides nothing.
    entries: list[Entry] = [] if named else [Entry(has.spec["optimizer"])]
    for name, node in named:
        stem = identifier(name)
        while stem in [entry.stem for entry in entries]:
            stem += "_"
        entries.append(Entry(node, name, stem))
    return entries


def plan_optimizers(has: Switches, code: Code, global_batch: str) -> list[Optimizer]:
    entries = optimizer_entries(has)
    if entries and has.takes_turns:
        code.guard("optimizers", literal([entry.name for entry in entries]))
    return [plan_optimizer(entry, has, code, global_batch) for entry in entries]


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
    if not traits.trains:
        return
    for node in traits.optimizers:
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
