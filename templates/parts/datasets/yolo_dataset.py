"""Datasets in the format of Ultralytics' YOLO."""

import os
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import yaml
from PIL import Image

from parts.datasets.box_dataset import AnnotatedImage, Box, BoxDataset
from parts.datasets.coco_dataset import WithMasks
from parts.datasets.pictures import list_images


def read_yolo_file(file: Path) -> tuple[dict[str, Any], list[str]]:
    """Its keys, and its class names. All values stay text, so `no` is a name."""
    try:
        content = yaml.load(file.read_bytes(), yaml.BaseLoader)
    except (OSError, yaml.YAMLError) as error:
        sys.exit(f"Cannot read {file}: {error}")
    written = content.items() if isinstance(content, dict) else ()
    keys = {key.lower(): value for key, value in written}
    names = keys.get("names")
    if isinstance(names, dict):
        names = [names.get(str(number)) for number in range(len(names))]
    if not (isinstance(names, list) and names and all(names)):
        sys.exit(f"{file} needs `names`: a list, or a name for each number from 0.")
    if len(set(names)) < len(names) or keys.get("nc", str(len(names))) != str(
        len(names)
    ):
        sys.exit(f"In {file}, each of the `names` must come once, and `nc` count them.")
    return keys, names


def yolo_source(file: Path, root: str, entry: str) -> Path:
    """Exports often name the folder that they were made in, or begin with `../`."""
    relative = entry.replace("\\", "/")
    folder = Path(root).expanduser()
    roots = (
        [file.parent / folder, folder] if root.strip("./") else [file.parent / folder]
    )
    for base in [*roots, file.parent]:
        for candidate in (base / relative.removeprefix("../"), base / relative):
            if candidate.exists():
                return candidate
    sys.exit(f"{file} names {entry}, which is not in {roots[0]}.")


def listed_yolo_images(listing: Path) -> Iterator[Path]:
    lines = listing.read_text("utf-8-sig").replace("\\", "/").splitlines()
    for number, line in enumerate(map(str.strip, lines), 1):
        # CVAT puts `data/` before each path.
        options = (listing.parent / line, listing.parent / line.removeprefix("data/"))
        found = next(filter(Path.is_file, (*options, Path(line))), None)
        if found:
            yield found
        elif line:
            sys.exit(f"{listing}, line {number}: there is no image {line}.")


def label_folder_of(folder: Path) -> Path:
    """`labels` in place of the last `images`, or else the images' own folder."""
    text = re.sub(r"^(.*/|)images(?=/|$)", r"\1labels", folder.absolute().as_posix())
    return Path(text) if os.path.isdir(text) else folder


def label_files(images: Sequence[Path]) -> list[Path]:
    folders = {own: label_folder_of(own) for own in {image.parent for image in images}}
    return [folders[image.parent] / f"{image.stem}.txt" for image in images]


def require_all_images(labels: Sequence[Path]) -> None:
    """Labels that have lost their image would go unnoticed."""
    paired = set(map(str, labels))
    for folder in sorted({label.parent for label in labels}):
        for name in sorted(os.listdir(folder)):
            is_other = re.match(r"\.|(classes|labels|train|val|test)\.txt|README", name)
            path = os.path.join(folder, name)
            if name.endswith(".txt") and not is_other and path not in paired:
                sys.exit(f"{path} has labels for an image that is missing.")


def read_yolo_box(words: list[str], names: list[str], size: tuple[int, int]) -> Box:
    """A class, and then a centre with a width and a height, or a polygon's points."""
    label, *numbers = map(float, words)
    if label not in range(len(names)):
        raise ValueError(f"{words[0]} is no class: there are 0 to {len(names) - 1}")
    if len(numbers) < 4 or len(numbers) % 2:
        raise ValueError(f"{len(numbers)} coordinates are neither a box nor a polygon")
    for number in numbers:
        if not -0.01 <= number <= 1.01:  # Tools round a little past the edge.
            raise ValueError(f"the coordinate {number} is not between 0 and 1")
    pixels = [number * size[place % 2] for place, number in enumerate(numbers)]
    if len(pixels) > 4:
        xs, ys = np.reshape(pixels, (-1, 2)).T
        area = abs(xs @ np.roll(ys, 1) - ys @ np.roll(xs, 1)) / 2
        corners = np.round([xs.min(), ys.min(), xs.max(), ys.max()], 6).tolist()
        return Box(names[int(label)], corners, float(area), outline=[pixels])
    x, y, width, height = pixels
    exact = (x - width / 2, y - height / 2, x + width / 2, y + height / 2)
    corners = [round(corner, 6) for corner in exact]
    return Box(names[int(label)], corners, round(width * height, 6))


def read_yolo_boxes(image: AnnotatedImage, names: list[str], words: int | None) -> None:
    """`words` is how many count on each line, where keypoints follow them."""
    image.boxes = []
    size = (int(image.size[0]), int(image.size[1]))
    text = image.source.read_text("utf-8-sig", errors="replace")
    for number, line in enumerate(text.splitlines(), 1):
        try:
            if line.strip():
                image.boxes.append(read_yolo_box(line.split()[:words], names, size))
        except ValueError as error:
            sys.exit(f"{image.source}, line {number}: {error}.")


def upright_size(path: Path, exif: bool) -> tuple[int, int]:
    try:
        with Image.open(path) as image:
            has_tags = "exif" in image.info or image.format == "TIFF"
            is_turned = exif and has_tags and image.getexif().get(274) in (5, 6, 7, 8)
            return (image.height, image.width) if is_turned else image.size
    except OSError as error:
        sys.exit(f"{path} is no image: {error}")


def yolo_images(
    file: Path, keys: dict[str, Any], split: str
) -> list[tuple[Path, Path]]:
    """Each image of the split, with the place of its label file."""
    spellings = ("val", "valid", "validation") if split.startswith("val") else ()
    given = next(filter(None, map(keys.get, (split.lower(), *spellings))), None)
    if not given:
        sys.exit(f"{file} has no split `{split}`. Its keys are {list(keys)}.")
    pairs: list[tuple[Path, Path]] = []
    entries = [given] if isinstance(given, str) else given
    for entry in entries:
        source = yolo_source(file, keys.get("path", ""), entry)
        images = (
            list_images(source) if source.is_dir() else [*listed_yolo_images(source)]
        )
        labels = label_files(images)
        if source.is_dir():
            require_all_images(labels)
        pairs += zip(images, labels, strict=True)
    return pairs


class YoloDataset(BoxDataset):
    """Class 0 is label 1. An image without a label file shows only background."""

    def __init__(
        self,
        file: str,
        split: str,
        transform: Callable[..., Any] | None = None,
        training: bool = False,
        exif: bool = True,
    ) -> None:
        description = Path(file).expanduser()
        keys, names = read_yolo_file(description)
        pairs = yolo_images(description, keys, split)
        is_labelled = any(labels.is_file() for _, labels in pairs)
        if not pairs or not (is_labelled or split == "test"):
            place = f", such as {pairs[0][1]}" if pairs else ""
            sys.exit(f"The split `{split}` of {file} has no label file{place}.")
        is_unique = len({path.stem for path, _ in pairs}) == len(pairs)
        images = []
        for path, labels in pairs:
            image = AnnotatedImage(path, path.stem if is_unique else str(path), labels)
            image.size = upright_size(path, exif)
            if labels.is_file():
                read_yolo_boxes(image, names, 5 if "kpt_shape" in keys else None)
            elif not is_labelled:
                image.boxes = None
            images.append(image)
        super().__init__(images, names, transform, training, exif)


class YoloMaskDataset(WithMasks, YoloDataset):
    """Its label files have polygons."""
