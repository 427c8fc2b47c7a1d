"""A folder of images for each class."""

from pathlib import Path

from specgen.starting.survey import (
    Survey,
    by_role,
    has_images,
    images_below,
    refusal,
    role_of,
    subfolders,
    unused,
)


def classes_in(folder: Path) -> list[str]:
    return [inner.name for inner in subfolders(folder) if has_images(inner)]


def unwrapped(folder: Path) -> Path:
    """An archive often unpacks into a second folder of its own name."""
    inner = folder / folder.name
    return inner if subfolders(folder) == [inner] else folder


def survey_class_folders(root: Path) -> Survey | None:
    splits = [inner for inner in subfolders(root) if role_of(inner, root)]
    labelled = list(filter(classes_in, map(unwrapped, splits)))
    found = by_role(labelled, root)
    if splits and not found and len(splits) == len(subfolders(root)):
        return None  # They are splits of images without labels.
    folders = found or {"train": root}
    classes = classes_in(folders["train"])
    if len(classes) < 2:
        return None
    for folder in folders.values():
        if unknown := sorted(set(classes_in(folder)) - set(classes)):
            lack = f"`{folder}` has the classes {unknown}, and `{folders['train']}` has not"
            raise refusal(lack, "give a class the same name in each split")
    datasets = {
        role: {"_target_": "dataset.ClassFolders", "root": folder, "classes": classes}
        for role, folder in folders.items()
    }
    images = list(images_below(folders["train"]))
    remarks = unused(labelled, folders.values())
    return Survey(
        "accuracy", "a folder for each class", datasets, classes, images, remarks
    )
