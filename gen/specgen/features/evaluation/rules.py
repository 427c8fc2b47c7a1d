"""Rules for evaluation and for what watches its metrics."""

from specgen.basis import metric_names
from specgen.basis.rule import Problems, conflict, idle, rule
from specgen.basis.traits import DETECTION_KINDS, IMAGE_KINDS, Traits, is_on, unit_of
from specgen.language.diagnostics import Problem, did_you_mean, listing
from specgen.language.nodes import Node
from specgen.language.schema import section

SCORED = {
    **dict.fromkeys(DETECTION_KINDS, "boxes"),
    **dict.fromkeys(IMAGE_KINDS, "images"),
    "accuracy": "class scores",
    "binary": "class scores",
    "multilabel": "a logit for each tag",
    "regression": "numbers",
    "miou": "label maps",
}


@rule
def data_is_evaluated(spec: Node, traits: Traits) -> Problems:
    if not traits.trains:
        return
    if (
        spec["eval"]
        and not spec["data.val"]
        and not spec["data.test"]
        and not spec["eval"].inherited
    ):
        yield Problem("`eval` needs `data.val` or `data.test`", spec["eval"].where)
    elif spec["eval"] and not spec["eval.type"] and not spec["data.test"]:
        yield Problem("`eval` needs a `type`, such as `accuracy`", spec["eval"].where)
    elif not traits.validates:
        yield from idle(spec, "data.val", "without an `eval.type` or a `val` phase")
    if not traits.validates and not traits.tests:
        yield from idle(spec, "data.val_batch_size", "where nothing is evaluated")


@rule
def options_fit_the_kinds(spec: Node, traits: Traits) -> Problems:
    options = spec["eval"]
    if not traits.tests:
        return
    for key, rules in section("eval").items():
        if "x-for" in rules and not set(rules["x-for"]) & set(traits.kinds):
            yield from idle(
                options,
                key,
                f"unless `eval.type` has one of {listing(rules['x-for'])}",
                "eval.",
            )
    if not (traits.detects or traits.pictures):
        yield from idle(options, "min_score", "where there are no boxes", "eval.")
    elif not (is_on(options["save_images"]) or "confusion" in traits.kinds):
        yield from idle(options, "min_score", "without `save_images`", "eval.")
    if not traits.evaluates:
        yield from idle(
            options,
            "every start save_best rule",
            "without evaluations of `data.val` during training",
            "eval.",
        )
    elif not options["save_best"]:
        yield from idle(options, "rule", "without `save_best`", "eval.")
    if "miou" in traits.kinds and not options["num_classes"]:
        yield Problem("`miou` needs `eval.num_classes`", options.where)
    if options["ensemble"].value and (
        traits.scores_boxes or "accuracy" in traits.kinds
    ):
        yield conflict(
            "`ensemble` is for models whose output is an image",
            options["ensemble"],
            options["type"],
        )
    if options["ensemble"].value and isinstance(spec["select.inputs"].value, list):
        yield conflict(
            "`ensemble` turns one input only",
            options["ensemble"],
            spec["select.inputs"],
        )
    if traits.picks_worst and traits.prediction_kind in ("any", "plain"):
        yield Problem(
            "`pick: worst` needs an `eval.type` that tells what an error is",
            options["save_images.pick"].where,
            "add one such as `accuracy`, `coco`, `miou` or `psnr`",
        )
    elif traits.prediction_kind == "scores" and not traits.picks_worst:
        reason = "on class scores, unless it has `pick: worst`"
        yield from idle(options, "save_images", reason, "eval.")
    if not traits.predicts:
        keys = "save_images ensemble"
        if not traits.perplexity_from_loss:  # There, it decides whether to predict.
            keys += " save_predictions"
        yield from idle(options, keys, "where only the loss is computed", "eval.")
    start = options["start"]
    every = options["every"]
    run_unit = "epochs" if traits.by_epoch else "iters"
    unit = unit_of(every) if every else run_unit
    if isinstance(start.value, str) and unit_of(start) != unit:
        yield conflict(
            f"`eval.start` must count {unit}, as `eval.every` does", start, every
        )


@rule
def kinds_can_share_a_pass(spec: Node, traits: Traits) -> Problems:
    scored = {SCORED[kind]: kind for kind in traits.kinds if kind in SCORED}
    has_classes = not (traits.scores_images or traits.detects) or traits.scores_boxes
    has_classes &= not {"multilabel", "regression"} & set(traits.kinds)
    if "confusion" in traits.kinds and not has_classes:
        message = "`confusion` counts class scores, the pixels of `miou`, or the boxes of `coco` or `voc`"
        yield Problem(message, spec["eval.type"].where)
    if len(scored) > 1:
        needs = " and ".join(f"`{kind}` scores {what}" for what, kind in scored.items())
        yield Problem(
            f"one prediction cannot serve these kinds: {needs}",
            spec["eval.type"].where,
            "keep one, or combine them in a metric of your own",
        )
    if "dataset" in traits.kinds:
        further = [f"val_sets.{name}" for name, _ in spec["data.val_sets"].items()]
        for role in ("val", "test", *further):
            parts = list(spec[f"data.{role}"])
            if len(parts) > 1 or not all(part.is_call for part in parts):
                yield conflict(
                    f"`eval: dataset` needs `data.{role}` to be one dataset of your own",
                    spec[f"data.{role}"],
                    spec["eval.type"],
                )


def is_given(traits: Traits, owner: Node, *choices: Node) -> Problems:
    metric = metric_names.watched_metric(traits, *choices)
    place = choices[0].place or owner.where
    if metric is None:
        yield Problem(
            "the first metric's name is known only to your code",
            place,
            "name the metric to watch",
        )
    elif not metric_names.may_produce(traits, metric):
        known = metric_names.known_names(traits)
        main = [name for name in known if "/" not in name]
        hint = did_you_mean(metric, known) or f"it gives {listing(main)}"
        if choices[0] or len(choices) == 1:
            yield Problem(f"this evaluation gives no metric `{metric}`", place, hint)


def can_be_watched(traits: Traits, owner: Node, *choices: Node) -> Problems:
    metric = metric_names.watched_metric(traits, *choices)
    rule = owner["rule"] or (not choices[0] and traits.spec["eval.rule"])
    yield from is_given(traits, owner, *choices)
    is_known = metric and metric_names.may_produce(traits, metric)
    if metric and is_known and not (rule or metric_names.direction(metric)):
        yield Problem(
            f"cannot tell whether a higher `{metric}` is better",
            choices[0].place or owner.where,
            "add `rule: greater` or `rule: less`",
        )


@rule
def best_metric_exists(spec: Node, traits: Traits) -> Problems:
    if traits.evaluates and spec["eval.save_best"]:
        yield from can_be_watched(traits, spec["eval"], spec["eval.save_best"])


@rule
def early_stopping_has_a_metric(spec: Node, traits: Traits) -> Problems:
    for hook in traits.hooks("early_stopping"):
        if traits.evaluates:
            yield from can_be_watched(
                traits, hook, hook["metric"], spec["eval.save_best"]
            )
        else:
            yield Problem(
                "`early_stopping` needs an `eval.type` and `data.val`", hook.where
            )


@rule
def plateaus_have_a_metric(spec: Node, traits: Traits) -> Problems:
    for node in traits.plateaus:
        metric = metric_names.plateau_metric(traits, node)
        if not traits.evaluates:
            hint = "for the validation loss, write `eval: loss`"
            yield Problem(
                "`plateau` needs an `eval.type` and `data.val`", node.where, hint
            )
        elif not (metric and metric_names.may_produce(traits, metric)):
            yield from is_given(traits, node, node["metric"], spec["eval.save_best"])
        elif not (node["mode"] or metric_names.plateau_mode(traits, node)):
            yield Problem(
                f"cannot tell whether a higher `{metric}` is better",
                node["metric"].place or node.where,
                "add `mode: max` or `mode: min`",
            )
