"""A small detector with torchvision's interface. It finds objects by their centres."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits, l1_loss, max_pool2d

STRIDE = 4


def block(inputs: int, outputs: int, stride: int) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, 3, stride, padding=1),
        nn.BatchNorm2d(outputs),
        nn.ReLU(),
    )


class CenterDetector(nn.Module):
    """For each cell and class: a score, and a box in cells from that cell's corner."""

    def __init__(self, num_classes: int, width: int = 24) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            block(3, width, 2),
            block(width, width, 2),
            block(width, width, 1),
            block(width, width, 1),
            nn.Conv2d(width, num_classes * 5, 1),
        )

    def forward(
        self, images: list[Tensor], targets: list[dict[str, Any]] | None = None
    ) -> Any:
        maps = self.layers(torch.stack(images)).float().unflatten(1, (-1, 5))
        logits = maps[:, :, 0] - 4  # Most cells are empty.
        offsets = maps[:, :, 1:]
        if targets is None:
            return [detect(*each) for each in zip(logits, offsets, strict=True)]
        return losses(logits, offsets, targets)


def losses(
    logits: Tensor, offsets: Tensor, targets: list[dict[str, Any]]
) -> dict[str, Tensor]:
    image = torch.cat([torch.full_like(t["labels"], n) for n, t in enumerate(targets)])
    label = torch.cat([target["labels"] for target in targets]) - 1
    boxes = torch.cat([target["boxes"] for target in targets]) / STRIDE
    cells = ((boxes[:, :2] + boxes[:, 2:]) / 2).long()
    x, y = cells.T
    centres = torch.zeros_like(logits)
    centres[image, label, y, x] = 1
    centre = binary_cross_entropy_with_logits(logits, centres, reduction="sum")
    wanted = boxes - cells.repeat(1, 2)
    box = l1_loss(offsets[image, label, :, y, x], wanted, reduction="sum")
    count = max(len(boxes), 1)
    return {"loss_centre": centre / count, "loss_box": box / count}


def detect(logits: Tensor, offsets: Tensor) -> dict[str, Tensor]:
    scores = logits.sigmoid()
    is_peak = (scores == max_pool2d(scores, 3, stride=1, padding=1)) & (scores > 0.05)
    label, y, x = is_peak.nonzero().T
    boxes = (offsets[label, :, y, x] + torch.stack([x, y, x, y], dim=1)) * STRIDE
    return {"boxes": boxes, "scores": scores[label, y, x], "labels": label + 1}
