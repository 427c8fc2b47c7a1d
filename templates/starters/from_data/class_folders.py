"""A folder of images for each class."""

from pathlib import Path
from typing import Any

from PIL import Image, ImageOps
from torchvision.datasets import ImageFolder


def is_image(file: str) -> bool:
    path = Path(file)
    is_hidden = path.name.startswith(".") or path.parent.name.startswith(".")
    return path.suffix.lower() in Image.registered_extensions() and not is_hidden


def upright(file: str) -> Image.Image:
    with Image.open(file) as image:
        return ImageOps.exif_transpose(image).convert("RGB")


class ClassFolders(ImageFolder):
    """A class has the same label in each split, even where a split lacks another."""

    def __init__(self, root: str, classes: list[str], transform: Any = None) -> None:
        self.classes = classes
        super().__init__(
            root, transform, loader=upright, is_valid_file=is_image, allow_empty=True
        )

    def find_classes(self, directory: str) -> tuple[list[str], dict[str, int]]:
        folders = [path.name for path in Path(directory).iterdir() if path.is_dir()]
        for name in set(folders) - set(self.classes):
            if name[0] != "." and any(
                map(is_image, map(str, Path(directory, name).rglob("*")))
            ):
                raise ValueError(
                    f"{directory} has the folder {name}: add it to `classes`."
                )
        return self.classes, {name: label for label, name in enumerate(self.classes)}
