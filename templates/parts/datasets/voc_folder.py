"""Pascal VOC's XML files without its layout, as LabelImg and Roboflow leave them."""

import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from parts.base.warning import warn_once
from parts.datasets.box_dataset import AnnotatedImage, BoxDataset
from parts.datasets.pictures import by_stem, list_images, visible_files
from parts.datasets.voc_dataset import read_voc_boxes


def pair_annotations(root: Path) -> list[AnnotatedImage]:
    """Each XML file below `root`, with the image that has its stem."""
    images = by_stem(list_images(root))
    files = map(Path, visible_files(root))
    sources = by_stem([path for path in files if path.suffix.lower() == ".xml"])
    if not sources:
        sys.exit(f"{root} holds no XML files.")
    for stem in sorted(sources.keys() - images.keys()):
        sys.exit(f"{sources[stem]} has no image {stem}.* below {root}.")
    if others := sorted(images.keys() - sources.keys()):
        example = images[others[0]]
        warn_once(
            f"Leaving out {len(others)} images without XML files, such as {example}."
        )
    return [
        AnnotatedImage(images[stem], stem, sources[stem]) for stem in sorted(sources)
    ]


class VocFolder(BoxDataset):
    """An image's id is the stem of its name."""

    def __init__(
        self,
        root: str,
        classes: Sequence[str],
        transforms: Callable[..., Any] | None = None,
        training: bool = False,
        exif: bool = True,
    ) -> None:
        folder = Path(root).expanduser()
        if (folder / "ImageSets").exists():
            sys.exit(f"{folder} has lists of images in ImageSets. Name one as `split`.")
        images = pair_annotations(folder)
        for image in images:
            try:
                read_voc_boxes(image)
            except (OSError, ValueError, ElementTree.ParseError) as error:
                sys.exit(f"Cannot read {image.source}: {error}")
        super().__init__(images, classes, transforms, training, exif)
