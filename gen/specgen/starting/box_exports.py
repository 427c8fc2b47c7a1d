"""Exports for detection: YOLO, COCO and Pascal VOC."""

import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from ruamel.yaml import YAML

from specgen.starting.survey import (
    ROLES,
    Dataset,
    Survey,
    by_role,
    entries,
    files_near,
    images_below,
    refusal,
    role_of,
    subfolders,
    unused,
)


def given_or_near(path: Path, *suffixes: str, depth: int) -> list[Path]:
    is_given = path.suffix.lower() in suffixes and path.is_file()
    return [path] if is_given else files_near(path, *suffixes, depth=depth)


def split_source(file: Path, keys: dict[str, Any], entry: Any) -> Path | None:
    """Where the script will find a split, if anywhere."""
    first = entry[0] if isinstance(entry, list) else entry
    roots = (file.parent / keys.get("path", ""), file.parent)
    places = (root / p for root in roots for p in (first.removeprefix("../"), first))
    return next(filter(Path.exists, places), None)


def has_yolo_labels(source: Path) -> bool:
    labels = re.sub(r"^(.*/)images(?=/|$)", r"\1labels", source.as_posix())
    return source.is_file() or any(Path(labels).rglob("*.txt"))


def survey_yolo(path: Path) -> Survey | None:
    for file in given_or_near(path, ".yaml", ".yml", depth=0):
        content = YAML(typ="base").load(file.read_bytes())
        written = content.items() if isinstance(content, dict) else ()
        keys = {str(key).lower(): value for key, value in written}
        if not (keys.get("names") and keys.get("train")):
            continue
        names = keys["names"]
        sources: dict[str, Path] = {}
        datasets: dict[str, Dataset] = {}
        for role, spellings in ROLES.items():
            key = next(filter(keys.get, spellings), "")
            source = split_source(file, keys, keys[key]) if key else None
            # Ultralytics needs a `val`, so people name the training images twice.
            if source and source not in sources.values() and has_yolo_labels(source):
                sources[role] = source
                datasets[role] = {"type": "yolo", "file": file, "split": key}
        if "train" not in sources:
            raise refusal(f"`{file}` names `{keys['train']}`, which has no labels here")
        images = list(images_below(sources["train"]))
        if sources["train"].is_file():
            images = list(map(Path, sources["train"].read_text("utf-8-sig").split()))
        classes = list(names.values() if isinstance(names, dict) else names)
        return Survey("coco", "a YOLO export", datasets, classes, images)
    return None


def survey_bare_yolo(root: Path) -> Survey | None:
    """Label Studio's export has a list of the classes in place of a data.yaml."""
    if not ((root / "classes.txt").exists() and (root / "labels").is_dir()):
        return None
    lines = (root / "classes.txt").read_text("utf-8-sig").splitlines()
    classes = [line.strip() for line in lines if line.strip()]
    description = {"path": str(root), "train": "images", "names": classes}
    lines = [
        f"{k}: {json.dumps(v, ensure_ascii=False)}\n" for k, v in description.items()
    ]
    return Survey(
        "coco",
        "a YOLO export without a data.yaml",
        {"train": {"type": "yolo", "file": "_data.yaml", "split": "train"}},
        classes,
        list(images_below(root / "images")),
        files={"_data.yaml": "".join(lines)},
    )


def coco_images(file: Path, name: str, root: Path) -> Path:
    """The folder at which a file's names start."""
    inner = [*subfolders(root), *(b for a in subfolders(root) for b in subfolders(a))]
    role = role_of(file, root)
    folders = [
        file.parent,
        root,
        *sorted(inner, key=lambda p: role_of(p, root) != role),
    ]
    relative = Path(name.replace("\\", "/"))
    for wanted in (relative, relative.name):
        for folder in folders:
            if (folder / wanted).is_file():
                return folder
    raise refusal(f"`{file}` names the image `{name}`, which is not below `{root}`")


def survey_coco(path: Path) -> Survey | None:
    root = path if path.is_dir() else path.parent
    if path.is_file() and root.name == "annotations":
        root = root.parent
    contents = {}
    for file in given_or_near(path, ".json", depth=1):
        text = file.read_bytes()
        if b'"annotations"' not in text:
            continue
        try:
            content = json.loads(text)
        except ValueError as error:
            raise refusal(f"cannot read `{file}` as JSON: {error}") from None
        annotations = content.get("annotations") if isinstance(content, dict) else None
        if annotations and content.get("images") and "bbox" in annotations[0]:
            contents[file] = content
    files = by_role(list(contents), root)
    if not files:
        return None
    train = contents[files["train"]]
    used = {a["category_id"] for own in contents.values() for a in own["annotations"]}
    # Roboflow adds a first category that only holds the others.
    categories = sorted(train["categories"], key=lambda category: category["id"])
    classes = list(dict.fromkeys(c["name"] for c in categories if c["id"] in used))
    datasets: dict[str, Dataset] = {}
    for role, file in files.items():
        images = coco_images(file, contents[file]["images"][0]["file_name"], root)
        datasets[role] = {"type": "coco", "images": images, "annotations": file}
        datasets[role]["classes"] = classes
    names = [Path(image["file_name"]) for image in train["images"]]
    remarks = unused(contents, files.values())
    return Survey("coco", "a COCO export", datasets, classes, names, remarks)


def voc_classes(files: Iterable[Path]) -> list[str]:
    names = set()
    for file in files:
        try:
            objects = ElementTree.parse(file).findall("object")
        except ElementTree.ParseError as error:
            raise refusal(f"cannot read `{file}` as XML: {error}") from None
        names |= {entry.findtext("name", "").strip() for entry in objects}
    return sorted(names)


def survey_voc(root: Path) -> Survey | None:
    folder = root / "ImageSets" / "Main"
    classes = voc_classes(files_near(root / "Annotations", ".xml", depth=0))
    if not (classes and folder.parent.exists()):
        return None
    lists = [p for p in entries(folder) if p.stem in ("train", "val", "test")]
    if not any(path.stem == "train" for path in lists):
        whole = [p for p in entries(folder) if p.stem in ("trainval", "default")]
        lists = whole[:1] + [path for path in lists if path.stem == "test"]
    splits = by_role(lists, root)
    if not splits or not (root / "JPEGImages").is_dir():
        hint = (
            "it needs `JPEGImages`, and a list of names in `ImageSets/Main/train.txt`"
        )
        raise refusal(f"`{root}` has a part of Pascal VOC's layout", hint)
    datasets = {
        role: {"type": "voc", "root": root, "split": file.stem, "classes": classes}
        for role, file in splits.items()
    }
    names = list(map(Path, splits["train"].read_text("utf-8-sig").split()))
    return Survey("coco", "a Pascal VOC export", datasets, classes, names)


def survey_voc_folders(root: Path) -> Survey | None:
    """XML files beside their images, or in a folder beside theirs."""
    files = files_near(root, ".xml")
    if len(subfolders(root)) == 1 and not files_near(root, ".xml", depth=0):
        return None  # It is the folder into which an archive was unpacked.
    if not (classes := voc_classes(files)):
        return None
    splits = [inner for inner in subfolders(root) if role_of(inner, root)]
    labelled = [inner for inner in splits if files_near(inner, ".xml", depth=1)]
    folders = by_role(labelled, root) or {"train": root}
    datasets = {
        role: {"type": "voc", "root": folder, "classes": classes}
        for role, folder in folders.items()
    }
    trained = [file for file in files if file.is_relative_to(folders["train"])]
    remarks = unused(labelled, folders.values())
    return Survey("coco", "Pascal VOC files", datasets, classes, trained, remarks)
