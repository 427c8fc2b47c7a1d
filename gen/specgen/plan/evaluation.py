"""One evaluation: what it predicts, accumulates and scores."""

from dataclasses import dataclass, field

from specgen.checks.metric_names import user_metric_names
from specgen.checks.traits import Traits, is_on
from specgen.plan.code import Code
from specgen.plan.literals import literal


@dataclass
class Scoring:
    """Lines of `evaluate`: before the pass, for each batch, and the results after it."""

    before: list[str] = field(default_factory=list)
    each_batch: list[str] = field(default_factory=list)
    results: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Evaluation:
    scoring: Scoring
    user_metrics: list[str]
    predict: str
    in_lockstep: bool
    has_means: bool
    is_proven: bool  # training has shown that batches and outputs have the right form
    labelled: str  # tells a batch with targets, where one may lack them
    pictures: str  # whether the sample `index` is drawn


def options(names: str, code: Code) -> str:
    return ", ".join(code.value(f"eval.{name}") for name in names.split())


def plan_scoring(traits: Traits, code: Code) -> Scoring:
    scoring, kinds = Scoring(), traits.kinds
    if "accuracy" in kinds:
        scoring.before.append(f"hits = Hits({options('topk', code)})")
        scoring.each_batch.append("hits.add(predictions, targets)")
        scoring.results.append("hits.result()")
    if traits.scores_images:
        scoring.before.append(
            f"pixels = Pixels({options('data_range crop_border channel quantize', code)})"
        )
        scores = ", ".join(
            f'"{kind}": {kind}(*pair)' for kind in kinds if kind in ("psnr", "ssim")
        )
        scoring.before.append("pixels.log_convention()")
        scoring.each_batch += [
            "for pair in pixels.pairs(predictions, targets):",
            f"    means.add({{{scores}}}, 1)",
        ]
    if "miou" in kinds:
        scoring.before.append(
            f"counts = PixelCounts({options('num_classes ignore_index', code)})"
        )
        scoring.each_batch.append("counts.add(predictions, targets)")
        scoring.results.append("counts.result(dataset)")
    if "evaluator" in kinds:
        evaluator = code.function("eval.evaluator", "evaluator")
        scoring.before.append(f"scores = EvaluatorScores({evaluator}, dataset)")
        scoring.each_batch.append("scores.add(indices, predictions, batch)")
        scoring.results.append("scores.result()")
    on_main = {
        "coco": lambda: f"score_coco(records, dataset, {options('iou_types max_dets', code)})",
        "voc": lambda: f"score_voc(records, dataset, {options('iou mode plus_one', code)})",
        "recall": lambda: f"score_recall(records, {options('proposals plus_one', code)})",
        "dataset": lambda: f'named_numbers(dataset.evaluate(results{dataset_options(traits, code)}), "score")',
    }
    scoring.results += [
        f"world.on_main(lambda: {on_main[kind]()})" for kind in kinds if kind in on_main
    ]
    return scoring


def dataset_options(traits: Traits, code: Code) -> str:
    return f", **{code.value('eval.options')}" if traits.spec["eval.options"] else ""


def is_proven(traits: Traits) -> bool:
    keys = ("loss", "eval.predict", "data.test")
    is_plain = traits.uses_forward and traits.forward == "supervised"
    return traits.trains and is_plain and not any(traits.spec[key] for key in keys)


def predictor(traits: Traits, code: Code) -> str:
    node = traits.spec["eval.predict"]
    if node.is_call or not node:
        return code.function("eval.predict", "predict") if node else ""
    if traits.scores_boxes:
        return f"partial(detect_{node.value}, dataset, indices, {traits.scores_masks})"
    return f"predict_{node.value}"


def plan_evaluation(traits: Traits, code: Code) -> Evaluation:
    spec, metrics, names = traits.spec, [], user_metric_names(traits)
    for number, node in enumerate(traits.user_metrics, 1):
        metric = code.function(
            "eval.type", "metric" if number == 1 else f"metric_{number}", node
        )
        metrics.append(f"UserMetric({metric}, {literal(names[number - 1])})")
    labelled = ""
    if spec["data.test"] and traits.predicts:
        labelled = (
            'targets and "boxes" in targets[0]'
            if traits.detects
            else "targets is not None"
        )
    images, pictures = spec["eval.save_images"], ""
    if is_on(images) and traits.predicts and traits.prediction_kind != "scores":
        limit = (
            code.value("eval.save_images")
            if images.parts or images.value is not True
            else "True"
        )
        pictures = limit if isinstance(images.value, bool) else f"index < {limit}"
    return Evaluation(
        scoring=plan_scoring(traits, code),
        user_metrics=metrics,
        predict=predictor(traits, code),
        in_lockstep=traits.sharded or bool(metrics),
        has_means=bool({"loss", "psnr", "ssim"}.intersection(traits.kinds)),
        is_proven=is_proven(traits),
        labelled=labelled,
        pictures=pictures,
    )
