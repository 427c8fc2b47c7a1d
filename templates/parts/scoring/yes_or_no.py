"""Scoring answers of yes or no: to one question, or to one for each class."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from parts.base.warning import warn_once
from parts.datasets.labels import classes_of
from parts.scoring.classification import as_batch
from parts.scoring.ranks import Gather, alone


def hits_by_threshold(logits: Any, truth: Any) -> tuple[Any, Any]:
    """The true and the false positives at each distinct logit, from the highest on."""
    order = np.argsort(-logits, kind="stable")
    ranked = logits[order]
    ends = np.flatnonzero(np.append(ranked[1:] != ranked[:-1], True))
    true = np.cumsum(truth[order])[ends]
    return true, ends + 1 - true


def precision_over_recall(logits: Any, truth: Any) -> float:
    """Average precision as in scikit-learn, where it is 0 without a positive."""
    true, false = hits_by_threshold(logits, truth)
    gains = np.diff(true, prepend=0)
    return float((gains * true / (true + false)).sum() / max(true[-1], 1))


def area_under_roc(logits: Any, truth: Any) -> float:
    true, false = hits_by_threshold(logits, truth)
    if not (true[-1] and false[-1]):
        warn_once("`auroc` has no value, since the evaluated samples are of one class.")
        return float("nan")
    heights = true - np.diff(true, prepend=0) / 2
    return float((np.diff(false, prepend=0) * heights).sum() / true[-1] / false[-1])


def f1_of(logits: Any, truth: Any) -> float:
    chosen = logits > 0
    return float(2 * (chosen & truth).sum() / max(chosen.sum() + truth.sum(), 1))


class Answers:
    """Keeps each sample's logits and true answers. A logit above 0 says yes."""

    def __init__(self, ignored: int) -> None:
        self.ignored = ignored
        self.logits: list[Any] = []
        self.truth: list[Any] = []

    def keep(self, logits: Tensor, targets: Tensor) -> None:
        if logits.isnan().any():
            raise ValueError("Expected logits, but got NaN.")
        is_known = (targets == 0) | (targets == 1) | (targets == self.ignored)
        if not is_known.all():
            found = float(targets[~is_known][0])
            raise ValueError(f"`eval.type` takes targets of 0 or 1, but got {found:g}.")
        self.logits.append(logits.numpy())
        self.truth.append(
            targets.to(torch.int8).masked_fill(targets == self.ignored, -1).numpy()
        )

    def joined(self, gather: Gather) -> list[tuple[Any, Any]]:
        """For each question, the logits and the answers of the samples that count."""
        ranks = gather((self.logits, self.truth))
        if not any(batches for batches, _ in ranks):
            return []
        logits = np.concatenate([batch for batches, _ in ranks for batch in batches])
        truth = np.concatenate([batch for _, batches in ranks for batch in batches])
        if logits.min() >= 0 and logits.max() <= 1:
            advice = "The scores take logits, so the model must not end in a sigmoid."
            warn_once(f"All outputs lie between 0 and 1. {advice}")
        columns = zip(logits.T, truth.T, strict=True)
        return [(own[true >= 0], true[true >= 0] == 1) for own, true in columns]


class BinaryScores(Answers):
    """From one logit for each sample, or from two."""

    def add(self, predictions: Any, targets: Any) -> None:
        logits = as_batch(predictions).double().cpu()
        logits = logits.reshape(len(logits), -1)
        labels = as_batch(targets).double().cpu().reshape(len(logits), -1)
        if labels.shape[1] == 2 and (labels.sum(1) == 1).all():  # one-hot
            labels = labels[:, 1:]
        if logits.shape[1] > 2 or labels.shape[1] > 1:
            found = f"{logits.shape[1]} logits and {labels.shape[1]} labels"
            expected = "one label, and one logit or two, for each sample"
            raise ValueError(f"`eval.type: binary` takes {expected}, but got {found}.")
        self.keep(logits.diff() if logits.shape[1] == 2 else logits, labels)

    def result(self, dataset: Any, gather: Gather = alone) -> dict[str, float]:
        questions = self.joined(gather)
        if not (questions and len(questions[0][0])):
            return {}
        logits, truth = questions[0]
        scores = {
            "auroc": area_under_roc(logits, truth),
            "ap": precision_over_recall(logits, truth),
            "f1": f1_of(logits, truth),
            "accuracy": float(((logits > 0) == truth).mean()),
        }
        if len(names := classes_of(dataset)) == 2:
            # `ap` and `f1` are those of label 1, which may not be the class of interest.
            negative, positive = names
            scores[f"AP/{negative}"] = precision_over_recall(-logits, ~truth)
            scores[f"f1/{negative}"] = f1_of(logits <= 0, ~truth)
            scores[f"AP/{positive}"] = scores["ap"]
            scores[f"f1/{positive}"] = scores["f1"]
        return scores


class MultilabelScores(Answers):
    """From a logit for each class."""

    def add(self, predictions: Any, targets: Any) -> None:
        logits = as_batch(predictions).double().cpu()
        labels = as_batch(targets).double().cpu()
        if logits.dim() != 2 or logits.shape != labels.shape:
            found = (
                f"outputs of {tuple(logits.shape)} and targets of {tuple(labels.shape)}"
            )
            expected = "a logit and a 0 or 1 for each class"
            raise ValueError(
                f"`eval.type: multilabel` takes {expected}, but got {found}."
            )
        self.keep(logits, labels)

    def result(self, dataset: Any, gather: Gather = alone) -> dict[str, float]:
        questions = self.joined(gather)
        names = classes_of(dataset)
        if len(set(names)) != len(questions):
            names = [str(number) for number in range(len(questions))]
        named = {n: own for n, own in zip(names, questions, strict=True) if len(own[0])}
        if not named:
            return {}
        if absent := [name for name, (_, truth) in named.items() if not truth.any()]:
            warn_once(
                f"No evaluated sample has {absent}. Each counts as 0 in the means."
            )
        precisions = {
            f"AP/{n}": precision_over_recall(*own) for n, own in named.items()
        }
        balances = {f"f1/{name}": f1_of(*own) for name, own in named.items()}
        means = {
            "mAP": float(np.mean(list(precisions.values()))),
            "macro_f1": float(np.mean(list(balances.values()))),
            "micro_f1": f1_of(*map(np.concatenate, zip(*questions, strict=True))),
        }
        return means | precisions | balances
