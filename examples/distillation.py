"""A student that learns to give its teacher's answers."""

from collections.abc import Sequence

from torch import Tensor, nn
from torch.nn.functional import kl_div

TEMPERATURE = 4


class Pair(nn.Module):
    """Its output is the student's, so that is what an evaluation scores."""

    def __init__(self, teacher: nn.Module, student: nn.Module) -> None:
        super().__init__()
        self.teacher = teacher
        self.student = student

    def forward(self, images: Tensor) -> Tensor:
        scores: Tensor = self.student(images)
        return scores


def imitate(model: Pair, batch: Sequence[Tensor], train_mode: bool) -> Tensor:
    learned, taught = (
        (part(batch[0]) / TEMPERATURE).log_softmax(1)
        for part in (model.student, model.teacher)
    )
    # The square keeps the gradients' size the same at any temperature.
    return TEMPERATURE**2 * kl_div(
        learned, taught, reduction="batchmean", log_target=True
    )
