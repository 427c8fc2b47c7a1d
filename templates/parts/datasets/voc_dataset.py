"""Datasets in Pascal VOC's layout."""

import re
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from parts.datasets.box_dataset import AnnotatedImage, Box, BoxDataset, require_upright


def list_voc_images(root: Path, split: Path) -> list[AnnotatedImage]:
    lines = split.read_text("utf-8-sig").splitlines()
    names = [line.strip() for line in lines if line.strip()]
    files = {
        path.stem: path
        for path in sorted((root / "JPEGImages").iterdir())
        if path.suffix.lower() in (".jpg", ".jpeg", ".png", ".bmp")
    }
    numbers = [int(re.sub(r"\D", "", name) or -1) for name in names]
    unique = len(set(numbers) - {-1}) == len(names)
    return [
        AnnotatedImage(
            files.get(name, root / "JPEGImages" / f"{name}.jpg"),
            number if unique else name,
            root / "Annotations" / f"{name}.xml",
            boxes=None,
        )
        for name, number in zip(names, numbers, strict=True)
    ]


def read_voc_boxes(image: AnnotatedImage) -> None:
    root = ElementTree.parse(image.source).getroot()
    image.boxes = []
    width, height = (
        float(root.findtext(f"size/{side}") or 0) for side in ("width", "height")
    )
    image.size = (width, height)
    for entry in root.findall("object"):
        name = entry.findtext("name", "").strip()
        texts = [
            entry.findtext(f"bndbox/{key}") for key in ("xmin", "ymin", "xmax", "ymax")
        ]
        if None in texts:
            raise ValueError(f"the `bndbox` of a {name} lacks a corner")
        require_upright(entry.findtext("attributes/attribute[name='rotation']/value"))
        x1, y1, x2, y2 = (float(str(text)) for text in texts)
        difficult = entry.findtext("difficult", "").strip().lower() in ("1", "true")
        image.boxes.append(
            Box(name, [x1, y1, x2, y2], (x2 - x1) * (y2 - y1), difficult=difficult)
        )


class VocDataset(BoxDataset):
    """An image's id is the digits in its name where those are unique, else the name."""

    def __init__(
        self,
        root: str,
        split: str,
        classes: Sequence[str],
        transforms: Callable[..., Any] | None = None,
        training: bool = False,
        exif: bool = True,
    ) -> None:
        source = Path(root, "ImageSets", "Main", f"{split}.txt")
        try:
            images = list_voc_images(Path(root), source)
            if training or any(image.source.exists() for image in images):
                for image in images:
                    source = image.source
                    read_voc_boxes(image)
        except (OSError, ValueError, ElementTree.ParseError) as error:
            sys.exit(f"Cannot read {source}: {error}")
        super().__init__(images, classes, transforms, training, exif)
