"""Folders of images and of their masks."""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from specgen.language.diagnostics import listing
from specgen.starting.survey import (
    Dataset,
    Survey,
    by_role,
    entries,
    images_below,
    is_image,
    refusal,
    role_of,
    subfolders,
)

MASK_FOLDER = re.compile(r"(?i)mask|label|annot|ann_dir|segmentationclass|^gt|truth")
MASK_SUFFIX = re.compile(
    r"(?i)[-_.](mask|seg|segmentation|label|gt|gtfine_labelids|m)$"
)
MOST_CLASSES = 256
Pairing = tuple[Path, str]  # the folder of the images, and the masks' suffix


def folders_below(folder: Path, depth: int = 3) -> Iterator[Path]:
    yield folder
    if depth:
        for inner in subfolders(folder):
            yield from folders_below(inner, depth - 1)


def pairings(root: Path) -> dict[Path, Pairing]:
    """By folder of masks. Most of their stems are those of some folder's images."""
    stems = {
        folder: {path.stem for path in entries(folder) if is_image(path)}
        for folder in folders_below(root)
    }
    found = {}
    for masks, own in stems.items():
        endings = [match[0] for match in map(MASK_SUFFIX.search, own) if match]
        suffix = (
            max(set(endings), key=endings.count) if 3 * len(endings) > len(own) else ""
        )
        if not (suffix or MASK_FOLDER.search(masks.relative_to(root).as_posix())):
            continue
        wanted = {stem.removesuffix(suffix) for stem in own if stem.endswith(suffix)}
        matching = [
            folder
            for folder, others in stems.items()
            if 2 * len(wanted & others) > len(wanted) and (suffix or folder != masks)
            if role_of(folder, root) == role_of(masks, root)
            if "segmentationobject" not in folder.name.lower()
            if suffix or not MASK_FOLDER.search(folder.relative_to(root).as_posix())
        ]
        if matching:
            nearest = max(matching, key=lambda p: len(os.path.commonpath([p, masks])))
            found[masks] = (nearest, suffix)
    return found


def one_pairing(
    paired: dict[Path, Pairing], role: str, root: Path
) -> tuple[Path, Pairing]:
    """Several folders of one role, such as one for each city, are read from above."""
    own = {m: p for m, p in paired.items() if role_of(m, root) == role}
    masks = Path(os.path.commonpath(list(own)))
    images = Path(os.path.commonpath([folder for folder, _ in own.values()]))
    suffixes = {suffix for _, suffix in own.values()}
    are_alike = all(
        m.relative_to(masks) == p[0].relative_to(images) for m, p in own.items()
    )
    holds_others = any(
        other.is_relative_to(masks) for other in paired.keys() - own.keys()
    )
    if len(suffixes) > 1 or holds_others or not are_alike:
        hint = "give `--data` a folder with one of them, and add others to `data.train`"
        raise refusal(
            f"there are several folders of masks: {listing(list(own)[:6])}", hint
        )
    return masks, (images, suffixes.pop())


def values_in(paths: list[Path]) -> list[Any]:
    """The numbers that the masks hold or, if any has colours, the colours."""
    try:
        import numpy as np
        from PIL import Image
    except ImportError as error:
        hint = "pip install numpy pillow"
        raise refusal(f"reading masks needs `{error.name}`", hint) from None
    numbers: set[int] = set()
    colours: set[tuple[int, ...]] = set()
    for path in paths:
        with Image.open(path) as file:
            mask: Image.Image = file
            if mask.mode in ("RGBA", "LA"):  # as the script reads it
                alpha = np.asarray(mask.getchannel("A"))
                visible = np.asarray(mask.convert("RGB")) * (alpha > 0)[..., None]
                mask = Image.fromarray(
                    visible if visible.any() or alpha.all() else alpha
                )
            if len(mask.getbands()) == 1:
                numbers.update(map(int, np.unique(np.asarray(mask)).tolist()))
            else:
                counted: Any = mask.convert("RGB").getcolors(mask.width * mask.height)
                colours.update(colour for _, colour in counted)
        is_lossy = path.suffix.lower() in (".jpg", ".jpeg")
        if len(numbers) + len(colours) > (16 if is_lossy else MOST_CLASSES):
            hint = "save each mask as a PNG with one value or colour for each class"
            raise refusal(f"`{path}` has too many values to be a map of classes", hint)
    if all(len(set(colour)) == 1 for colour in colours):
        return sorted(numbers | {colour[0] for colour in colours})
    return [list(colour) for colour in sorted(colours | {(n,) * 3 for n in numbers})]


def legend_near(root: Path, masks: Path) -> list[tuple[Any, str]]:
    """Each class's value and name, where CVAT or Roboflow has written them down."""
    if (file := root / "labelmap.txt").exists():
        pattern = r"(?m)^([^#:\n]+):(\d+),(\d+),(\d+):"
        rows = re.findall(pattern, file.read_text("utf-8-sig"))
        return [(list(map(int, colour)), name) for name, *colour in rows]
    if (file := masks / "_classes.csv").exists():
        rows = re.findall(r"(?m)^(\d+), *(.+?)\s*$", file.read_text("utf-8-sig"))
        return [(int(value), name) for value, name in rows]
    return []


def survey_masks(root: Path) -> Survey | None:
    paired = pairings(root)
    folders = by_role(list(paired), root)
    if not folders:
        return None
    datasets: dict[str, Dataset] = {}
    masks = []
    for role, first in folders.items():
        folder, (images, suffix) = one_pairing(paired, role_of(first, root), root)
        datasets[role] = {"type": "masks", "images": images, "masks": folder}
        if suffix:
            datasets[role]["suffix"] = suffix
        masks += [path for path in images_below(folder) if path.stem.endswith(suffix)]
    remarks = []
    if legend := legend_near(root, folders["train"]):
        values = [value for value, _ in legend]
        classes = [name for _, name in legend]
        keys = {"values": values, "classes": classes}
    else:
        values = values_in(masks)
        if len(values) > 2 and values[-1] == 255 and values[-2] < 100:
            remarks.append("Pixels of the value 255 do not count.")
            values.pop()
        classes = list(map(str, values))
        keys = {"values": values}
    if len(values) < 2:
        raise refusal(f"the masks in `{folders['train']}` hold only the value {values}")
    trained = set(images_below(datasets["train"]["images"])) - set(masks)
    datasets = {role: own | keys for role, own in datasets.items()}
    return Survey(
        "miou", "images with masks", datasets, classes, sorted(trained), remarks
    )
