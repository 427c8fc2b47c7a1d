"""One evaluation: what it predicts, counts and scores."""

from dataclasses import dataclass

from specgen.basis.code import Code
from specgen.basis.literals import literal
from specgen.basis.metric_names import user_metric_names
from specgen.features.evaluation.prediction import (
    Predictor,
    own_predict,
    plan_predictor,
)
from specgen.features.evaluation.records import (
    Records,
    drawn,
    keeps_predictions,
    plan_records,
)
from specgen.features.evaluation.scoring import (
    Scorer,
    converted,
    labelled,
    mean_result,
    options,
    task_scorers,
)
from specgen.features.step import ignored_label
from specgen.features.weighing import plan_weighing
from specgen.plan.plain.shape import Shape

PAIR = "predictions, targets"


@dataclass(frozen=True)
class UserMetric:
    variable: str
    metric: str
    name: str


@dataclass(frozen=True)
class Evaluation:
    predictor: Predictor | None
    batch: str  # what the loop calls it
    prediction: str  # the statement; empty where nothing is predicted
    scorers: list[Scorer]
    user_metrics: list[UserMetric]
    labelled: str  # tells a batch with targets, where one may lack them
    metric_targets: str
    ignored_label: str
    image_scores: str
    records: Records | None
    drawn: str  # whether the sample `index` is drawn; empty if all are
    drawing: str  # where no record is kept
    predictions: str  # the entries of `predictions.json`
    results: list[str]
    uses_indices: bool
    uses_pictures: bool
    gathers: bool


def batch_scorers(has: Shape, code: Code) -> list[Scorer]:
    gather = "gather" if has.distributed else ""
    ignored = ignored_label(has)
    scorers = task_scorers(has, gather)
    if has.scores_images or "loss" in has.kinds:
        start = plan_weighing(has, code).means if "loss" in has.kinds else "Means()"
        scorers.append(Scorer("means", start, result=mean_result(has, gather)))
    if has.counts_top1:
        share = (
            "sum(gather(correct)) / sum(gather(total))" if gather else "correct / total"
        )
        scorers.append(Scorer("correct = total", "0", result=f'{{"top1": {share}}}'))
    elif "accuracy" in has.kinds:
        start = f"Hits({options('topk', code)}, {ignored})"
        scorers.append(Scorer("hits", start, PAIR, f"hits.result({gather})"))
    if has.scores_images:
        chosen = options("data_range crop_border channel quantize", code)
        scorers.append(Scorer("pixels", f"Pixels({chosen})"))
    if "miou" in has.kinds:
        start = f"PixelCounts({options('num_classes ignore_index', code)}, {ignored})"
        arguments = f"dataset, {gather}" if gather else "dataset"
        result = f"counts.result({arguments})"
        scorers.append(Scorer("counts", start, PAIR, result))
    return scorers


def box_results(has: Shape, code: Code) -> list[str]:
    calls = {
        "coco": ("score_coco(records, dataset, {})", "iou_types max_dets"),
        "voc": ("score_voc(records, dataset, {})", "iou mode plus_one"),
        "recall": ("score_recall(records, {})", "proposals plus_one"),
    }
    chosen = [calls[kind] for kind in has.kinds if kind in calls]
    return [call.format(options(names, code)) for call, names in chosen]


def user_metrics(has: Shape, code: Code) -> list[UserMetric]:
    metrics = []
    named = zip(has.user_metrics, user_metric_names(has), strict=True)
    for number, (node, name) in enumerate(named, 1):
        stem = "metric" if number == 1 else f"metric_{number}"
        metrics.append(
            UserMetric(stem, code.function(f"eval.{stem}", stem, node), literal(name))
        )
    return metrics


def drawing(records: Records, has: Shape, code: Code) -> str:
    white = f", {code.value('eval.data_range')}" if has.scores_images else ""
    calls = {
        "image": f"save_image(pictures, index, prediction{white})",
        "label_map": "save_label_map(pictures, index, prediction)",
    }
    return calls.get(has.prediction_kind, records.record)


def plan_evaluation(has: Shape, code: Code) -> Evaluation:
    kind = has.prediction_kind if has.predicts else ""
    scorers = batch_scorers(has, code)
    users = user_metrics(has, code)
    has_targets = labelled(has)
    has_records = has.scores_boxes or has.writes_predictions or has.draws
    keeps = keeps_predictions(has, code)
    records = plan_records(has, code, keeps) if kind and has_records else None
    reads_targets = bool(users or any(scorer.name != "means" for scorer in scorers))
    reads_targets |= bool(records) and kind in ("boxes", "any")
    reads_targets |= has.scores_loss and bool(has_targets)
    predicts = reads_targets or bool(records)

    own = own_predict(has, code) if predicts else ""
    predictor = plan_predictor(has, code, own) if predicts else None
    pair = PAIR if reads_targets else "predictions, _"
    batch = "batch"
    prediction = f"{pair} = {'predict' if predictor else own}(model, batch)"
    is_textbook = predictor == Predictor("", False, "batch", "model(inputs)")
    needs_batch = has.scores_loss or kind == "boxes" or "perplexity" in has.kinds
    if is_textbook and not needs_batch:
        predictor = None
        batch = "(inputs, targets)" if reads_targets else "(inputs, _)"
        prediction = "predictions = model(inputs)"

    results = [scorer.result for scorer in scorers if scorer.result]
    results += box_results(has, code)
    results += [f"score_with({user.variable}, {user.name})" for user in users]
    predictions = converted(has) if has.writes_predictions else ""
    image_scores = [f'"{k}": {k}(*pair)' for k in has.kinds if k in ("psnr", "ssim")]
    return Evaluation(
        predictor=predictor,
        batch=batch,
        prediction=prediction if predicts else "",
        scorers=scorers,
        user_metrics=users,
        labelled=has_targets if scorers else "",
        metric_targets=(
            f"targets if {has_targets} else None"
            if has_targets and has.detects
            else "targets"
        ),
        ignored_label=ignored_label(has),
        image_scores=f"{{{', '.join(image_scores)}}}" if image_scores else "",
        records=records,
        drawn=drawn(has, code) if has.draws else "",
        drawing=drawing(records, has, code) if records else "",
        predictions=predictions,
        gathers=bool(scorers or users or records),
        results=results or ["{}"],
        uses_indices=bool(records) or has.held_out_loss or not has.proven_outputs,
        uses_pictures=bool(records)
        and (has.draws or kind in ("image", "label_map", "any")),
    )
