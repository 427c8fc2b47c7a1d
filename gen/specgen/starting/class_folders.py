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
)


def classes_in(folder: Path) -> list[str]:
    return [inner.name for inner in subfolders(folder) if has_images(inner)]


def survey_class_folders(root: Path) -> Survey | None:
    splits = [inner for inner in subfolders(root) if role_of(inner, root)]
    found = by_role([inner for inner in splits if classes_in(inner)], root)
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
    return Survey("accuracy", "a folder for each class", datasets, classes, images)
