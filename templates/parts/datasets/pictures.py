"""Reading images, and the `images` dataset."""

import os
import re
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor
from torchvision.transforms.functional import pil_to_tensor, to_pil_image

from parts.base.warning import warn_once


def read_rgb(path: Path, exif: bool, labelled_size: Any = None) -> Tensor:
    """Three channels from 0 to 1."""
    try:
        with Image.open(path) as file:
            image = ImageOps.exif_transpose(file) if exif else file
            if file.size == labelled_size != image.size:
                image = file  # It was labelled as it is stored.
            if image.mode.startswith("I;16"):  # Converting would cut it off at 255.
                return torch.tensor(np.array(image, np.float32)).repeat(3, 1, 1) / 65535
            if image.mode in ("I", "F"):
                raise OSError("its pixels have 32 bits, and so no known white")
            return torch.as_tensor(pil_to_tensor(image.convert("RGB")) / 255)
    except OSError as error:
        raise OSError(f"{path}: {error}") from error


IMAGE_NAME = re.compile(r"(?is).*\.(jpe?g|jfif|png|bmp|gif|tiff?|webp|avif|p[pg]m)")


def visible_files(root: Path) -> list[str]:
    files = []
    for folder, inner, names in os.walk(root, followlinks=True):
        inner[:] = [name for name in inner if not name.startswith(".")]
        files += [os.path.join(folder, n) for n in names if not n.startswith(".")]
    return sorted(files, key=lambda file: file.split(os.sep))


def list_images(root: Path) -> list[Path]:
    paths = [Path(file) for file in visible_files(root) if IMAGE_NAME.fullmatch(file)]
    if not paths:
        sys.exit(
            f"{root} holds no images." if root.is_dir() else f"{root} is no folder."
        )
    return paths


def by_stem(
    paths: Sequence[Path], root: Path | None = None, suffix: str = ""
) -> dict[str, Path]:
    """With a `root`, a stem includes the folders below that."""
    found: dict[str, Path] = {}
    for path in paths:
        name = path.relative_to(root or path.parent)
        stem = name.with_suffix("").as_posix().removesuffix(suffix)
        if found.setdefault(stem, path) != path:
            sys.exit(
                f"{found[stem]} and {path} have one stem, so neither can be paired."
            )
    return found


def find_pictures(root: Path) -> list[Path]:
    """Hidden files and folders are skipped, and other kinds of file are named."""
    paths = list_images(root)
    if others := sorted({*map(Path, visible_files(root))} - {*paths}):
        warn_once(f"Skipping {len(others)} other files, such as {others[0]}.")
    for path in paths:
        try:
            Image.open(path).close()
        except OSError as error:
            sys.exit(f"{path} is no image: {error}")
    return paths


def prepared_image(image: Tensor, transform: Callable[..., Any] | None) -> Any:
    """A transform gets a PIL image, as in torchvision's own datasets."""
    if not transform:
        return image
    made = transform(to_pil_image((255 * image).round().byte()))
    return pil_to_tensor(made) / 255 if isinstance(made, Image.Image) else made


class PictureFolder:
    """The images below `root`, without labels."""

    def __init__(
        self, root: str, transform: Callable[..., Any] | None = None, exif: bool = True
    ) -> None:
        self.root = Path(root).expanduser()
        self.transform = transform
        self.exif = exif
        self.paths = find_pictures(self.root)
        self.classes: list[str] = []  # The checkpoint may know them.

    def __len__(self) -> int:
        return len(self.paths)

    def picture_name(self, index: int) -> str:
        """With its ending, the name is unique."""
        return self.paths[index].relative_to(self.root).as_posix()

    def __getitem__(self, index: int) -> Any:
        return (prepared_image(read_rgb(self.paths[index], self.exif), self.transform),)


class NamedPictures(PictureFolder):
    """A sample is a mapping, with the image under `key`."""

    def __init__(self, key: str, **options: Any) -> None:
        super().__init__(**options)
        self.key = key

    def __getitem__(self, index: int) -> Any:
        return {self.key: super().__getitem__(index)[0]}


class DetectorPictures(PictureFolder):
    """A sample also has what takes boxes back to the image's own size."""

    def __getitem__(self, index: int) -> Any:
        original = read_rgb(self.paths[index], self.exif)
        image = prepared_image(original, self.transform)
        height, width = original.shape[-2:]
        back = (width / image.shape[-1], height / image.shape[-2])
        return image.as_subclass(Tensor), {"image_id": index, "to_original": back}


def collate_pictures(samples: list[Any]) -> Any:
    """One tensor where they have one size. A detector takes either that or a list."""
    images, targets = (list(field) for field in zip(*samples, strict=True))
    is_even = len({image.shape for image in images}) == 1
    if not is_even:
        warn_once("The images differ in size, so the model gets a list of them.")
        warn_once("If it takes one tensor, give `transform` a height and a width.")
    return torch.stack(images) if is_even else images, targets
