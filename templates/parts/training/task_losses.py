"""Losses for targets that are no plain class labels."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy

from parts.training.losses import reduced_term


def without_negative_share(output: Any, targets: Any) -> Any:
    """MixUp and CutMix give a share for both classes, of which one logit takes the second."""
    are_tensors = isinstance(output, Tensor) and isinstance(targets, Tensor)
    if are_tensors and targets.shape == (output.numel(), 2):
        return targets[:, 1]
    return targets


class ClassLoss(nn.Module):
    """Cross-entropy of a logit for each class or, for two classes, of a single one."""

    def __init__(self, ignore_index: int = -100) -> None:
        super().__init__()
        self.ignore_index = ignore_index

    def forward(self, logits: Tensor, targets: Tensor) -> Tensor:
        targets = without_negative_share(logits, targets)
        if logits.numel() != targets.numel():
            labels = targets.reshape(len(logits), *logits.shape[2:]).long()
            return cross_entropy(logits, labels, ignore_index=self.ignore_index)
        if logits.shape[1:] == (2,):
            return cross_entropy(logits, targets.float())  # a share for each class
        labels = targets.reshape(logits.shape).float()
        counts = labels != self.ignore_index
        each = binary_cross_entropy_with_logits(
            logits, labels * counts, reduction="none"
        )
        return torch.div((each * counts).sum(), counts.sum().clamp(min=1))


class TokenLoss(nn.Module):
    """Cross-entropy of each token, whether the vocabulary is the second axis or the last."""

    def forward(self, logits: Tensor, targets: Tensor) -> Tensor:
        if logits.shape[:-1] == targets.shape:
            return cross_entropy(logits.flatten(0, -2), targets.flatten().long())
        return cross_entropy(logits, targets.long())


def fitted_loss(criterion: Any, output: Any, targets: Any, ignored: int = -100) -> Any:
    """torch's losses take one target for each output in that output's shape and type."""
    if isinstance(criterion, nn.BCEWithLogitsLoss):
        targets = without_negative_share(output, targets)
    are_tensors = isinstance(output, Tensor) and isinstance(targets, Tensor)
    if not (are_tensors and output.numel() == targets.numel()):
        return criterion(output, targets)
    if not targets.is_floating_point():
        targets = targets.float()
    targets = targets.reshape(output.shape)
    if isinstance(criterion, nn.BCEWithLogitsLoss):  # It has no `ignore_index`.
        output = output.masked_fill(targets == ignored, -1e4)
        targets = targets.masked_fill(targets == ignored, 0)
    return criterion(output, targets)


def loss_terms(result: Any) -> dict[str, Any]:
    """Unless a mapping has a `loss`, that is the sum of the values so named, or of all."""
    if not isinstance(result, Mapping):
        return {"loss": result}
    values = {name: reduced_term(value) for name, value in result.items()}
    if "loss" in values:
        return values
    terms = [name for name in values if "loss" in name] or list(values)
    for name, value in values.items():
        is_left_out = name not in terms and getattr(value, "requires_grad", False)
        is_total = name in ("total", "total_loss", "loss_total") and len(values) > 1
        if is_left_out or is_total:
            found = f"It is unclear whether `{name}` is a term to add to {terms}"
            raise ValueError(f"{found}. Return the total too, under the name `loss`.")
    return {"loss": sum(values[name] for name in terms)} | values
