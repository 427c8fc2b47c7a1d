"""Losses for targets that are no plain class labels."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy

from parts.training.losses import reduced_term


class ClassLoss(nn.Module):
    """Cross-entropy of a logit for each class or, for two classes, of a single one."""

    def __init__(self, ignore_index: int = -100) -> None:
        super().__init__()
        self.ignore_index = ignore_index

    def forward(self, logits: Tensor, targets: Tensor) -> Tensor:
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
        return (each * counts).sum() / counts.sum().clamp(min=1)


def fitted_loss(criterion: Any, output: Any, targets: Any, ignored: int = -100) -> Any:
    """torch's losses take one target for each output in that output's shape and type."""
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
    """A mapping's total is the sum of the values with `loss` in their names, or of all."""
    if not isinstance(result, Mapping):
        return {"loss": result}
    values = {name: reduced_term(value) for name, value in result.items()}
    terms = [values[name] for name in values if "loss" in name] or values.values()
    return {"loss": sum(terms)} | values
