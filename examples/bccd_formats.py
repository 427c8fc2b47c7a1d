"""Write a dataset in VOC's layout again: in YOLO's format, or as images with masks."""

import argparse
import json
import shutil
from collections.abc import Iterator
from pathlib import Path
from xml.etree import ElementTree

from PIL import Image, ImageDraw

CLASSES = ["RBC", "WBC", "Platelets"]
CORNERS = ("xmin", "ymin", "xmax", "ymax")
Boxes = list[tuple[int, list[float]]]


def labelled_images(root: Path, split: str) -> Iterator[tuple[Path, Boxes]]:
    for name in (root / "ImageSets" / "Main" / f"{split}.txt").read_text().split():
        boxes = []
        for entry in ElementTree.parse(root / "Annotations" / f"{name}.xml").iter(
            "object"
        ):
            corners = [float(entry.findtext(f"bndbox/{key}", "")) for key in CORNERS]
            boxes.append((CLASSES.index(entry.findtext("name", "")), corners))
        yield root / "JPEGImages" / f"{name}.jpg", boxes


def made(folder: Path) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def write_yolo(root: Path, output: Path) -> None:
    for split in ("train", "val"):
        for path, boxes in labelled_images(root, split):
            shutil.copy(path, made(output / "images" / split))
            with Image.open(path) as image:
                width, height = image.size
            lines = []
            for label, (left, top, right, bottom) in boxes:
                centre = f"{(left + right) / 2 / width} {(top + bottom) / 2 / height}"
                size = f"{(right - left) / width} {(bottom - top) / height}"
                lines.append(f"{label} {centre} {size}\n")
            labels = made(output / "labels" / split) / f"{path.stem}.txt"
            labels.write_text("".join(lines))
    description = (
        f"train: images/train\nval: images/val\nnames: {json.dumps(CLASSES)}\n"
    )
    (output / "data.yaml").write_text(description)


def write_masks(root: Path, output: Path) -> None:
    """The dataset has no outlines, so each white cell is the ellipse within its box."""
    for path, boxes in labelled_images(root, "trainval"):
        shutil.copy(path, made(output / "images"))
        with Image.open(path) as image:
            mask = Image.new("L", image.size)
        for label, corners in boxes:
            if CLASSES[label] == "WBC":
                ImageDraw.Draw(mask).ellipse(corners, fill=255)
        mask.save(made(output / "masks") / f"{path.stem}.png")


def main() -> None:
    writers = {"yolo": write_yolo, "masks": write_masks}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("format", choices=writers)
    parser.add_argument("root", type=Path, help="the folder that holds JPEGImages")
    parser.add_argument("output", type=Path)
    args = parser.parse_args()
    writers[args.format](args.root, args.output)


if __name__ == "__main__":
    main()
