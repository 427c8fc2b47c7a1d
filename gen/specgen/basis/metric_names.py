"""The names that an evaluation will give, as far as the spec tells."""

import re

from specgen.basis.traits import DETECTION_KINDS, Traits
from specgen.language.nodes import Node

# The short names count as whole words only: `terrain` is no error.
LOWER_IS_BETTER = re.compile(
    r"(loss|losses|errors?|lpips|perplexity)(?![a-z])"
    r"|(?<![a-z])(err|r?mse|mae|fid|niqe|brier|dssim|f[pn]r|eer)(?![a-z])",
    re.IGNORECASE,
)
HIGHER_IS_BETTER = re.compile(
    r"accuracy|top_?(\d|k)|psnr|ssim|recall|precision|f1|auroc|jaccard|^score$"
    r"|(?<![a-z])[ma]?(acc|iou|dice|auc|ap|ar|nds|tpr)(?![a-z])|^r2$",
    re.IGNORECASE,
)
# A fall in a score, or in an error, need not count as the score or the error does.
FALL = r"drop|reduction|decrease"
TURNS = {
    "less": re.compile(rf"(?i)({FALL})$|^neg_(mean|median|root|log)_"),
    "greater": re.compile(rf"(?i)({FALL}|gap|degradation)$"),
}


def names_of(kind: str, options: Node) -> list[str]:
    """Names that end in `/` go on with a class. The main metric is first."""
    if kind == "accuracy":
        return [f"top{k.value}" for k in options["topk"]]
    if kind == "recall":
        limits = [limit.value for limit in options["proposals"]]
        by_iou = [f"recall@{n}/0.{iou}" for n in limits for iou in range(50, 100, 5)]
        return [f"AR@{limit}" for limit in limits] + by_iou
    if kind == "coco":
        names = ["mAP", "mAP_50", "mAP_75", "AP/", "AP_50/"]
        names += [f"{name}_{size}" for name in ("mAP", "AR") for size in "sml"]
        names += [f"AR@{cap.value}" for cap in options["max_dets"]]
        return [f"{iou.value}_{name}" for iou in options["iou_types"] for name in names]
    if kind == "confusion":
        of_boxes = any(
            k.value in DETECTION_KINDS for k in options["type"] if not k.is_call
        )
        prefix = "box_" if of_boxes else ""
        figures = [f"{prefix}{name}" for name in ("f1", "precision", "recall")]
        return [*(f"macro_{name}" for name in figures), *(f"{n}/" for n in figures)]
    fixed = {
        "voc": ["mAP", "AP/", "recall/"],
        "miou": ["mIoU", "mDice", "mAcc", "aAcc", "IoU/", "Dice/", "Acc/"],
        "binary": ["auroc", "ap", "f1", "accuracy", "AP/", "f1/"],
        "multilabel": ["mAP", "macro_f1", "micro_f1", "AP/", "f1/"],
        "regression": ["mae", "rmse", "r2"],
        "dataset": [],
        "evaluator": [],
    }
    return fixed.get(kind, [kind])


def listed_classes(traits: Traits) -> list[str]:
    """The training set's classes, where the spec writes them out."""
    first = next(iter(traits.spec["data.train"]), Node())
    classes = Node() if first.is_call else first["classes"]
    if any(node.parts for node in classes.walk()):
        return []
    return [str(name.value) for name in classes]


def known_names(traits: Traits) -> list[str]:
    classes = listed_classes(traits) or [""]
    names = []
    for kind in traits.kinds:
        for name in names_of(kind, traits.spec["eval"]):
            endings = classes if name.endswith("/") else [""]
            names += [name + ending for ending in endings]
    further = [key for key, _ in traits.spec["data.val_sets"].items()]
    return names + [f"{key}.{name}" for key in further for name in names]


def user_metric_names(traits: Traits) -> list[str]:
    """The names under which the user's metrics are logged, if each gives one number."""
    paths = [node.callee.value for node in traits.user_metrics]
    taken = [*traits.kinds]
    names = []
    for stem in (re.split(r"[.:]", path)[-1] for path in paths):
        names.append(f"{stem}_{taken.count(stem) + 1}" if stem in taken else stem)
        taken.append(stem)
    return names


def may_produce(traits: Traits, name: str) -> bool:
    if traits.user_metrics or {"dataset", "evaluator"} & set(traits.kinds):
        return True
    if "loss" in traits.kinds and traits.may_name_terms:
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
    if first is None or first.is_call or first.value in ("dataset", "evaluator"):
        return None
    return names_of(first.value, traits.spec["eval"])[0]


def watched_metric(traits: Traits, *choices: Node) -> str | None:
    """The first of `choices` that names a metric, else the evaluation's first."""
    named = [str(node.value) for node in choices if node and node.value != "auto"]
    return named[0] if named else first_metric(traits)


def direction(metric: str) -> str | None:
    for part in re.split(r"[/.]", metric):  # A class's name comes after the metric's.
        # The rest says where it is measured.
        measured = re.split(r"(?i)_at_|@", part)[0]
        for rule, words in (("less", LOWER_IS_BETTER), ("greater", HIGHER_IS_BETTER)):
            if words.search(measured):
                return None if TURNS[rule].search(measured) else rule
    return None


def plateau_metric(traits: Traits, schedule: Node) -> str | None:
    return watched_metric(traits, schedule["metric"], traits.spec["eval.save_best"])


def plateau_mode(traits: Traits, schedule: Node) -> str | None:
    """`eval.rule` holds where the schedule watches what `save_best` does."""
    metric = plateau_metric(traits, schedule)
    options = traits.spec["eval"]
    is_best = metric == watched_metric(traits, options["save_best"])
    rule = (is_best and options["rule"].value) or direction(metric or "")
    return {"greater": "max", "less": "min"}.get(rule or "")
