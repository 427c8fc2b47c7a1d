"""Configs that only test."""

from collections.abc import Mapping
from typing import Any

from specgen.importer import loaders, running
from specgen.importer.draft import Draft, Section
from specgen.importer.engine_evaluation import carry_engine_evaluation
from specgen.importer.mmcv_evaluation import carry_mmcv_evaluation
from specgen.importer.projects import Project, carry_model


def only_tests(config: Mapping[str, Any], is_engine: bool) -> bool:
    """A base that others complete has no test loop, or has training data."""
    if not Section("model", config.get("model")).rest.get("type"):
        return False
    if is_engine:
        trains = config.get("train_dataloader") and config.get("optim_wrapper")
        has_loop = config.get("test_cfg") is not None
        return bool(config.get("test_dataloader")) and has_loop and not trains
    data = Section("data", config.get("data")).rest
    is_told = config.get("workflow") == "test"
    return bool(data.get("test")) and (is_told or not data.get("train"))


def carry_engine_test(config: Section, project: Project, draft: Draft) -> None:
    loader = config.section("test_dataloader")
    model = config.rest["model"]
    carry_model(config, project, draft)
    loaders.carry_datasets({"test": loader.take("dataset")}, project, draft)
    draft.set("data.val_batch_size", loader.take("batch_size", 1))
    draft.set("data.workers", loader.take("num_workers") or None)
    loaders.carry_collate(loader, project, draft)
    loaders.carry_held_out_loaders([loader], draft)
    config.rest["val_cfg"] = config.take("test_cfg")
    nothing = Section("", None)
    if config.rest["val_cfg"].get("type") == "TestLoop":
        config.take("val_cfg")
    if config.rest.get("test_evaluator"):
        carry_engine_evaluation(config, nothing, nothing, model, project, draft)
    elif not project.is_plain:
        draft.set("eval.predict", "mmengine")


def carry_mmcv_test(config: Section, project: Project, draft: Draft) -> None:
    original = dict(config.rest)
    data = config.section("data")
    dataset = data.take("test")
    loader = data.section("test_dataloader")
    size = loader.first(*loaders.BATCH_NAMES) or data.take("test_samples_per_gpu")
    if isinstance(dataset, Mapping):
        inner = Section("data.test", dataset)
        size = inner.first(*loaders.BATCH_NAMES) or size
        dataset = inner.rest
    carry_model(config, project, draft)
    loaders.carry_datasets({"test": dataset}, project, draft)
    draft.set("data.val_batch_size", size or 1)
    workers = data.first("test_workers_per_gpu", "workers_per_gpu")
    draft.set("data.workers", workers or None)
    draft.set("data.collate", None if project.is_plain else "mmcv")
    carry_mmcv_evaluation(config, original, project, draft)


def carry_test(config: Section, project: Project, draft: Draft) -> None:
    (carry_engine_test if project.is_engine else carry_mmcv_test)(
        config, project, draft
    )
    for key in ("init_weights", "forward"):
        draft.spec.pop(key, None)
        draft.remarks = [remark for remark in draft.remarks if remark.key != key]
    if weights := config.take("load_from"):
        running.carry_path("load_from", weights, draft)
    draft.note("", "The config trains nothing, so this spec only tests.")
