"""Datasets in COCO's format."""

import json
import sys
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from hotcoco import mask as coco_masks

from parts.datasets.box_dataset import AnnotatedImage, Box, BoxDataset, require_upright


def read_coco_box(entry: dict[str, Any], name: str) -> Box:
    if len(entry["bbox"]) != 4:
        raise ValueError(f"a `bbox` has four numbers, and not {entry['bbox']}")
    x, y, width, height = map(float, entry["bbox"])
    area = width * height if entry.get("area") is None else float(entry["area"])
    box = Box(
        name, [x, y, x + width, y + height], area, bool(int(entry.get("iscrowd", 0)))
    )
    box.outline = entry.get("segmentation")
    attributes = entry.get("attributes")
    if isinstance(attributes, dict):
        require_upright(attributes.get("rotation"))
        if box.iscrowd and "occluded" in attributes and isinstance(box.outline, dict):
            raise ValueError(
                "CVAT writes each brushed mask as a crowd, which is never trained on or "
                "scored. Set `iscrowd` to 0, or remove the `attributes` of real crowds"
            )
    return box


def read_coco(path: Path, folder: Path) -> tuple[list[AnnotatedImage], dict[str, int]]:
    """The images of an annotation file, and its category ids by name."""
    content = json.loads(path.read_bytes())
    if not isinstance(content, dict) or "images" not in content:
        raise ValueError("it lists no `images`")
    names = {c["id"]: str(c["name"]) for c in content.get("categories", [])}
    annotations = content.get("annotations", [])
    images: dict[Any, AnnotatedImage] = {}
    boxes: dict[Any, list[Box]] = {}
    for entry in content["images"]:
        if (image_id := entry["id"]) in images:
            raise ValueError(f"two images have the id {image_id}")
        file = folder / entry["file_name"].replace("\\", "/")
        own = boxes.setdefault(image_id, []) if annotations else None
        images[image_id] = AnnotatedImage(file, image_id, path, own)
        images[image_id].size = (entry.get("width", 1), entry.get("height", 0))
    base_names = Counter(image.path.name for image in images.values())
    # Label Studio gives paths into its own upload folder.
    for image in images.values():
        nearby = folder / image.path.name
        if base_names[nearby.name] == 1 and not image.path.exists() and nearby.exists():
            image.path = nearby
    used: dict[str, int] = {}
    for place, entry in enumerate(annotations):
        for key, known in (("image_id", images), ("category_id", names)):
            if entry[key] not in known:
                raise ValueError(
                    f"annotation {place} has the unknown {key} {entry[key]!r}"
                )
        name = names[entry["category_id"]]
        if used.setdefault(name, entry["category_id"]) != entry["category_id"]:
            raise ValueError(f"two categories in use have the name {name!r}")
        try:
            boxes[entry["image_id"]].append(read_coco_box(entry, name))
        except ValueError as error:
            raise ValueError(f"annotation {place}: {error}") from error
    return list(images.values()), {names[i]: i for i in sorted(names)} | used


class CocoDataset(BoxDataset):
    """Labels count from 1 in the order of `classes`, or else of the category ids."""

    def __init__(
        self,
        images: str,
        annotations: str,
        classes: Sequence[str] = (),
        transforms: Callable[..., Any] | None = None,
        training: bool = False,
        exif: bool = True,
    ) -> None:
        try:
            entries, self.ids = read_coco(Path(annotations), Path(images))
        except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
            cause = f"an entry lacks {error}" if isinstance(error, KeyError) else error
            sys.exit(f"Cannot read {annotations}: {cause}")
        super().__init__(entries, classes or list(self.ids), transforms, training, exif)

    @property
    def category_by_label(self) -> dict[int, int]:
        return {
            label: self.ids[name]
            for name, label in self.labels.items()
            if name in self.ids
        }


class WithMasks(BoxDataset):
    """Also draws each object's mask."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        for image in self.images:
            for box in image.boxes or []:
                if not any(box.outline or []) and box.has_size():
                    lack = (
                        f"a {box.name!r} box of {image.path.name} has no `segmentation`"
                    )
                    sys.exit(f"{image.source}: {lack}.")

    def make_target(self, boxes: list[Box], size: tuple[int, int]) -> dict[str, Any]:
        masks = np.zeros((len(boxes), *size), np.uint8)
        for mask, box in zip(masks, boxes, strict=True):
            outline = box.outline or []
            if isinstance(outline, list):
                polygons = [polygon for polygon in outline if len(polygon) >= 6]
                if polygons:
                    parts = coco_masks.frPyObjects(polygons, *size)
                    mask[:] = coco_masks.decode(coco_masks.merge(parts))
            elif isinstance(outline["counts"], list):
                mask[:] = coco_masks.decode(coco_masks.frPyObjects(outline, *size))
            else:
                mask[:] = coco_masks.decode(outline)
        return super().make_target(boxes, size) | {"masks": torch.from_numpy(masks)}


class CocoMaskDataset(WithMasks, CocoDataset):
    """Its annotations have polygons or run lengths."""
