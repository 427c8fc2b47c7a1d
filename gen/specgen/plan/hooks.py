"""Hooks, as the lines that stand at each stage of the loop."""

from dataclasses import dataclass
from itertools import groupby

from specgen.checks import metric_names
from specgen.checks.traits import Traits
from specgen.language.nodes import Node
from specgen.plan.code import Builder, Code
from specgen.plan.intervals import due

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
class Hooks:
    stages: dict[str, list[str]]
    ema: str = ""
    profiler: str = ""
    early_stopping: str = ""
    patience: str = ""
    tells_epoch: bool = False


def priority(hook: Node) -> int:
    value = hook["priority"].value
    return 50 if value is None else int(PRIORITIES.get(str(value).upper(), value))


def remark(hook: Node) -> str:
    return f"  # hook priority {priority(hook)}" if hook["priority"] else ""


def options(hook: Node, stem: str, names: str, code: Code) -> list[str]:
    return [
        code.value(f"hooks.{stem}.{name}", f"{stem}_{name}".upper(), hook[name])
        for name in names.split()
    ]


def built_in_lines(hook: Node, stage: str, traits: Traits, code: Code) -> list[str]:
    if hook in traits.hooks("empty_cache"):
        general = stage.replace("_train", "").replace("_val", "")
        return [f"torch.cuda.empty_cache(){remark(hook)}"] * (
            general in hook["at"].plain()
        )
    if hook in traits.hooks("set_epoch") and stage == "before_train_epoch":
        return [f"tell_epoch(progress.epoch, model, train_set){remark(hook)}"]
    if stage != "after_train_iter":
        return []
    if hook in traits.hooks("ema"):
        update = f"ema.update(){remark(hook)}"
        return ["if updates:", f"    {update}"] if traits.accumulates else [update]
    if hook in traits.hooks("profiler"):
        return [f"trace.step(){remark(hook)}"]
    return []


def visual_lines(traits: Traits, code: Code) -> list[str]:
    """These follow the iteration's count, so they stand beside logging and saving."""
    lines = []
    for number, hook in enumerate(traits.hooks("visual"), 1):
        stem = "visual" if number == 1 else f"visual_{number}"
        condition = due(
            code.interval(f"hooks.{stem}.every", f"{stem}_every".upper(), hook["every"])
        )
        folder, *rest = options(hook, stem, "dir names range bgr", code)
        lines.append(f"if world.rank == 0 and {condition}:{remark(hook)}")
        lines.append(
            f"    save_grid(folder / {folder}, progress.iteration, losses, {', '.join(rest)})"
        )
    return lines


def stage_lines(
    stage: str, ranked: list[Node], traits: Traits, code: Code
) -> list[str]:
    """Built-in lines and calls of the user's hooks, in order of priority."""
    # mmcv's iteration runner tells a user's hook of no epochs.
    calls_users = traits.by_epoch or stage.endswith("iter")
    active = [
        h
        for h in ranked
        if (calls_users if h.is_call else built_in_lines(h, stage, traits, code))
    ]
    lines, called = [], 0
    for is_users, group in groupby(active, key=lambda hook: hook.is_call):
        hooks = list(group)
        if is_users:
            is_all = len(hooks) == sum(hook.is_call for hook in ranked)
            among = "" if is_all else f", slice({called}, {called + len(hooks)})"
            lines.append(f'hooks.call("{stage}"{among})')
            called += len(hooks)
        else:
            lines += [
                line
                for hook in hooks
                for line in built_in_lines(hook, stage, traits, code)
            ]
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


def plan_hooks(traits: Traits, code: Code) -> Hooks:
    ranked = in_order_of_priority(traits)
    if users := [hook for hook in ranked if hook.is_call]:
        calls = [f"{code.call(hook, ('priority',))},{remark(hook)}" for hook in users]
        expression = "\n".join(["[", *calls, "]"])
        code.builder(Builder("build_hooks", "hooks", expression, "list[Any]"), Node())
    stages = {stage: stage_lines(stage, ranked, traits, code) for stage in STAGES}
    ema = profiler = early_stopping = patience = ""
    for hook in traits.hooks("ema"):
        given = options(hook, "ema", "momentum warm_up interval", code)
        ema = f"MovingAverage(model, {', '.join(given)})"
    for hook in traits.hooks("profiler"):
        given = options(hook, "profiler", "wait warmup active", code)
        profiler = f"make_profiler(folder, {', '.join(given)})"
    for hook in traits.hooks("early_stopping"):
        choices = [hook["metric"], traits.spec["eval.save_best"]]
        watched = watcher("hooks.stopping", "STOPPING", hook, choices, traits, code)
        delta, patience = options(hook, "stopping", "min_delta patience", code)
        early_stopping = f'Best("early_stopping", {watched}, {delta}){remark(hook)}'
    stages["visuals"] = visual_lines(traits, code)
    tells_epoch = bool(traits.hooks("set_epoch"))
    return Hooks(stages, ema, profiler, early_stopping, patience, tells_epoch)
