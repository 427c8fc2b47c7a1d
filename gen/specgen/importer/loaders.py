"""Datasets and how they are batched."""

from collections.abc import Mapping
from typing import Any

from specgen.importer.draft import Draft, Section, brief
from specgen.importer.projects import Project
from specgen.importer.values import as_data
from specgen.language.diagnostics import Problem, SpecError

BATCH_NAMES = ("imgs_per_gpu", "videos_per_gpu", "samples_per_gpu")
SPEED_KEYS = "pin_memory prefetch_factor timeout"
# These evaluate one sample at a time, whatever the training batch.
SINGLE_SAMPLE_FAMILIES = ("mmdet", "mmdet3d", "mmseg", "mmedit", "mmrotate", "mmocr")
GROUPING_FAMILIES = ("mmdet", "mmdet3d", "mmrotate", "mmocr")
# Their order follows from the seed and the epoch alone, so a run with them resumes.
ENGINE_SAMPLERS = (("mmdet", "ClassAwareSampler"), ("mmpretrain", "RepeatAugSampler"))
GROUPING_SAMPLERS = ("AspectRatioBatchSampler", "TrackAspectRatioBatchSampler")


def carry_datasets(datasets: dict[str, Any], project: Project, draft: Draft) -> None:
    if "train" in datasets and not datasets["train"]:
        raise SpecError(Problem("the config has no training dataset"))
    calls = {
        role: project.dataset(entries, role, draft)
        for role, entries in datasets.items()
        if entries
    }
    if calls.get("test") == calls.get("val"):
        calls.pop("test", None)  # A test falls back on `val`.
    for role, call in calls.items():
        draft.set(f"data.{role}", call)
    if project.choices.dataset and not project.choices.keep_arguments:
        draft.note("data", "Add the arguments that tell your datasets apart.")


def carry_batching(loader: Section, batch: Any, val_batch: Any, draft: Draft) -> None:
    if batch is None:
        draft.todo("data", "the config gives no batch size, so it is 1 here")
    draft.set("data.batch_size", batch or 1)
    if val_batch != batch and {"val", "test"} & draft.spec["data"].keys():
        draft.set("data.val_batch_size", val_batch)
    draft.set("data.workers", loader.first("workers_per_gpu", "num_workers") or None)
    if loader.take("persistent_workers") is False and "workers" in draft.spec["data"]:
        draft.set("data.persistent_workers", False)
    draft.set("data.drop_last", bool(loader.take("drop_last")) or None)


def carry_mmcv_sampler(
    config: Section, train: Section, project: Project, draft: Draft
) -> None:
    """The script shares out the epoch, so a sampler gives all of it."""
    sampler = config.section("sampler")
    whole = {"num_replicas": 1, "rank": 0}
    original = brief(sampler.rest)
    kind = sampler.take_type()
    if kind == "RepeatAugSampler" and project.family == "mmcls":
        path = "datasets.samplers.RepeatAugSampler"
    elif (
        project.family == "mmdet" and train.rest.get("class_aware_sampler") is not None
    ):
        sampler = train.section("class_aware_sampler")
        path = "datasets.samplers.ClassAwareSampler"
    else:
        path = ""
    if path and not project.is_plain:
        shuffles = (
            {"shuffle": False}
            if draft.spec["data"].pop("shuffle", True) is False
            else {}
        )
        draft.spec["data"].pop("group_by", None)
        options = as_data(sampler.rest, "data", draft) | whole
        options |= shuffles if kind else {}
        draft.set("data.sampler", {"_target_": f"{project.package}.{path}"} | options)
    elif kind or path:
        name = original if kind else "class_aware_sampler"
        draft.todo("data", f"the sampler {name} has no counterpart; see `data.sampler`")


def paddable(value: Any) -> Any:
    """As mmdet changes a test pipeline whose images share batches."""
    if isinstance(value, Mapping):
        if value.get("type") == "ImageToTensor":
            return {"type": "DefaultFormatBundle"}
        return {key: paddable(part) for key, part in value.items()}
    return [paddable(part) for part in value] if isinstance(value, list) else value


def carry_mmcv_data(config: Section, project: Project, draft: Draft) -> None:
    data = config.section("data")
    datasets = {role: data.take(role) for role in ("train", "val", "test")}
    datasets["val"] = datasets["val"] or data.take("eval")
    val = data.section("val_dataloader")
    test = data.section("test_dataloader")
    val_batch = val.first(*BATCH_NAMES) or data.first(
        "val_samples_per_gpu", "eval_samples_per_gpu"
    )
    for role in ("val", "test"):
        if isinstance(datasets[role], Mapping):
            inner = Section(f"data.{role}", datasets[role])
            size = inner.first(*BATCH_NAMES)
            datasets[role] = inner.rest
            val_batch = val_batch or (size if role == "val" else None)
    train = data.section("train_dataloader")
    shared_batch = data.first(*BATCH_NAMES)
    batch = train.first(*BATCH_NAMES) or shared_batch
    shared = data.take_all(
        ["workers_per_gpu", "persistent_workers", "drop_last", "shuffle"]
    )
    usual = {"drop_last": True} if project.family == "mmseg" else {}
    train.rest = usual | shared | train.rest
    if project.family in GROUPING_FAMILIES and val_batch not in (None, 1):
        datasets |= {role: paddable(datasets[role]) for role in ("val", "test")}
    is_single = project.family in SINGLE_SAMPLE_FAMILIES
    carry_datasets(datasets, project, draft)
    carry_batching(
        train, batch, val_batch or (1 if is_single else shared_batch or 1), draft
    )
    draft.set("data.shuffle", False if train.take("shuffle") is False else None)
    if not project.is_plain:
        draft.set("data.collate", "mmcv")
    if project.family in GROUPING_FAMILIES and not project.choices.dataset:
        draft.set("data.group_by", "aspect_ratio")
    carry_mmcv_sampler(config, train, project, draft)
    workers = " ".join(f"{role}_workers_per_gpu" for role in ("val", "eval", "test"))
    draft.finish(
        "data",
        data,
        f"{SPEED_KEYS} {workers} test_samples_per_gpu eval_samples_per_gpu val_samples_per_gpu",
    )
    draft.finish("data", train, SPEED_KEYS)
    for loader in (val, test):
        harmless = f"{SPEED_KEYS} {' '.join(BATCH_NAMES)} workers_per_gpu persistent_workers shuffle"
        loader.drop_unset()
        draft.finish("data", loader, harmless)


def carry_order(train: Section, project: Project, draft: Draft) -> None:
    sampler = train.section("sampler")
    batches = train.section("batch_sampler")
    original = brief(sampler.rest)
    if (kind := sampler.take_type("DefaultSampler")) in (
        "DefaultSampler",
        "InfiniteSampler",
    ):
        draft.set("data.shuffle", None if sampler.take("shuffle", True) else False)
        draft.finish("data", sampler, "round_up")
    elif (project.package, kind) in ENGINE_SAMPLERS and not project.choices.dataset:
        call = {"_target_": f"{project.package}.datasets.samplers.{kind}"}
        draft.set("data.sampler", call | as_data(sampler.rest, "data", draft))
    else:
        draft.todo(
            "data",
            f"the sampler `{kind}` has no counterpart; see `data.sampler`: {original}",
        )
    if (kind := batches.take_type()) in GROUPING_SAMPLERS:
        if "sampler" in draft.spec["data"]:
            draft.note("data", "With a `sampler`, wide and tall images share batches.")
        elif not project.choices.dataset:
            draft.set("data.group_by", "mmengine")
        draft.set("data.drop_last", batches.take("drop_last") or None)
    elif kind:
        draft.todo(
            "data",
            f"the batch sampler `{kind}` has no counterpart; see `data.group_by`",
        )
    draft.finish("data", batches)


def carry_engine_data(config: Section, project: Project, draft: Draft) -> None:
    loaders = {
        role: config.section(f"{role}_dataloader") for role in ("train", "val", "test")
    }
    train = loaders["train"]
    val = loaders["val"]
    datasets = {role: loader.take("dataset") for role, loader in loaders.items()}
    if "val_cfg" in config.rest and config.rest["val_cfg"] is None:
        datasets["val"] = None
    carry_datasets(datasets, project, draft)
    carry_batching(train, train.take("batch_size", 1), val.take("batch_size", 1), draft)
    carry_order(train, project, draft)
    carry_collate(train, project, draft)
    draft.finish("data", train, SPEED_KEYS)
    carry_held_out_loaders([val, loaders["test"]], draft)


def carry_collate(loader: Section, project: Project, draft: Draft) -> None:
    collate = loader.section("collate_fn")
    kind = collate.take_type("pseudo_collate")
    if kind not in ("pseudo_collate", "default_collate"):
        draft.todo(
            "data",
            f"the collate function `{kind}` has no counterpart; name it in `data.collate`",
        )
    elif not project.is_plain:
        draft.set("data.collate", {"_ref_": f"mmengine.dataset.{kind}"})
    draft.finish("data", collate)


def carry_held_out_loaders(loaders: list[Section], draft: Draft) -> None:
    for loader in loaders:
        kind = loader.section("sampler").take_type("DefaultSampler")
        if kind not in ("DefaultSampler", "InfiniteSampler"):
            setting = f"`{loader.path('sampler')}` is a `{kind}`"
            draft.todo("data", f"{setting}, but each index is scored once, in order")
        loader.drop_unset()
        harmless = "batch_size num_workers persistent_workers sampler collate_fn"
        draft.finish("data", loader, f"{SPEED_KEYS} {harmless}")
