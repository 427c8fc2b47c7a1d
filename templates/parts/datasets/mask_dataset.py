"""Images with a label map each."""

import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor
from torch.utils.data import Dataset
from torchvision import tv_tensors

from parts.datasets.pictures import by_stem, list_images, read_rgb


def pair_masks(images: Path, masks: Path, suffix: str) -> list[tuple[Path, Path]]:
    mask_paths = [path for path in list_images(masks) if path.stem.endswith(suffix)]
    image_paths = sorted({*list_images(images)} - {*mask_paths})
    image_of = by_stem(image_paths, images)
    mask_of = by_stem(mask_paths, masks, suffix)
    for stem in sorted(image_of.keys() - mask_of.keys()):
        lack = f"{image_of[stem]} has no mask {stem}{suffix}.* in {masks}"
        sys.exit(f"{lack}. If the masks' names have an ending, give it as `suffix`.")
    for stem in sorted(mask_of.keys() - image_of.keys()):
        sys.exit(f"{mask_of[stem]} has no image {stem}.* in {images}.")
    return [(image_of[stem], mask_of[stem]) for stem in sorted(image_of)]


def colour_codes(colours: Any) -> Any:
    """One number for each red, green and blue."""
    return np.asarray(colours, np.int64) @ [65536, 256, 1]


def without_alpha(mask: Image.Image) -> Image.Image:
    """What is transparent is black. A mask with nothing but black is in its alpha."""
    alpha = mask.getchannel("A")
    visible = np.asarray(mask.convert("RGB")) * (np.asarray(alpha) > 0)[..., None]
    is_opaque = np.asarray(alpha).all()
    return Image.fromarray(visible) if visible.any() or is_opaque else alpha


def mask_values(mask: Image.Image, listed: Sequence[Any]) -> Any:
    """Each pixel's number or, where `listed` has colours, the code of its colour."""
    if mask.mode in ("RGBA", "LA"):
        mask = without_alpha(mask)
    if any(isinstance(value, (list, tuple)) for value in listed):
        return colour_codes(mask.convert("RGB"))
    if mask.mode == "1" and 255 in listed and 1 not in listed:
        return np.asarray(mask.convert("L"))
    is_indexed = mask.mode == "P"
    if len(mask.getbands()) == 1 and not (is_indexed and listed):
        return np.asarray(mask)
    colours = np.asarray(mask.convert("RGB"))
    greys = colours[..., 0]
    is_grey = (colours == greys[..., None]).all()
    if is_indexed:  # A tool that shrinks files keeps the greys in a palette.
        return greys if is_grey and np.isin(greys, listed).all() else np.asarray(mask)
    if not is_grey:
        raise ValueError("it has colours. List that of each class in `values`")
    return greys


def with_its_mask(image: Tensor, mask: Tensor) -> tuple[Any, Any]:
    """By these types, torchvision's transforms move both and recolour only one."""
    return tv_tensors.Image(image), tv_tensors.Mask(mask)


class MaskDataset(Dataset[Any]):
    """Gives (image, mask). A pixel that does not count has the label `ignore_index`."""

    def __init__(
        self,
        images: str,
        masks: str,
        suffix: str = "",
        values: Sequence[Any] = (),
        classes: Sequence[Any] = (),
        ignore: Any = None,
        transform: Callable[..., Any] | None = None,
        exif: bool = True,
        num_classes: int = 0,
        ignore_index: int = 255,
    ) -> None:
        folders = [Path(folder).expanduser() for folder in (images, masks)]
        self.samples = pair_masks(folders[0], folders[1], suffix)
        self.transform = transform
        self.exif = exif
        self.classes = [str(name) for name in classes]
        self.listed = [*values, ignore] if values and ignore is not None else [*values]
        count = len(classes) or (2 if num_classes == 1 else num_classes) or 65536
        self.has_colours = any(isinstance(v, (list, tuple)) for v in self.listed)
        stored = [self.code_of(value) for value in values] or range(count)
        self.label_of = {code: label for label, code in enumerate(stored)}
        void = self.code_of(ignore_index if ignore is None else ignore)
        if ignore is not None or not (self.has_colours or void in self.listed):
            self.label_of[void] = ignore_index
        self.ignore_index = ignore_index

    def code_of(self, value: Any) -> int:
        """Among colours, a number is a grey."""
        return int(
            colour_codes(np.broadcast_to(value, 3)) if self.has_colours else value
        )

    def use_classes(self, classes: Sequence[str]) -> None:
        if unknown := [name for name in self.classes if name not in classes]:
            folder = self.samples[0][1].parent
            sys.exit(f"{folder} has the classes {unknown}, which training lacks.")
        labels = dict(enumerate(map(list(classes).index, self.classes)))
        self.label_of = {code: labels.get(n, n) for code, n in self.label_of.items()}
        self.classes = list(classes)

    def labels_in(self, mask: Image.Image) -> Tensor:
        values = mask_values(mask, self.listed)
        present = np.unique(values)
        for code in present.tolist():
            if code not in self.label_of:
                value = list(code.to_bytes(3, "big")) if self.has_colours else code
                remedy = "List that of each class in `values`, or give it as `ignore`"
                raise ValueError(f"it has the value {value}, of no class. {remedy}")
        labels = np.array([self.label_of[code] for code in present.tolist()], np.int64)
        return torch.from_numpy(labels[np.searchsorted(present, values)])

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> tuple[Any, Any]:
        image_path, mask_path = self.samples[index]
        try:
            with Image.open(mask_path) as file:
                upright = ImageOps.exif_transpose(file) if self.exif else file
                mask = self.labels_in(upright)
        except (OSError, ValueError) as error:
            raise ValueError(f"{mask_path}: {error}.") from error
        height, width = mask.shape
        image = read_rgb(image_path, self.exif, (width, height))
        if image.shape[1:] != mask.shape:
            size = f"{image_path} has {image.shape[2]} x {image.shape[1]}"
            raise ValueError(f"{mask_path} has {width} x {height} pixels, but {size}.")
        if self.transform:
            image, mask = self.transform(*with_its_mask(image, mask))
        return image.as_subclass(Tensor), mask.as_subclass(Tensor)
