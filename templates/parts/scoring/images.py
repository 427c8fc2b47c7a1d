"""Writing predictions and step outputs as images."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn.functional import interpolate, pad
from torchvision.transforms.functional import pil_to_tensor
from torchvision.utils import draw_bounding_boxes

from parts.datasets.class_names import class_names
from parts.scoring.detections import detection_record
from parts.scoring.segmentation import label_map


def as_picture(image: Tensor, low: float = 0.0, high: float = 1.0) -> Image.Image:
    pixels = (image.detach().cpu().float() - low) * (255 / (high - low))
    pixels = pixels.reshape(-1, *pixels.shape[-2:]).permute(1, 2, 0).squeeze(2)
    return Image.fromarray(pixels.clamp(0, 255).round().byte().numpy())


def in_view(image: Tensor) -> Image.Image:
    """A normalised image is stretched back between black and white."""
    black = min(float(image.min()), 0)
    white = max(float(image.max()), 1)
    return as_picture(image, black, white).convert("RGB")


def save_picture(picture: Image.Image, folder: Path, name: str) -> str:
    folder.mkdir(parents=True, exist_ok=True)
    picture.save(folder / f"{name}.png")
    return f"{folder.name}/{name}.png"


def save_image(folder: Path, index: int, image: Tensor, data_range: float = 1.0) -> str:
    if image.dim() == 4:  # The frames of a clip go side by side.
        image = torch.cat(image.unbind(), -1)
    return save_picture(as_picture(image, high=data_range), folder, f"{index:06}")


def class_colours() -> Any:
    return np.random.RandomState(0).randint(48, 256, (256, 3), np.uint8)


def save_label_map(folder: Path, index: int, prediction: Tensor) -> str:
    """A palette image: it shows in colour, and its pixel values are the classes."""
    labels = label_map(prediction).cpu().numpy()
    picture = Image.fromarray(
        labels.astype(np.uint16 if labels.max() > 255 else np.uint8)
    )
    if labels.max() <= 255:
        picture.putpalette(class_colours().tobytes())
    return save_picture(picture, folder, f"{index:06}")


def with_boxes(
    picture: Image.Image, boxes: Any, texts: list[str], colours: list[Any]
) -> Image.Image:
    if not texts:
        return picture
    # torchvision refuses a box whose corners are the wrong way round.
    corners = torch.as_tensor(boxes).view(-1, 2, 2).sort(1).values.flatten(1)
    drawn = draw_bounding_boxes(
        pil_to_tensor(picture), corners, texts, colours, width=2
    )
    return Image.fromarray(drawn.permute(1, 2, 0).numpy())


def save_boxes(
    folder: Path,
    index: int,
    image: Tensor,
    found: Mapping[str, Any],
    dataset: Any,
    min_score: float,
) -> None:
    record = detection_record(index, found, None)
    order = np.argsort(record["scores"])  # The best is drawn last, on top.
    shown = order[record["scores"][order] >= min_score]
    names = dict(enumerate(class_names(dataset), 1))
    labels = record["labels"][shown]
    rows = zip(labels.tolist(), record["scores"][shown], strict=True)
    texts = [f"{names.get(label, label)} {score:.2f}" for label, score in rows]
    colours = list(map(tuple, class_colours()[labels % 256].tolist()))
    picture = with_boxes(in_view(image), record["boxes"][shown], texts, colours)
    is_named = hasattr(dataset, "picture_name")
    path = folder / (dataset.picture_name(index) if is_named else f"{index:06}")
    save_picture(picture, path.parent, path.name)


def save_grid(
    folder: Path,
    iteration: int,
    outputs: Mapping[str, Any],
    names: Sequence[str],
    limits: Sequence[float],
    bgr: bool,
) -> None:
    """A row for each of the first 8 samples, and a column for each name."""
    found = {**outputs.get("results", {}), **outputs}  # mmedit nests them in `results`.
    if missing := [name for name in names if name not in found]:
        raise KeyError(
            f"The visual hook needs {missing}, but a step gives {list(found)}."
        )
    batches = [found[name][:8].detach().float().cpu() for name in names]
    batches = [batch[:, None] if batch.dim() == 3 else batch for batch in batches]
    size = max(batch.shape[-2:] for batch in batches)
    columns = [interpolate(batch, size).expand(-1, 3, -1, -1) for batch in batches]
    framed = [pad(column, (1, 1, 1, 1), value=sum(limits) / 2) for column in columns]
    grid = torch.cat(torch.cat(framed, -1).unbind(), -2)
    save_picture(
        as_picture(grid.flip(0) if bgr else grid, *limits), folder, f"iter_{iteration}"
    )
