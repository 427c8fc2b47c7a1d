"""Optimizers, with what each one steps, clips and schedules."""

import math
from dataclasses import dataclass

from specgen.checks.traits import Traits, is_on
from specgen.language.calls import arguments
from specgen.language.nodes import Node
from specgen.plan.code import Builder, Code
from specgen.plan.literals import identifier, literal
from specgen.plan.schedules import Schedule, plan_schedule

FUSED = ("SGD", "Adam", "AdamW", "Adagrad")
FUSED_WHEN_SHARDED = ("Adam", "AdamW")
ENTRY_KEYS = ("loss", "every", "lr_schedule", "momentum_schedule", "grad_clip")


@dataclass(frozen=True)
class Optimizer:
    name: str  # as a Python literal
    variable: str
    zero_grad: str
    builder: str
    construction: str
    adjustments: tuple[str, ...]  # lines that follow the construction
    lr: Schedule | None
    momentum: Schedule | None
    clip: str  # the arguments of clip_grad_norm_ after the parameters
    norm_name: str
    loss: str
    every: str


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


def parameters(entry: Entry, traits: Traits, code: Code) -> str:
    rules, key = entry.node["paramwise"], entry.key("paramwise")
    if rules.is_call:
        return f"{code.function(key, entry.named('parameter_groups'), rules)}(model)"
    if rules:
        return f"parameter_groups(model, **{code.value(key, entry.named('paramwise').upper(), rules)})"
    stays_frozen = traits.spec["freeze"] and not traits.user_hooks
    return "trainable(model)" if stays_frozen else "model.parameters()"


def is_fused(node: Node, traits: Traits) -> bool:
    offered = FUSED_WHEN_SHARDED if traits.sharded else FUSED
    if node["fused"] or node.is_call or node["type"].value not in offered:
        return is_on(node["fused"]) and not node.is_call
    return not (node["foreach"] or node["differentiable"] or is_on(node["dampening"]))


def construction(entry: Entry, traits: Traits, code: Code) -> str:
    node, groups = entry.node, parameters(entry, traits, code)
    own_keys = ("paramwise", *(ENTRY_KEYS if entry.stem else ()))
    if node.is_call:
        call = code.call(node, own_keys, first="parameters")
        builder = Builder(
            f"create_{entry.named('optimizer')}",
            entry.key(),
            call,
            "Any",
            "parameters: Any",
        )
        passed = [value for _, value in arguments(node, own_keys)] + [node["_args_"]]
        return f"{code.builder(builder, Node(passed))}({groups})"
    code.note(entry.key("type"), node["type"])
    named = []
    for option, value in arguments(node, (*own_keys, "type")):
        text = code.value(entry.key(option), entry.named(option).upper(), value)
        named.append(
            f"{option}=tuple({text})"
            if isinstance(value.value, list)
            else f"{option}={text}"
        )
    named += ["fused=True"] * (is_fused(node, traits) and not node["fused"])
    return f"torch.optim.{node['type'].value}({groups}, {', '.join(named)},)"


def schedule(entry: Entry, kind: str, traits: Traits, code: Code) -> Schedule | None:
    key = f"{kind}_schedule"
    if own := entry.own(key):
        return plan_schedule(
            own, entry.key(key), kind, entry.stem, traits.by_epoch, code
        )
    shared = traits.spec[key]
    return (
        plan_schedule(shared, key, kind, "", traits.by_epoch, code) if shared else None
    )


def clipping(entry: Entry, spec: Node, code: Code) -> str:
    node, key, stem = spec["grad_clip"], "grad_clip", "GRAD"
    if own := entry.own("grad_clip"):
        node, key, stem = own, entry.key("grad_clip"), entry.named("grad").upper()
    if not node:
        return ""
    order = Node(math.inf) if node["norm_type"].value == "inf" else node["norm_type"]
    limit = code.value(f"{key}.max_norm", f"{stem}_MAX_NORM", node["max_norm"])
    return f"{limit}, {code.value(f'{key}.norm_type', f'{stem}_NORM_TYPE', order)}"


def plan_optimizer(
    entry: Entry, traits: Traits, code: Code, global_batch: str
) -> Optimizer:
    node, spec = entry.node, traits.spec
    lr, momentum = (schedule(entry, kind, traits, code) for kind in ("lr", "momentum"))
    adjustments = []
    if node["paramwise"] and not node["paramwise"].is_call:
        adjustments.append("apply_multipliers(optimizer)")
    if lr and lr.peak:
        adjustments.append(f'scale_lr(optimizer, {lr.peak} / optimizer.defaults["lr"])')
    if spec["auto_scale_lr"]:
        base = code.value("auto_scale_lr.base_batch_size", "BASE_BATCH_SIZE")
        adjustments.append(f"scale_lr(optimizer, {global_batch} / {base})")
    has_momentum = node["momentum"] or momentum
    if (
        node["type"].value == "SGD"
        and is_fused(node, traits)
        and has_momentum
        and not is_on(node["dampening"])
    ):
        adjustments.append("start_momentum_at_zero(optimizer)")
    loss, every = entry.own("loss"), entry.own("every")
    variable = f"optimizers[{literal(entry.name)}]" if entry.stem else "optimizer"
    is_users = node.is_call or traits.user_hooks  # Either may replace its methods.
    return Optimizer(
        name=literal(entry.name),
        variable=variable,
        zero_grad=f"{variable}.zero_grad()" if is_users else f"zero_grad({variable})",
        builder=f"build_{entry.named('optimizer')}",
        construction=construction(entry, traits, code),
        adjustments=tuple(adjustments),
        lr=lr,
        momentum=momentum,
        clip=clipping(entry, spec, code),
        norm_name=literal(f"grad_norm_{entry.name}" if entry.stem else "grad_norm"),
        loss=(
            code.function(entry.key("loss"), entry.named("loss"), loss) if loss else ""
        ),
        every=(
            code.interval(entry.key("every"), entry.named("every").upper(), every).count
            if every
            else ""
        ),
    )


def plan_optimizers(traits: Traits, code: Code, global_batch: str) -> list[Optimizer]:
    if not traits.trains:
        return []
    named = traits.spec["optimizers"].items()
    if traits.takes_turns:
        code.guard("optimizers", literal([name for name, _ in named]))
    else:
        named = sorted(named, key=lambda entry: entry[0])  # The order decides nothing.
    entries: list[Entry] = [] if named else [Entry(traits.spec["optimizer"])]
    for name, node in named:
        stem = identifier(name)
        while stem in [entry.stem for entry in entries]:
            stem += "_"
        entries.append(Entry(node, name, stem))
    return [plan_optimizer(entry, traits, code, global_batch) for entry in entries]
