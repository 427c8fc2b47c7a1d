"""Hooks, as the lines that stand at each stage of the loop."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import groupby

from specgen.basis import metric_names
from specgen.basis.code import Code, Interval
from specgen.basis.intervals import due
from specgen.basis.rule import Problems, conflict, rule
from specgen.basis.traits import Traits
from specgen.language.diagnostics import Problem
from specgen.language.nodes import Node

Condition = Callable[[Interval], str]  # holds where the interval is over

PRIORITIES = {
    "HIGHEST": 0,
    "VERY_HIGH": 10,
    "HIGH": 30,
    "ABOVE_NORMAL": 40,
    "NORMAL": 50,
    "BELOW_NORMAL": 60,
    "LOW": 70,
    "VERY_LOW": 90,
    "LOWEST": 100,
}
STAGES = [
    f"{when}_{mode}_{unit}"
    for when in ("before", "after")
    for mode in ("train", "val")
    for unit in ("epoch", "iter")
]


@dataclass(frozen=True)
class Hook:
    """One line of the loop, which the template of its `kind` in `hooks/` writes."""

    kind: str
    arguments: str = ""
    remark: str = ""


@dataclass(frozen=True)
class Visual:
    due: str
    folder: str
    arguments: str
    remark: str


@dataclass(frozen=True)
class Hooks:
    users: list[Hook]  # the calls that build them
    stages: dict[str, list[Hook]]
    visuals: list[Visual]
    stalling: Hook | None
    patience: str
    profiler: str  # the arguments of `make_profiler`


def priority(hook: Node) -> int:
    value = hook["priority"].value
    return 50 if value is None else int(PRIORITIES.get(str(value).upper(), value))


def remark(hook: Node) -> str:
    return f"  # hook priority {priority(hook)}" if hook["priority"] else ""


def options(hook: Node, stem: str, names: str, code: Code) -> list[str]:
    return [code.hook_option(hook, stem, name) for name in names.split()]


def built_in_kind(hook: Node, stage: str, traits: Traits) -> str:
    """Empty if the hook does nothing at this stage."""
    if hook in traits.hooks("empty_cache"):
        general = stage.replace("_train", "").replace("_val", "")
        return "empty_cache" if general in hook["at"].plain() else ""
    kinds = {
        "before_train_epoch": ["set_epoch"],
        "after_train_iter": ["ema", "profiler"],
        "after_train_epoch": ["precise_bn"],
    }
    return next((k for k in kinds.get(stage, []) if hook in traits.hooks(k)), "")


def plan_visuals(traits: Traits, code: Code, when: Condition) -> list[Visual]:
    """These follow the iteration's count, so they stand beside logging and saving."""
    visuals = []
    for number, hook in enumerate(traits.hooks("visual"), 1):
        stem = "visual" if number == 1 else f"visual_{number}"
        every = code.interval(
            f"hooks.{stem}.every", f"{stem}_every".upper(), hook["every"]
        )
        folder, *rest = options(hook, stem, "dir names range bgr", code)
        visuals.append(Visual(when(every), folder, ", ".join(rest), remark(hook)))
    return visuals


def plan_stage(stage: str, ranked: list[Node], traits: Traits) -> list[Hook]:
    """Built-in hooks and runs of the user's, in order of priority."""
    # mmcv's iteration runner tells a user's hook of no epochs.
    calls_users = traits.by_epoch or stage.endswith("iter")
    if "_val_" in stage and not calls_users:
        return []
    active = [
        h
        for h in ranked
        if (calls_users if h.is_call else built_in_kind(h, stage, traits))
    ]
    lines = []
    called = 0
    for is_users, group in groupby(active, key=lambda hook: hook.is_call):
        hooks = list(group)
        if is_users:
            is_all = len(hooks) == sum(hook.is_call for hook in ranked)
            among = "" if is_all else f", slice({called}, {called + len(hooks)})"
            lines.append(Hook("user", f'"{stage}"{among}'))
            called += len(hooks)
        else:
            for hook in hooks:
                kind = built_in_kind(hook, stage, traits)
                lines.append(Hook(kind, remark=remark(hook)))
    return lines


def watcher(
    key: str, stem: str, owner: Node, choices: list[Node], traits: Traits, code: Code
) -> str:
    """The metric and the rule of a `Best`."""
    metric = str(metric_names.watched_metric(traits, *choices))
    named = [node for node in choices if node and node.value != "auto"]
    rule = owner["rule"] or (Node() if choices[0] else traits.spec["eval.rule"])
    rule = rule or Node(metric_names.direction(metric))
    name = code.value(f"{key}.metric", f"{stem}_METRIC", [*named, Node(metric)][0])
    return f"{name}, {code.value(f'{key}.rule', f'{stem}_RULE', rule)}"


def in_order_of_priority(traits: Traits) -> list[Node]:
    def rank(hook: Node) -> int:
        # Other hooks may rely on the epoch having been told.
        goes_first = hook in traits.hooks("set_epoch") and not hook["priority"]
        return -1 if goes_first else priority(hook)

    return sorted(traits.spec["hooks"] if traits.trains else (), key=rank)


def users_calls(hooks: list[Node]) -> Node:
    calls = [hook.value | {"priority": Node()} for hook in hooks if hook.is_call]
    return Node([Node(call) for call in calls])


def plan_hooks(traits: Traits, code: Code, when: Condition = due) -> Hooks:
    ranked = in_order_of_priority(traits)
    stalling = None
    patience = ""
    for hook in traits.hooks("early_stopping"):
        choices = [hook["metric"], traits.spec["eval.save_best"]]
        watched = watcher("hooks.stopping", "STOPPING", hook, choices, traits, code)
        delta, patience = options(hook, "stopping", "min_delta patience", code)
        stalling = Hook("early_stopping", f"{watched}, {delta}", remark(hook))
    profiled = []
    for hook in traits.hooks("profiler"):
        profiled = options(hook, "profiler", "wait warmup active", code)
    if traits.user_hooks:
        code.guard_builder("hooks", "build_hooks", users_calls(ranked))
    return Hooks(
        users=[
            Hook("user", code.call(h, ("priority",)), remark(h))
            for h in ranked
            if h.is_call
        ],
        stages={stage: plan_stage(stage, ranked, traits) for stage in STAGES},
        visuals=plan_visuals(traits, code, when),
        stalling=stalling,
        patience=patience,
        profiler=", ".join(profiled),
    )


@rule
def hooks_are_single(_: Node, traits: Traits) -> Problems:
    for kind in ("ema", "early_stopping", "profiler", "precise_bn", "set_epoch"):
        for extra in traits.hooks(kind)[1:]:
            yield conflict(
                f"a spec can have one `{kind}` hook", extra, traits.hooks(kind)[0]
            )


@rule
def visuals_have_outputs(_: Node, traits: Traits) -> Problems:
    if traits.forward == "supervised" and not traits.takes_turns:
        for name in (name for hook in traits.hooks("visual") for name in hook["names"]):
            if name.value not in ("inputs", "output", "targets"):
                yield Problem(
                    f"a supervised step has no output `{name.value}`",
                    name.place,
                    "it has `inputs`, `output` and `targets`",
                )
