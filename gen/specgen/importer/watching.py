"""The metric that picks the best checkpoint or stops the run, and its direction."""

import re
from typing import Any

from specgen.basis.metric_names import direction
from specgen.importer.draft import Draft, Section, brief, listed
from specgen.importer.evaluation import USUAL_CAPS

BEST_KEYS = ("save_best", "key_indicator", "rule", "greater_keys", "less_keys")
OWN_KINDS = ("dataset", "evaluator")


def first_metric_name(draft: Draft) -> str:
    block = draft.spec["eval"]
    if block["type"] == "evaluator":
        first = block["evaluator"].get("metrics", [{}])[0]
        ranks = first.get("topk", 1)
        rank = listed(ranks["_tuple_"] if isinstance(ranks, dict) else ranks)[0]
        names = {"Accuracy": f"accuracy/top{rank}", "AccMetric": "acc/top1"}
        return "" if "prefix" in first else names.get(first.get("type"), "")
    options = block.get("options", {})
    metric = next(iter(listed(options.get("metric") or options.get("metrics"))), "")
    names = {"accuracy": "accuracy_top-1", "top_k_accuracy": "top1_acc", "mAP": "mAP"}
    return "" if "metric_options" in options else names.get(str(metric), "")


def built_in_name(name: str, block: dict[str, Any]) -> str:
    """The name that a built-in kind gives to one of the project's metrics."""
    name = re.sub(r".*top\D?(\d+).*", r"top\1", name.rpartition("/")[2])
    known = {
        "accuracy": [f"top{k}" for k in block.get("topk", ())],
        "coco": [
            f"{part}_mAP{end}"
            for part in block.get("iou_types", ["bbox"])
            for end in ("", "_50", "_75", "_s", "_m", "_l")
        ],
        "recall": [f"AR@{count}" for count in block.get("proposals", USUAL_CAPS)],
        "voc": ["mAP"],
        "miou": ["mIoU", "mAcc", "aAcc"],
    }
    names = [own for kind in listed(block["type"]) for own in known.get(kind, [kind])]
    return next((own for own in names if own.lower() == name.lower()), "")


def own_name(name: str, draft: Draft) -> str:
    """Empty if the spec's evaluation does not give this metric."""
    block = draft.spec["eval"]
    return name if block["type"] in OWN_KINDS else built_in_name(name, block)


def stated_rule(name: str, owner: Section) -> str | None:
    """As in mmcv: `rule`, else a key that is the name, else one that is part of it."""
    rules = listed(owner.take("rule"))
    name = name.lower()
    keys = [
        (key.lower(), rule)
        for rule in ("greater", "less")
        for key in listed(owner.take(f"{rule}_keys"))
    ]
    rules += [rule for key, rule in keys if key == name]
    rules += [rule for key, rule in keys if key in name]
    return next(iter(rules), None)


def needed_rule(name: str, stated: str | None, key: str, draft: Draft) -> str | None:
    """None where the name tells the direction."""
    if stated or direction(name):
        return stated
    draft.todo(key, f"check that a higher `{name}` is better")
    return "greater"


def carry_best(owner: Section, draft: Draft) -> None:
    names = listed(owner.first("save_best", "key_indicator"))
    if not names or names == [False]:
        return
    if len(names) > 1:
        draft.todo("eval", f"one best checkpoint is kept, so not one for {names[1:]}")
    is_auto = names[0] in ("auto", True)
    if is_auto and draft.spec["eval"]["type"] not in OWN_KINDS:
        draft.set("eval.save_best", "auto")
        draft.set("eval.rule", next(iter(listed(owner.take("rule"))), None))
        return
    theirs = first_metric_name(draft) if is_auto else str(names[0])
    if not (name := own_name(theirs, draft)):
        draft.todo(
            "eval", f"`save_best = {names[0]!r}`: name the metric in `save_best`"
        )
        return
    draft.set("eval.save_best", name)
    draft.set("eval.rule", needed_rule(name, stated_rule(theirs, owner), "eval", draft))


def carry_early_stopping(hook: Section, draft: Draft) -> None:
    original = brief(hook.rest)
    theirs = str(hook.take("monitor", ""))
    evaluates = "eval" in draft.spec and "val" in draft.spec["data"]
    if not (name := evaluates and own_name(theirs, draft)):
        draft.todo(
            "hooks",
            f"`EarlyStoppingHook` watches a metric that is not evaluated here; see the hook `early_stopping`: {original}",
        )
        return
    gain = hook.take("min_delta", 0.1)
    # The projects give these in percent, and the built-in kinds from 0 to 1.
    kind = draft.spec["eval"]["type"]
    if kind == "miou" or (kind == "accuracy" and theirs.startswith("accuracy")):
        gain = round(gain / 100, 12)
    options = {
        "metric": name,
        "rule": needed_rule(name, stated_rule(theirs, hook), "hooks", draft),
        "patience": hook.take("patience", 5),
        "min_delta": gain,
    }
    draft.add_hook("early_stopping", **{k: v for k, v in options.items() if v})
    draft.finish("hooks", hook, "priority strict check_finite")
