"""What a loss's mean divides by, so that no result depends on how samples are batched."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch import distributed as dist
from torch.nn.functional import cross_entropy, nll_loss


def are_labels(targets: Any) -> bool:
    return isinstance(targets, Tensor) and not targets.is_floating_point()


def option_of(criterion: Any, name: str, default: Any) -> Any:
    """The loss may be a module, or a `partial` of a function."""
    keywords = getattr(criterion, "keywords", {})
    return keywords.get(name, getattr(criterion, name, default))


def ignored_by(criterion: Any) -> Any:
    ignored = option_of(criterion, "ignore_index", None)
    return ignored if isinstance(ignored, int) else -100


def is_summed(criterion: Any) -> bool:
    return bool(option_of(criterion, "reduction", "mean") == "sum")


def zero_if_void(loss: Tensor, targets: Any, ignored: Any = -100) -> Tensor:
    """A copy for the log. A mean over no label is 0 / 0, though its gradient is 0."""
    if not are_labels(targets):
        return loss.detach().clone()
    return loss.detach().masked_fill((targets.long() == ignored).all(), 0)


def with_void_as_zero(losses: dict[str, Any], targets: Any, ignored: Any = -100) -> Any:
    return losses | {
        name: zero_if_void(value, targets, ignored)
        for name, value in losses.items()
        if "loss" in name and isinstance(value, Tensor)
    }


def label_weights(labels: Tensor, criterion: Any = None) -> Any:
    """Each label's share in the denominator of cross-entropy."""
    labels = labels.long()
    counted = labels != ignored_by(criterion)
    is_module = isinstance(criterion, (nn.CrossEntropyLoss, nn.NLLLoss))
    is_function = getattr(criterion, "func", None) in (cross_entropy, nll_loss)
    by_class = (
        option_of(criterion, "weight", None) if is_module or is_function else None
    )
    return counted if by_class is None else by_class[labels * counted] * counted


@cache
def predicts_next_token(model: nn.Module) -> bool:
    """A causal language model of Hugging Face has no loss for its first label."""
    for module in model.modules():
        inner: Any = module
        if hasattr(type(inner), "can_generate") and inner.can_generate():
            return not inner.config.is_encoder_decoder
    return False


def labels_in(batch: Any, model: nn.Module) -> Any:
    """Those of a model that takes `labels`, and gives their mean loss."""
    labels: Any = batch.get("labels") if isinstance(batch, Mapping) else None
    if not are_labels(labels):
        return None
    is_shifted = labels.dim() > 1 and predicts_next_token(model)
    return labels[..., 1:] if is_shifted else labels


def denominator(targets: Any, indices: Sequence[int], criterion: Any = None) -> float:
    """The weight of an evaluation batch in the whole set's loss."""
    if not (indices and isinstance(targets, Tensor) and targets.dim()):
        return len(indices)
    if are_labels(targets):
        return float(label_weights(targets, criterion).sum())
    function = (
        cross_entropy if criterion is None else getattr(criterion, "func", criterion)
    )
    is_torchs = str(getattr(function, "__module__", "")).startswith("torch.nn.")
    by_element = is_torchs and option_of(criterion, "reduction", "mean") == "mean"
    return targets.numel() if by_element else len(targets)


class LabelShares:
    """Makes an update that of all its batches joined, on all ranks, and waits for nothing.

    After each batch, the gradients are those of the batches so far joined, times
    their share of the window.
    """

    def __init__(self, trained: Iterable[Any], criterion: Any, always: bool) -> None:
        """Unless `always`, batches weigh alike until a sample has had an ignored label."""
        self.trained = nn.ModuleList(trained)
        self.criterion = criterion
        self.always = always
        self.batches = 0  # in this window
        self.labels = torch.zeros(())  # in those, on all ranks
        self.ignored = torch.zeros(())  # in the whole run

    def counts_of(self, labels: Tensor) -> tuple[Tensor, Tensor]:
        """This rank's labels, times the ranks that DDP averages over; and all ranks'."""
        own = label_weights(labels, self.criterion).sum().float()
        ignored = (labels.long() == ignored_by(self.criterion)).sum()
        totals = torch.stack([own, ignored.float()])
        if dist.is_initialized():
            dist.all_reduce(totals)
            own = own * dist.get_world_size()
        self.ignored = totals[1] + self.ignored
        return own, totals[0]

    def factor(self, labels: Any, begins_window: bool) -> Any:
        """For this batch's loss. It also scales the gradients of the earlier ones."""
        is_mean = are_labels(labels) and not is_summed(self.criterion)
        if self.always and not is_mean:
            raise ValueError(
                "`weigh_by: labels` needs class labels, and their mean loss."
            )
        if not (is_mean and (self.always or labels.dim() > 1)):
            return 1
        own, added = self.counts_of(labels)
        earlier_batches = 0 if begins_window else self.batches
        earlier = self.labels if earlier_batches else 0
        self.batches = earlier_batches + 1
        self.labels = earlier + added
        applies = (self.labels > 0) & ((self.ignored > 0) | self.always)
        if earlier_batches:
            kept = earlier * self.batches / (self.labels * earlier_batches)
            self.scale_gradients(torch.where(applies, kept, 1))
        return torch.where(applies, own * self.batches / self.labels, 1)

    def scale_gradients(self, factor: Tensor) -> None:
        for parameter in self.trained.parameters():
            if parameter.grad is not None:
                parameter.grad.mul_(factor)

    def state_dict(self) -> dict[str, Any]:
        return {"batches": self.batches, "labels": self.labels, "ignored": self.ignored}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.batches = state["batches"]
        self.labels = state["labels"]
        self.ignored = state["ignored"]
