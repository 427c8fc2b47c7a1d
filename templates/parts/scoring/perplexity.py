"""Scoring a language model."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from parts.scoring.means import Means
from parts.scoring.ranks import Gather, alone
from parts.training.denominators import are_labels, labels_in, predicts_next_token


def perplexity_of(losses: Mapping[str, float]) -> dict[str, float]:
    """From the mean `loss` of a label. Where that is vast, it is infinite."""
    if "loss" not in losses:
        return {}
    return {"perplexity": float(torch.tensor(losses["loss"], dtype=torch.double).exp())}


def with_perplexity(losses: Mapping[str, float]) -> dict[str, float]:
    return perplexity_of(losses) | dict(losses)


def scored_labels(batch: Any, model: nn.Module) -> Any:
    labels = labels_in(batch, model)
    if labels is None:
        raise ValueError("`eval.type: perplexity` needs whole `labels` in each batch.")
    return labels


def token_logits(model: Any, batch: Any) -> tuple[Any, Any]:
    return model(**batch)["logits"], batch["labels"]


def repeats_an_input(labels: Tensor, counted: Tensor, batch: Any) -> bool:
    fields = batch.values() if isinstance(batch, Mapping) else batch
    twins = [f for f in fields if isinstance(f, Tensor) and f.shape == labels.shape]
    # The labels are in the batch themselves.
    return sum(bool((field == labels)[counted].all()) for field in twins) > 1


class TokenLosses:
    """The cross-entropy of each label that counts, from the logits."""

    def __init__(self, model: nn.Module, ignored: int, classes_last: bool) -> None:
        """`classes_last` decides where a text has as many tokens as the vocabulary."""
        self.is_causal = predicts_next_token(model)
        self.ignored = ignored
        self.classes_last = classes_last
        self.means = Means()

    def add(self, logits: Any, labels: Any, batch: Any) -> None:
        if not (isinstance(logits, Tensor) and are_labels(labels)):
            raise ValueError("`eval.type: perplexity` takes logits and whole labels.")
        fits_last = logits.shape[:-1] == labels.shape
        fits_second = (len(logits), *logits.shape[2:]) == labels.shape
        if not (fits_last or fits_second):
            found = (
                f"logits of {tuple(logits.shape)} and labels of {tuple(labels.shape)}"
            )
            raise ValueError(f"`eval.type: perplexity` cannot pair {found}.")
        if fits_last != fits_second:
            self.classes_last = fits_last
        if not self.classes_last:
            logits = logits.movedim(1, -1)
        labels = labels.long()
        counted = (labels != self.ignored) & (labels != -100)
        if (
            self.is_causal
            and labels.dim() == 2
            and repeats_an_input(labels, counted, batch)
        ):
            logits = logits[:, :-1]  # Each place predicts the next token.
            labels = labels[:, 1:]
            counted = counted[:, 1:]
        each = cross_entropy(logits[counted].float(), labels[counted], reduction="none")
        self.means.add({"loss": each.cpu().double().mean()}, len(each))

    def result(self, gather: Gather = alone) -> dict[str, float]:
        return perplexity_of(self.means.result(gather))
