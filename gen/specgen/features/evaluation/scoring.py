"""One evaluation: what it predicts, accumulates and scores."""

import re
from dataclasses import dataclass

from specgen.basis.code import Code
from specgen.basis.literals import call, literal, only_if
from specgen.basis.metric_names import user_metric_names
from specgen.basis.switches import Switches
from specgen.features.evaluation.prediction import (
    Predictor,
    own_predict,
    plan_predictor,
)
from specgen.features.evaluation.records import (
    Records,
    image_count,
    inputs_in_batch,
    min_score,
    plan_records,
    wish_for_predictions,
)
from specgen.features.evaluation.validating import held_out_contexts
from specgen.features.further_sets import output_dir
from specgen.features.step import ignored_label, in_evaluation, plan_step
from specgen.features.weighing import plan_weighing


@dataclass(frozen=True)
class Scorer:
    """A variable of `evaluate`. If it `takes` something, each batch adds that to it."""

    name: str
    start: str
    takes: str = ""
    result: str = ""


@dataclass(frozen=True)
class Evaluation:
    predictor: Predictor | None
    loading: str  # of the weights to test
    tested: str
    confused: str
    worst: str  # the inputs that the worst samples are drawn from
    optimizer_parameter: str
    scorers: list[Scorer]
    contexts: list[str]
    batch: str  # what the loop calls it
    prediction: str
    predict: str
    predicts_always: bool  # and not only in a test
    checks_always: bool
    labelled: str  # tells a batch with targets, where one may lack them
    losses: str
    loss_on_all_ranks: str
    image_scores: str
    user_metrics: list[str]
    metric_targets: str
    records: Records | None
    keeps_predictions: str  # empty where a test always does
    converter: str  # from records to the entries of `predictions.json`
    results: list[str]

    @property
    def uses_dataset(self) -> bool:
        texts = [self.predict, *self.results, *(each.start for each in self.scorers)]
        draws_boxes = bool(self.records and self.records.images)
        return draws_boxes or any(re.search(r"[( ]dataset\b", text) for text in texts)


def options(names: str, code: Code) -> str:
    return ", ".join(code.value(f"eval.{name}") for name in names.split())


def mean_result(has: Switches, gather: str) -> str:
    result = f"means.result({gather})"
    return f"with_perplexity({result})" if has.perplexity_from_loss else result


def task_scorers(has: Switches, gather: str) -> list[Scorer]:
    """Those that are the same in both forms of script."""
    pair = "predictions, targets"
    ignored = ignored_label(has)
    scorers = []
    if "binary" in has.kinds:
        result = call("answers.result", "dataset", gather)
        scorers.append(Scorer("answers", f"BinaryScores({ignored})", pair, result))
    if "multilabel" in has.kinds:
        result = call("answers.result", "dataset", gather)
        scorers.append(Scorer("answers", f"MultilabelScores({ignored})", pair, result))
    if "regression" in has.kinds:
        result = call("errors.result", gather)
        scorers.append(Scorer("errors", "RegressionErrors()", pair, result))
    if "perplexity" in has.kinds and not has.perplexity_from_loss:
        # torch's own losses take the classes as the second axis.
        classes_last = not (has.own_loss and has.torchs_loss)
        start = f"TokenLosses(model, {ignored}, classes_last={classes_last})"
        result = call("tokens.result", gather)
        scorers.append(Scorer("tokens", start, f"{pair}, batch", result))
    return scorers


def batch_scorers(has: Switches, code: Code) -> list[Scorer]:
    scorers = task_scorers(has, "world.gather")
    kinds = has.kinds
    pair = "predictions, targets"
    if has.scores_images or "loss" in kinds:
        start = plan_weighing(has, code).means if "loss" in has.kinds else "Means()"
        scorers.append(Scorer("means", start, result=mean_result(has, "world.gather")))
    if has.counts_top1:
        hits = "np.concatenate(world.gather(hits))" if has.distributed else "hits"
        result = f'{{"top1": float(np.mean({hits}))}}'
        scorers.append(Scorer("hits", "[]", result=result))
    elif "accuracy" in kinds:
        start = f"Hits({options('topk', code)}, {ignored_label(has)})"
        scorers.append(Scorer("hits", start, pair, "hits.result(world.gather)"))
    if has.scores_images:
        chosen = options("data_range crop_border channel quantize", code)
        scorers.append(Scorer("pixels", f"Pixels({chosen})"))
    if "miou" in kinds:
        chosen = options("num_classes ignore_index", code)
        start = f"PixelCounts({chosen}, {ignored_label(has)})"
        scorers.append(Scorer("counts", start, pair, "report_miou(counts, dataset)"))
    if "confusion" in kinds and has.prediction_kind == "scores":
        scorers.append(Scorer("pairs", f"ClassPairs({ignored_label(has)})", pair))
    if "evaluator" in kinds:
        start = (
            f"EvaluatorScores({code.function('eval.evaluator', 'evaluator')}, dataset)"
        )
        scorers.append(
            Scorer("scores", start, "indices, predictions, batch", "scores.result()")
        )
    return scorers


def pairing(has: Switches, code: Code) -> str:
    """The least score and overlap with which a found box meets a true one."""
    overlap = code.value("eval.iou") if "voc" in has.kinds else "0.5"
    return f"min_score={min_score(code)}, least_overlap={overlap}"


def target_key(has: Switches, code: Code) -> str:
    """A further argument of `classes_of`, which picks one of several label columns."""
    is_named = isinstance(has.spec["select.targets"].value, str)
    return f", {code.value('select.targets')}" if is_named else ""


def judge(has: Switches, code: Code) -> str:
    """What tells how wrong a prediction is."""
    kind = has.prediction_kind
    if kind == "boxes":
        return f"partial(judge_boxes, {pairing(has, code)})"
    if kind == "scores":
        return f"partial(judge_class, ignored={ignored_label(has)})"
    if kind == "label_map":
        ignored = f"[{code.value('eval.ignore_index')}, {ignored_label(has)}]"
        return f"partial(judge_label_map, ignored={ignored})"
    if has.scores_images:
        return f"partial(judge_image, white={code.value('eval.data_range')})"
    return "judge_image"


def whole_set_result(kind: str, has: Switches, code: Code) -> str:
    """What rank 0 computes from all the predictions."""
    if kind == "coco":
        return f"report_coco(records, dataset, {options('iou_types max_dets', code)})"
    if kind == "voc":
        return f"report_voc(records, dataset, {options('iou mode plus_one', code)})"
    if kind == "recall":
        return f"report_recall(records, {options('proposals plus_one', code)})"
    if kind == "confusion" and has.scores_boxes:
        names = '["background", *class_names(dataset)]'
        return f"score_confusion(box_pairs(records, {pairing(has, code)}), {names}, {output_dir(has)}, of_boxes=True)"
    if kind == "confusion":
        ignored = [ignored_label(has)]
        if has.prediction_kind == "label_map":
            ignored.append(code.value("eval.ignore_index"))
        names = f"classes_of(dataset{target_key(has, code)})"
        return f"score_confusion(confused, {names}, {output_dir(has)}, [{', '.join(ignored)}])"
    if kind == "dataset":
        given = f", **{code.value('eval.options')}" if has.spec["eval.options"] else ""
        return f'named_numbers(dataset.evaluate(results{given}), "score")'
    return ""


def user_scorers(has: Switches, code: Code) -> list[Scorer]:
    scorers = []
    named = zip(has.user_metrics, user_metric_names(has), strict=True)
    for number, (node, name) in enumerate(named, 1):
        stem = "metric" if number == 1 else f"metric_{number}"
        start = f"UserMetric({code.function(f'eval.{stem}', stem, node)}, {literal(name)}, {ignored_label(has)})"
        scorers.append(Scorer(stem, start, result=f"{stem}.result()"))
    return scorers


def labelled(has: Switches) -> str:
    if not (has.spec["data.test"] and has.predicts):
        return ""
    return 'targets and "boxes" in targets[0]' if has.detects else "targets is not None"


def confused(has: Switches) -> str:
    """The counts of all ranks, where rank 0 cannot make them from its records."""
    counts = {"scores": "pairs.total()", "label_map": "pixel_pairs(counts)"}
    return counts.get(has.prediction_kind, "") if "confusion" in has.kinds else ""


def loading(has: Switches, code: Code) -> str:
    skip = "" if has.tests_strictly else f", skip={code.value('load_from.skip')}"
    load = f"load_weights(model, args.test, strict={has.tests_strictly}{skip})"
    reads = has.shares_classes or has.pictures or has.tests_loss_parameters
    reads |= has.trains or (has.own_test_set and bool(has.kinds))
    if has.may_test_initial_weights:
        return (
            f"checkpoint = {load} if args.test else {{}}"
            if reads
            else f"if args.test: {load}"
        )
    return f"checkpoint = {load}" if reads else load


def outputs(has: Switches, code: Code) -> list[Scorer]:
    """Where the predictions go."""
    kind = has.prediction_kind if has.predicts else ""
    scorers = [Scorer("kept", "{}")] if has.scores_boxes else []
    if has.scores_whole_set:
        scorers.append(Scorer("outputs", "{}"))
    if has.picks_worst:
        start = f"Worst({image_count(has, code)}, {judge(has, code)}, dataset)"
        scorers.append(Scorer("worst", start))
    if (has.draws or has.picks_worst) and has.trains:
        folder = '("images" if args.test else "eval_visuals")'
        return [*scorers, Scorer("pictures", f"{output_dir(has)} / {folder}")]
    if has.draws or has.picks_worst or kind in ("image", "label_map", "any"):
        return [*scorers, Scorer("pictures", f'{output_dir(has)} / "images"')]
    return scorers


def converted(has: Switches) -> str:
    """From `records` to the entries of `predictions.json`."""
    name = {"boxes": "coco_results", "any": "any_results"}.get(has.prediction_kind)
    entries = f"{name}(records, dataset)" if name else "records"
    return f"with_names({entries}, dataset)" if has.pictures else entries


def converter(has: Switches) -> str:
    entries = converted(has)
    return "" if entries == "records" else f"lambda records: {entries}"


def plan_evaluation(has: Switches, code: Code) -> Evaluation:
    kind = has.prediction_kind if has.predicts else ""
    has_loss = "loss" in has.kinds
    scorers = batch_scorers(has, code)
    users = user_scorers(has, code)
    scores_predictions = any(scorer.name != "means" for scorer in scorers)
    has_targets = labelled(has)
    reads_targets = bool(scores_predictions or users or (has_loss and has_targets))
    reads_targets |= kind in ("boxes", "any") or has.picks_worst
    is_needed = reads_targets or has.draws or has.sharded or has.scores_whole_set
    always = bool(kind) and (is_needed or not has.trains)

    own = own_predict(has, code)
    predictor = plan_predictor(has, code, own)
    batch = "batch"
    prediction = "predictions, targets" if reads_targets else "predictions, _"
    predict = in_evaluation(has, "predict" if predictor else own, "batch")
    is_plain = predictor == Predictor("", False, "batch", "model(inputs)")
    if (
        is_plain
        and has.inlines_loss
        and not {"evaluator", "perplexity"} & set(has.kinds)
        and kind != "boxes"
        and not (has.picks_worst or has.exports)
    ):
        predictor = None
        prediction = "predictions"
        predict = "model(inputs)"
        batch = "(inputs, targets)" if reads_targets else "(inputs, _)"

    losses = plan_step(has, code).held_out_call if has_loss else ""
    on_all_ranks = ""
    if has.sharded and has_loss:
        on_all_ranks = f"{losses} if {has_targets} else {{}}" if has_targets else losses
        losses = "losses"
    image_scores = [f'"{k}": {k}(*pair)' for k in has.kinds if k in ("psnr", "ssim")]
    results = [scorer.result for scorer in scorers if scorer.result]
    on_main = filter(None, [whole_set_result(k, has, code) for k in has.kinds])
    results += [f"on_main(lambda: {result})" for result in on_main]
    tested = "os.path.abspath(args.test)"
    return Evaluation(
        loading=loading(has, code),
        tested=f"args.test and {tested}" if has.may_test_initial_weights else tested,
        worst=inputs_in_batch(has, code) if has.picks_worst else "",
        confused=confused(has),
        predictor=predictor,
        optimizer_parameter=only_if(
            has_loss and has.passes_optimizer, ", optimizer: Any = None"
        ),
        scorers=scorers + users + outputs(has, code),
        contexts=held_out_contexts(has, has_loss),
        batch=batch,
        prediction=prediction,
        predict=predict,
        predicts_always=always,
        checks_always=always and not has.proven_outputs,
        labelled=has_targets if scorers else "",
        losses=losses,
        loss_on_all_ranks=on_all_ranks,
        image_scores=f"{{{', '.join(image_scores)}}}" if image_scores else "",
        user_metrics=[scorer.name for scorer in users],
        metric_targets=(
            f"targets if {has_targets} else None"
            if has_targets and has.detects
            else "targets"
        ),
        records=(
            plan_records(
                has, code, only_if(has.trains or has.optional_predictions, "spool")
            )
            if kind
            else None
        ),
        keeps_predictions=wish_for_predictions(has, code),
        converter=converter(has) if kind else "",
        results=results + [scorer.result for scorer in users] or ["{}"],
    )
