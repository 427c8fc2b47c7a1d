"""A project that trains a pretrained model on the user's data, as it is."""

import csv
import json
import os
import re
from pathlib import Path
from typing import Any

from ruamel.yaml.error import YAMLError

from specgen.emit.templating import fill
from specgen.language.assets import asset_dir
from specgen.output.discover import AnyPath
from specgen.starting.box_exports import (
    survey_bare_yolo,
    survey_coco,
    survey_voc,
    survey_voc_folders,
    survey_yolo,
)
from specgen.starting.class_folders import survey_class_folders
from specgen.starting.mask_folders import survey_masks
from specgen.starting.starters import write_project
from specgen.starting.survey import Survey, entries, refusal, subfolders
from specgen.starting.tables import survey_tables

# From the most telling layout to the least: a folder of masks has subfolders too.
SURVEYS = (
    survey_yolo,
    survey_bare_yolo,
    survey_coco,
    survey_voc,
    survey_voc_folders,
    survey_masks,
    survey_tables,
    survey_class_folders,
)
UNREADABLE = (
    OSError,
    ValueError,
    csv.Error,
    YAMLError,
)
YAML_WORDS = ("true", "false", "null", "none", "yes", "no", "on", "off")
PROJECTS = {"coco": "detection", "miou": "segmentation"}
ROBOFLOW_SOURCE = r"^(.+)\.rf\."  # It exports several augmented copies of an image.


def survey_of(path: Path) -> Survey:
    if not path.exists():
        raise refusal(f"there is no `{path}`")
    try:
        found = next(filter(None, (survey(path) for survey in SURVEYS)), None)
    except KeyError as error:
        raise refusal(f"an export in `{path}` lacks the key {error}") from None
    except UNREADABLE as error:
        raise refusal(f"cannot read the data in `{path}`: {error}") from None
    if found:
        return found
    if len(subfolders(path)) == 1:  # as an archive often unpacks
        return survey_of(subfolders(path)[0])
    held = ", ".join(entry.name for entry in entries(path)[:8]) or path.name
    raise refusal(
        f"found no labelled images in `{path}`, which has {held}",
        "it takes a folder for each class, a CSV file whose images exist, folders of "
        "images and masks, or a YOLO, COCO or VOC export",
    )


def in_yaml(value: Any, project: Path) -> str:
    """On one line. The user's text stays text, and a path starts at the project."""
    if isinstance(value, list):
        return f"[{', '.join(in_yaml(item, project) for item in value)}]"
    if isinstance(value, Path):
        is_near = value.is_relative_to(project.parent)
        value = Path(os.path.relpath(value, project) if is_near else value).as_posix()
    if not isinstance(value, str):
        return json.dumps(value)
    is_word = value.lower() in YAML_WORDS
    if re.fullmatch(r"(\.\./|/)*[A-Za-z_][\w./-]*", value) and not is_word:
        return value
    return json.dumps(value.replace("${", "$${"), ensure_ascii=False)


def holdout_group(survey: Survey) -> Any:
    if survey.group:
        return survey.group
    is_roboflows = all(".rf." in image.name for image in survey.images)
    return {"pattern": ROBOFLOW_SOURCE} if is_roboflows else None


def findings(survey: Survey, path: Path) -> list[str]:
    names = ", ".join(survey.outputs[:12]) + (" ..." if survey.outputs[12:] else "")
    lines = [f"Found {survey.description} in {path}."]
    lines.append(f"The training data has {len(survey.images)} images.")
    if survey.task == "regression":
        lines.append(f"The labels are numbers, so the model learns to predict {names}.")
    else:
        several = ", any number to an image" if survey.task == "multilabel" else ""
        lines.append(f"There are {len(survey.outputs)} classes{several}: {names}.")
    if "val" in survey.datasets:
        lines.append("It has a validation set.")
    elif holdout_group(survey):
        unit = f"`{survey.group}`" if survey.group else "source image"
        lines.append(f"A fifth is held out for validation, split by {unit}.")
    else:
        lines.append("A fifth is held out for validation.")
    if "test" in survey.datasets:
        lines.append("It has a test set, which `--test` scores.")
    return lines + survey.remarks


def init_from_data(
    data: AnyPath, folder: AnyPath = "."
) -> tuple[list[str], list[Path]]:
    """Write the project. Gives sentences on what was found, and the project's files."""
    path = Path(data).expanduser()
    survey = survey_of(Path(os.path.abspath(path)))
    kind = PROJECTS.get(survey.task, "classification")
    project = Path(os.path.realpath(folder))
    spec = fill(
        f"starters/from_data/{kind}.yaml.j2",
        survey=survey,
        group=holdout_group(survey),
        text=lambda value: in_yaml(value, project),
    )
    files = {f"{kind}.yaml": spec.encode()}
    files |= {name: text.encode() for name, text in survey.files.items()}
    modules = asset_dir("templates") / "starters" / "from_data"
    if kind != "classification":
        files["model.py"] = (modules / f"{kind}_model.py").read_bytes()
    elif "_target_" in survey.datasets["train"]:
        files["dataset.py"] = (modules / "class_folders.py").read_bytes()
    return findings(survey, path), write_project(files, folder)
