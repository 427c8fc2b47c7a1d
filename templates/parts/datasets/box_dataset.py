"""What the built-in detection datasets share."""

import math
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset
from torchvision import tv_tensors

from parts.base.warning import warn_once
from parts.datasets.class_names import with_background, without_background
from parts.datasets.pictures import read_rgb


@dataclass
class Box:
    name: str
    corners: list[float]
    area: float
    iscrowd: bool = False
    difficult: bool = False
    outline: Any = None

    def has_size(self) -> bool:
        return self.corners[2] > self.corners[0] and self.corners[3] > self.corners[1]


@dataclass
class AnnotatedImage:
    path: Path
    image_id: int | str
    source: Path  # the file that lists the boxes
    boxes: list[Box] | None = field(default_factory=list)  # None: not labelled
    size: tuple[float, float] = (1, 0)  # the width and height that the source gives


def require_upright(angle: Any) -> None:
    """CVAT writes a turned box as it was before the turn."""
    if float(angle or 0) % 180:
        raise ValueError(
            f"a box has a rotation of {angle}, and only upright ones count"
        )


def require_objects(images: Sequence[AnnotatedImage]) -> None:
    """Crowds and difficult boxes are neither trained on nor scored."""
    boxes = [box for image in images for box in image.boxes or []]
    left_out = sum(box.iscrowd or box.difficult for box in boxes)
    if 2 * left_out > len(boxes):
        found = f"{images[0].source}: {left_out} of {len(boxes)} objects are left out"
        message = (
            f"{found} as `iscrowd` or `difficult`. Set that to 0 for ordinary ones."
        )
        if left_out == len(boxes):
            sys.exit(message)
        warn_once(message)
    for image in images:
        if not all(
            map(math.isfinite, (c for b in image.boxes or [] for c in b.corners))
        ):
            sys.exit(f"{image.source}: a box of {image.path.name} is not finite.")


def keep_trainable(target: dict[str, Any]) -> dict[str, Any]:
    """Without the boxes that torchvision's detectors cannot learn from."""
    boxes = target["boxes"]
    wanted = (boxes[:, 2:] > boxes[:, :2]).all(1)
    for flag in {"iscrowd", "difficult"} & target.keys():
        wanted &= target[flag] == 0
    return target | {
        key: target[key][wanted] for key in {"boxes", "labels", "masks"} & target.keys()
    }


def as_tv_tensors(image: Any, target: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """By these types, torchvision's transforms know what to move with the image."""
    size = image.shape[-2:]
    boxes = tv_tensors.BoundingBoxes(
        target["boxes"], format="XYXY", canvas_size=(*size,)
    )
    typed = target | {"boxes": boxes}
    if "masks" in target:
        typed["masks"] = tv_tensors.Mask(target["masks"])
    return tv_tensors.Image(image), typed


class BoxDataset(Dataset[Any]):
    """Gives (image, target) as torchvision's detectors take them."""

    def __init__(
        self,
        images: list[AnnotatedImage],
        classes: Sequence[str],
        transforms: Callable[..., Any] | None,
        training: bool,
        exif: bool,
    ) -> None:
        self.images = images
        self.transforms = transforms
        self.training = training
        self.exif = exif
        self.warned = set[str]()
        self.flag = np.array([image.size[0] > image.size[1] for image in images])
        self.use_classes(classes)
        for image in images:
            if not image.path.is_file():
                sys.exit(f"{image.source} names a missing image: {image.path}")
            if training and image.boxes is None:
                sys.exit(f"{image.source} has no annotations to train on.")
        corners = [max(box.corners) for image in images for box in image.boxes or []]
        if corners and max(corners) <= 1:
            sys.exit(f"The boxes of {images[0].source} are fractions, and not pixels.")
        require_objects(images)
        flawed = [
            i.path.name for i in images if not all(b.has_size() for b in i.boxes or [])
        ]
        if flawed and training:
            warn_once(
                f"Training leaves out the boxes of no size in {len(flawed)} images, "
                f"such as {', '.join(flawed[:5])}."
            )

    def use_classes(self, classes: Sequence[str]) -> None:
        names = without_background(classes)
        used = {box.name for image in self.images for box in image.boxes or []}
        if classes and classes[0] in used:  # A first class with boxes is no background.
            names = list(classes)
        self.classes = with_background(names)
        self.labels = {name: label for label, name in enumerate(names, 1)}
        for image in self.images:
            for box in image.boxes or []:
                if box.name not in self.labels:
                    sys.exit(
                        f"{image.source}: the class {box.name!r} of {image.path.name} "
                        f"is not among {self.classes}."
                    )

    def warn(self, kind: str, text: str) -> None:
        """Each kind of fault is named for the first image that has it."""
        if kind not in self.warned:
            warn_once(text)
        self.warned.add(kind)

    def __len__(self) -> int:
        return len(self.images)

    def make_target(self, boxes: list[Box], size: tuple[int, int]) -> dict[str, Any]:
        corners = torch.tensor([box.corners for box in boxes], dtype=torch.float32)
        return {
            "boxes": corners.view(-1, 4),
            "labels": torch.tensor(
                [self.labels[box.name] for box in boxes], dtype=torch.long
            ),
        }

    def __getitem__(self, index: int) -> tuple[Any, dict[str, Any]]:
        entry = self.images[index]
        image = read_rgb(entry.path, self.exif, entry.size)
        height, width = image.shape[-2:]
        boxes = entry.boxes or []
        is_outside = [b.corners[0] >= width or b.corners[1] >= height for b in boxes]
        if boxes and all(is_outside):
            self.warn(
                "outside",
                f"{entry.source}: all boxes of {entry.path} lie outside of it.",
            )
        elif boxes and all(entry.size) and entry.size != (width, height):
            self.warn(
                "size", f"{entry.source} gives another size than {entry.path} has."
            )
        if self.training:
            boxes = [box for box in boxes if not (box.iscrowd or box.difficult)]
        target = self.make_target(boxes, (height, width))
        if self.transforms:
            image, target = self.transforms(*as_tv_tensors(image, target))
        # Plain tensors are quicker, and the transforms are done with their types.
        target = {key: value.as_subclass(torch.Tensor) for key, value in target.items()}
        if self.training:
            target = keep_trainable(target)
        elif entry.boxes is None:
            target = {}
        elif len(target["boxes"]) != len(boxes):
            raise ValueError("The transforms of an evaluation must not drop boxes.")
        else:
            for key in ("area", "iscrowd", "difficult"):
                target[key] = torch.tensor([getattr(box, key) for box in boxes])
        if not self.training and image.shape[-2:] != (height, width):
            target["to_original"] = (width / image.shape[-1], height / image.shape[-2])
        if not self.training and boxes:
            back = target["boxes"] * torch.tensor(target.get("to_original", (1, 1)) * 2)
            if (back - torch.tensor([box.corners for box in boxes])).abs().max() > 2:
                self.warn(
                    "moved", "`transforms` moves boxes, and only a resize is undone."
                )
        return image.as_subclass(torch.Tensor), target | {"image_id": entry.image_id}
