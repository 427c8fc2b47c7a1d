"""Which code base a config is for, and how that builds its models and datasets."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from specgen.importer.draft import Draft, Section, brief, listed
from specgen.importer.values import as_data
from specgen.language.calls import split_path
from specgen.language.diagnostics import Problem, SpecError, listing

MODEL_BUILDERS = {
    "mmcls": "build_classifier",
    "mmdet": "build_detector",
    "mmseg": "build_segmentor",
    "mmpose": "build_posenet",
    "mmocr": "build_detector",
    "mmrotate": "build_detector",
    "mmselfsup": "build_algorithm",
}
# Their training tools leave it to the model's constructor to initialise weights.
SELF_INITIALISING = ("mmaction", "mmedit", "mmgen", "mmpose")
SELF_STEPPING = ("mmagic",)  # Most of its models have a `train_step` of their own.
KNOWN = (*MODEL_BUILDERS, *SELF_INITIALISING, "mmdet3d")
DETECTOR_PARTS = ("bbox_head", "rpn_head", "roi_head", "mask_head", "panoptic_head")


@dataclass(frozen=True)
class Choices:
    """What the command line says of the model and the datasets."""

    project: str | None = None
    model: str | None = None
    dataset: str | None = None
    keep_arguments: bool = False
    torch: str | None = None

    def __post_init__(self) -> None:
        for flag, path in (("--model", self.model), ("--dataset", self.dataset)):
            if path is not None and not split_path(path):
                message = f"{flag} takes a path such as `package.Name`, not `{path}`"
                raise SpecError(Problem(message))
        if self.project is not None and not split_path(f"{self.project}.models"):
            message = f"--project takes a package's name, not `{self.project}`"
            raise SpecError(Problem(message))
        if self.torch is not None and not re.fullmatch(r"\d+\.\d+(\.\d+)?", self.torch):
            message = f"--torch takes a version such as `2.1`, not `{self.torch}`"
            raise SpecError(Problem(message))
        if self.keep_arguments and not (self.model or self.dataset):
            raise SpecError(Problem("--keep-arguments needs --model or --dataset"))


@dataclass(frozen=True)
class Project:
    package: str
    family: str  # the OpenMMLab project whose conventions it follows, if known
    is_engine: bool
    choices: Choices

    @property
    def is_plain(self) -> bool:
        """With both replaced, the model and the data follow specgen's conventions."""
        return bool(self.choices.model and self.choices.dataset)

    def config(self, entries: Any, key: str, draft: Draft) -> Any:
        """Builders read their dictionary by attribute, so it is a ConfigDict."""
        if isinstance(entries, list):
            return [self.config(part, key, draft) for part in entries]
        kind = "mmengine.ConfigDict" if self.is_engine else "mmcv.ConfigDict"
        scope = {"_scope_": self.package} if self.is_engine else {}
        return {"_target_": kind, **scope, **as_data(entries, key, draft)}

    def built(self, builder: str, entries: Any, key: str, draft: Draft) -> Any:
        config = self.config(entries, key, draft)
        return {"_target_": f"{self.package}.{builder}", "cfg": config}

    def substitute(self, path: str, entries: Any, key: str, draft: Draft) -> Any:
        kept = entries if self.choices.keep_arguments else {}
        arguments = {k: v for k, v in kept.items() if k not in ("type", "_scope_")}
        return {"_target_": path, **as_data(arguments, key, draft)}

    def dataset(self, entries: Any, role: str, draft: Draft) -> Any:
        parts = [Section(f"the {role} dataset", part).rest for part in listed(entries)]
        if path := self.choices.dataset:
            calls = [self.substitute(path, part, "data", draft) for part in parts]
            return calls if len(calls) > 1 and self.choices.keep_arguments else calls[0]
        entries = parts if len(parts) > 1 else parts[0]
        if self.is_engine:
            return self.built("registry.DATASETS.build", entries, "data", draft)
        call = self.built("datasets.build_dataset", entries, "data", draft)
        if role != "train" and self.family != "mmedit":
            call["default_args"] = {"test_mode": True}
        return call


def tell_family(config: Mapping[str, Any]) -> str:
    model = config.get("model")
    data = config.get("data")
    model, data = (part if isinstance(part, Mapping) else {} for part in (model, data))
    kind = str(model.get("type"))
    signs = {
        "mmaction": "videos_per_gpu" in data or kind.startswith("Recognizer"),
        "mmdet3d": "3D" in kind
        or any(str(key).startswith(("pts_", "voxel_")) for key in model)
        or any(word in str(data) for word in ("LoadPointsFromFile", "Collect3D")),
        "mmpose": "keypoint_head" in model,
        "mmcls": kind == "ImageClassifier",
        "mmseg": "decode_head" in model,
        "mmedit": "optimizers" in config
        and any("generator" in str(key) or key == "encdec" for key in model),
        "mmrotate": "angle_version" in config,
        "mmdet": any(part in model for part in DETECTOR_PARTS),
    }
    return next((family for family, fits in signs.items() if fits), "")


def tell_project(
    config: Mapping[str, Any], is_engine: bool, choices: Choices
) -> Project:
    family = tell_family(config)
    scope = config.get("default_scope") if is_engine else None
    renamed = {"mmcls": "mmpretrain", "mmedit": "mmagic"} if is_engine else {}
    package = choices.project or scope or renamed.get(family, family)
    if not package and not (choices.model and choices.dataset):
        message = f"cannot tell which project builds the model {brief(config['model'])}"
        hint = "name it, as in `--project mmdet`, or give --model and --dataset"
        raise SpecError(Problem(message, help=hint))
    return Project(package, package if package in KNOWN else family, is_engine, choices)


def name_the_guess(config: Mapping[str, Any], project: Project, draft: Draft) -> None:
    if project.is_plain or project.choices.project:
        return
    if {"eval_cfg", "resume_optim"} & config.keys() and not project.choices.model:
        draft.todo(
            "model",
            f"this looks like a config of MgeEditing, whose models are MegEngine's, not PyTorch's, so `{project.package}` is a stand-in; port the model, and name it with --model",
        )
    elif not (project.is_engine and config.get("default_scope")):
        draft.note(
            "model",
            f"`{project.package}` is a guess from the config's keys; --project names another package.",
        )


def carry_torch(project: Project, draft: Draft) -> None:
    """mmcv's compiled operators tie a project to an old torch."""
    is_sharded = draft.spec.get("dist", {}).get("mode") == "fsdp"
    needs_newer = is_sharded or "compile" in draft.spec
    usual = "2.1" if project.is_engine else "1.13"
    is_free = project.is_plain or needs_newer
    draft.set("torch", project.choices.torch or (None if is_free else usual))


def has_own_step(modules: list[str], root: Path) -> bool:
    """Whether the source of the user's modules, read as text, defines `train_step`."""
    paths = [root.joinpath(*str(name).split(".")) for name in modules]
    files = [file for p in paths for file in (p.with_suffix(".py"), *p.rglob("*.py"))]
    return any(f.is_file() and b"def train_step(" in f.read_bytes() for f in files)


def carry_model(config: Section, project: Project, draft: Draft) -> None:
    entries = config.section("model").rest
    beside = {} if project.is_engine else config.take_all(["train_cfg", "test_cfg"])
    if beside and project.family in ("mmcls", "mmpose"):
        draft.note(
            "model", f"{project.family} never read {listing(beside)} outside `model`."
        )
        beside = {}
    if project.is_engine and (preprocessor := config.take("data_preprocessor")):
        entries.setdefault("data_preprocessor", preprocessor)
    if path := project.choices.model:
        call = project.substitute(path, entries | beside, "model", draft)
    elif project.is_engine:
        call = project.built("registry.MODELS.build", entries, "model", draft)
    else:
        builder = MODEL_BUILDERS.get(project.family, "build_model")
        call = project.built(f"models.{builder}", entries, "model", draft)
        for key, value in beside.items():
            call[key] = project.config(value, "model", draft)
    draft.set("model", call)
    if project.choices.model:
        if not project.choices.keep_arguments:
            draft.note("model", "Add the arguments that your model needs.")
    elif project.is_engine or project.family not in ("", *SELF_INITIALISING):
        # Releases that kept these beside the model initialised in its constructor.
        if beside and "init_cfg" not in str(entries):
            draft.todo(
                "init_weights",
                "add `init_weights: true` if your project's train.py calls `init_weights()`, as mmdet's does from 2.12 on",
            )
        else:
            draft.set("init_weights", True)
    if not project.is_plain:
        draft.set("forward", "mmengine" if project.is_engine else "train_step")
    elif project.family == "mmdet":
        draft.set("forward", "loss_dict")
    carry_custom_imports(config.section("custom_imports"), project, draft)
    if project.is_engine and not project.is_plain:
        draft.set("default_scope", project.package)
        is_own = has_own_step(draft.spec.get("imports", []), Path())
        if is_own or project.package in SELF_STEPPING:
            draft.set("forward", "mmengine_step")


def carry_custom_imports(imports: Section, project: Project, draft: Draft) -> None:
    """They register the user's classes, so they must come before the first builder."""
    if imports.rest.get("imports") and not project.is_plain:
        modules = imports.take("imports")
        draft.set("imports", [modules] if isinstance(modules, str) else list(modules))
