"""Hugging Face's detectors, on batches in torchvision's form"""

import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import interpolate, pad
from torchvision.ops import box_convert
from torchvision.transforms.functional import normalize

from runtime.core.names import State


def reads_masks(model: Any) -> bool:
    """Whether the model leaves padding out of the positions in an image."""
    kinds = ("detr", "conditional_detr", "deformable_detr", "dab-detr")
    return model.config.model_type in (*kinds, "table-transformer")


def is_real_time(model: Any) -> bool:
    return bool(model.config.model_type.startswith(("rt_detr", "d_fine", "deim")))


def require_raw_pixels(dataset: Any, key: str) -> None:
    """The script normalises the images, so the dataset's transforms must not."""
    image = next(iter(dataset))[0]
    if image.min() < -0.5 or image.max() > 1.5:
        found = f"The pixels of {key} run from {image.min():.3g} to {image.max():.3g}"
        sys.exit(f"{found}. If its transforms normalise, set `data.normalized: true`.")


def normalized(model: Any, images: Sequence[Tensor]) -> Sequence[Tensor]:
    """As the model's image processor would do it."""
    if is_real_time(model):
        return images
    mean = [0.485, 0.456, 0.406]
    deviation = [0.229, 0.224, 0.225]
    return [normalize(image, mean, deviation) for image in images]


def detector_inputs(model: Any, images: Sequence[Tensor]) -> dict[str, Tensor]:
    """One batch of one size, in which each box keeps its share of its image."""
    height = max(image.shape[1] for image in images)
    width = max(image.shape[2] for image in images)
    if not reads_masks(model):
        stride = 32 if is_real_time(model) else 1
        size = [side + -side % stride for side in (height, width)]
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
    """On the image's device. The copy does not make a GPU wait."""
    height, width = image.shape[-2:]
    corners = torch.tensor([width, height, width, height], dtype=image.dtype)
    return corners.to(image.device, non_blocking=image.is_cuda)


def detector_losses(model: Any, batch: Any, normalizes: bool = True) -> Any:
    """It takes labels from 0, and centres and sides as shares of the image."""
    images, targets = batch
    highest = max(
        torch.cat([target["labels"] for target in targets]).tolist(), default=0
    )
    count = model.config.num_labels
    if highest > count:  # DETR would learn it as "no object".
        raise ValueError(
            f"The data has {highest} or more classes; `num_labels` is {count}."
        )
    labels = []
    for image, target in zip(images, targets, strict=True):
        boxes = box_convert(target["boxes"] / far_corners(image), "xyxy", "cxcywh")
        labels.append({"class_labels": target["labels"] - 1, "boxes": boxes})
    pixels = normalized(model, images) if normalizes else images
    return model(**detector_inputs(model, pixels), labels=labels)


def detect(model: Any, batch: Any, normalizes: bool = True) -> tuple[list[State], Any]:
    """Boxes in each image's own pixels, chosen as the model's image processor does."""
    images, targets = batch
    pixels = normalized(model, images) if normalizes else images
    outputs = model(**detector_inputs(model, pixels))
    found = []
    for image, logits, boxes in zip(images, outputs.logits, outputs.pred_boxes):
        queries, classes = logits.shape
        if classes > model.config.num_labels:  # The last one means "no object".
            scores, labels = logits.softmax(1)[:, :-1].max(1)
        else:
            count = min(100, logits.numel()) if reads_masks(model) else queries
            scores, places = logits.sigmoid().flatten().topk(count)
            boxes = boxes[places // classes]
            labels = places % classes
        boxes = box_convert(boxes, "cxcywh", "xyxy") * far_corners(image)
        found.append({"boxes": boxes, "scores": scores, "labels": labels + 1})
    return found, targets
