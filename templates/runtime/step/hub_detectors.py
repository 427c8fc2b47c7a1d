"""Hugging Face's detectors, on batches in torchvision's form."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import interpolate, pad
from torchvision.ops import box_convert
from torchvision.transforms.functional import normalize

from runtime.core.names import State
from runtime.slots import has


def reads_masks(model: Any) -> bool:
    """Whether the model leaves padding out of the positions in an image."""
    kinds = ("detr", "conditional_detr", "deformable_detr", "dab-detr")
    return model.config.model_type in (*kinds, "table-transformer")


def detector_inputs(model: Any, images: Sequence[Tensor]) -> dict[str, Tensor]:
    """One batch of one size, in which each box keeps its share of its image."""
    is_real_time = model.config.model_type.startswith(("rt_detr", "d_fine", "deim"))
    if has.normalizes_pixels:
        if not is_real_time:  # as their image processors do
            mean, deviation = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
            images = [normalize(image, mean, deviation) for image in images]
    height, width = (max(image.shape[axis] for image in images) for axis in (1, 2))
    if not reads_masks(model):
        size = [side + -side % (32 if is_real_time else 1) for side in (height, width)]
        stretched = [interpolate(i[None], size, mode="bilinear") for i in images]
        return {"pixel_values": torch.cat(stretched)}

    def padded(image: Tensor) -> Tensor:
        return pad(image, (0, width - image.shape[-1], 0, height - image.shape[-2]))

    masks = [torch.ones_like(image[0], dtype=torch.long) for image in images]
    return {
        "pixel_values": torch.stack([padded(image) for image in images]),
        "pixel_mask": torch.stack([padded(mask) for mask in masks]),
    }


def far_corners(image: Tensor) -> Tensor:
    return image.new_tensor([image.shape[-1], image.shape[-2]] * 2)


def detector_losses(model: Any, batch: Any) -> Any:
    """It takes labels from 0, and centres and sides as shares of the image."""
    highest = max(
        (n for target in batch[1] for n in target["labels"].tolist()), default=0
    )
    if highest > (
        count := model.config.num_labels
    ):  # DETR would learn it as "no object".
        raise ValueError(
            f"The data has {highest} or more classes; `num_labels` is {count}."
        )
    labels = [
        {
            "class_labels": target["labels"] - 1,
            "boxes": box_convert(
                target["boxes"] / far_corners(image), "xyxy", "cxcywh"
            ),
        }
        for image, target in zip(*batch, strict=True)
    ]
    return model(**detector_inputs(model, batch[0]), labels=labels)


def detect(model: Any, batch: Any) -> tuple[list[State], Any]:
    """Boxes in each image's own pixels, chosen as the model's image processor does."""
    images, targets = batch
    outputs, found = model(**detector_inputs(model, images)), []
    for image, logits, boxes in zip(images, outputs.logits, outputs.pred_boxes):
        queries, classes = logits.shape
        if classes > model.config.num_labels:  # The last one means "no object".
            scores, labels = logits.softmax(1)[:, :-1].max(1)
        else:
            count = min(100, logits.numel()) if reads_masks(model) else queries
            scores, places = logits.sigmoid().flatten().topk(count)
            boxes, labels = boxes[places // classes], places % classes
        boxes = box_convert(boxes, "cxcywh", "xyxy") * far_corners(image)
        found.append({"boxes": boxes, "scores": scores, "labels": labels + 1})
    return found, targets
