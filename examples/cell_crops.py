"""Cut the boxes out of a dataset in VOC's layout, as a folder of images per class."""

import argparse
from pathlib import Path
from xml.etree import ElementTree

from PIL import Image

CORNERS = ("xmin", "ymin", "xmax", "ymax")


def write_crops(root: Path, split: str, output: Path) -> None:
    for name in (root / "ImageSets" / "Main" / f"{split}.txt").read_text().split():
        objects = ElementTree.parse(root / "Annotations" / f"{name}.xml").iter("object")
        with Image.open(root / "JPEGImages" / f"{name}.jpg") as image:
            for number, entry in enumerate(objects):
                left, top, right, bottom = (
                    float(entry.findtext(f"bndbox/{key}", "")) for key in CORNERS
                )
                if right > left and bottom > top:
                    folder = output / split / entry.findtext("name", "")
                    folder.mkdir(parents=True, exist_ok=True)
                    crop = image.crop((left, top, right, bottom))
                    crop.save(folder / f"{name}_{number}.png")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", type=Path, help="the folder that holds JPEGImages")
    parser.add_argument("output", type=Path, help="gets train/ and val/")
    args = parser.parse_args()
    for split in ("train", "val"):
        write_crops(args.root, split, args.output)


if __name__ == "__main__":
    main()
