"""The names that an evaluation will give, as far as the spec tells."""

import re

from specgen.nodes import Node
from specgen.traits import Traits

LOWER_IS_BETTER = re.compile(r"loss|err|mse|mae|fid|lpips|perplexity", re.IGNORECASE)
HIGHER_IS_BETTER = re.compile(
    r"acc|top|(?<![a-z])m?a[pr](?![a-z])|iou|psnr|ssim|recall|precision|f1|auc|auroc|dice|jaccard|score|nds",
    re.IGNORECASE,
)


def names_of(kind: str, options: Node) -> list[str]:
    """Names that end in `/` go on with a class or an IoU. The main metric is first."""
    if kind == "accuracy":
        return [f"top{k.value}" for k in options["topk"]]
    if kind == "recall":
        return [
            name
            for n in options["proposals"]
            for name in (f"AR@{n.value}", f"recall@{n.value}/")
        ]
    if kind == "coco":
        names = ["mAP", "mAP_50", "mAP_75", "AP/", "AP_50/"]
        names += [f"{name}_{size}" for name in ("mAP", "AR") for size in "sml"]
        names += [f"AR@{cap.value}" for cap in options["max_dets"]]
        return [f"{iou.value}_{name}" for iou in options["iou_types"] for name in names]
    fixed = {
        "voc": ["mAP", "AP/", "recall/"],
        "miou": ["mIoU", "mAcc", "aAcc", "IoU/", "Acc/"],
        "dataset": [],
    }
    return fixed.get(kind, [kind])


def known_names(traits: Traits) -> list[str]:
    return [
        name for kind in traits.kinds for name in names_of(kind, traits.spec["eval"])
    ]


def user_metric_name(metric: Node) -> str:
    """The name under which a user's metric that gives one number is logged."""
    return re.split(r"[.:]", (metric["_target_"] or metric["_ref_"]).value)[-1]


def may_produce(traits: Traits, name: str) -> bool:
    if traits.user_metrics or "dataset" in traits.kinds:
        return True
    has_terms = traits.forward != "supervised" or traits.takes_turns
    if "loss" in traits.kinds and has_terms and "loss" in name:
        return True
    return any(
        name.startswith(known) if known.endswith("/") else name == known
        for known in known_names(traits)
    )


def first_metric(traits: Traits) -> str | None:
    """What `auto` stands for; None where only the user's code knows."""
    first = next(iter(traits.spec["eval.type"]), None)
    if first is None or first.is_call or first.value == "dataset":
        return None
    return names_of(first.value, traits.spec["eval"])[0]


def watched_metric(traits: Traits, *choices: Node) -> str | None:
    """The first of `choices` that names a metric, else the evaluation's first."""
    named = [str(node.value) for node in choices if node and node.value != "auto"]
    return named[0] if named else first_metric(traits)


def direction(metric: str) -> str | None:
    column = metric.partition("/")[0]  # A class may be called "terrier".
    if LOWER_IS_BETTER.search(column):
        return "less"
    return "greater" if HIGHER_IS_BETTER.search(column) else None
