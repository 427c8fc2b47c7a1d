"""Datasets in COCO's format."""

import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from hotcoco import mask as coco_masks
from torchvision import tv_tensors

from runtime.box_dataset import AnnotatedImage, Box, BoxDataset
from runtime.errors import RunError


def read_coco(path: Path, folder: Path) -> tuple[list[AnnotatedImage], dict[str, int]]:
    """The images of an annotation file, and its category ids by name."""
    content = json.loads(path.read_bytes())
    categories = sorted(
        content.get("categories", []), key=lambda category: category["id"]
    )
    names = {category["id"]: str(category["name"]) for category in categories}
    images: dict[Any, AnnotatedImage] = {}
    for entry in content["images"]:
        if entry["id"] in images:
            raise ValueError(f"two images have the id {entry['id']}")
        is_wide = entry.get("width", 1) > entry.get("height", 0)
        file = folder / entry["file_name"].replace("\\", "/")
        images[entry["id"]] = AnnotatedImage(file, entry["id"], path, is_wide, None)
    boxes: dict[Any, list[Box]] = {image_id: [] for image_id in images}
    for place, entry in enumerate(content.get("annotations", [])):
        for key, known in (("image_id", images), ("category_id", names)):
            if entry[key] not in known:
                raise ValueError(
                    f"annotation {place} has the unknown {key} {entry[key]!r}"
                )
        x, y, width, height = map(float, entry["bbox"])
        area, crowd = float(entry.get("area", width * height)), bool(
            entry.get("iscrowd")
        )
        box = Box(
            names[entry["category_id"]], [x, y, x + width, y + height], area, crowd
        )
        box.outline = entry.get("segmentation")
        boxes[entry["image_id"]].append(box)
    if any(boxes.values()):
        for image_id, image in images.items():
            image.boxes = boxes[image_id]
    return list(images.values()), {name: number for number, name in names.items()}


class CocoDataset(BoxDataset):
    """Labels count from 1 in the order of `classes`, or else of the category ids."""

    def __init__(
        self,
        images: str,
        annotations: str,
        classes: Sequence[str] = (),
        transforms: Callable[..., Any] | None = None,
        training: bool = False,
    ) -> None:
        try:
            entries, self.ids = read_coco(Path(annotations), Path(images))
        except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
            cause = f"an entry lacks {error}" if isinstance(error, KeyError) else error
            raise RunError(f"Cannot read {annotations}: {cause}") from error
        super().__init__(entries, classes or list(self.ids), transforms, training)

    @property
    def category_ids(self) -> dict[int, int]:
        return {
            label: self.ids[name]
            for name, label in self.labels.items()
            if name in self.ids
        }


class CocoMaskDataset(CocoDataset):
    """Also draws each object's mask."""

    def make_target(self, boxes: list[Box], size: tuple[int, int]) -> dict[str, Any]:
        masks = np.zeros((len(boxes), *size), np.uint8)
        for mask, box in zip(masks, boxes, strict=True):
            outline = box.outline
            if outline is None:
                raise ValueError(f"A {box.name} has no `segmentation`.")
            if isinstance(outline, list):
                polygons = [polygon for polygon in outline if len(polygon) >= 6]
                if polygons:
                    mask[:] = coco_masks.decode(
                        coco_masks.merge(coco_masks.frPyObjects(polygons, *size))
                    )
            elif isinstance(outline["counts"], list):
                mask[:] = coco_masks.decode(coco_masks.frPyObjects(outline, *size))
            else:
                mask[:] = coco_masks.decode(outline)
        return super().make_target(boxes, size) | {"masks": tv_tensors.Mask(masks)}
