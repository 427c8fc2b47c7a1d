"""Datasets, their order and their loaders."""

from dataclasses import dataclass

from specgen.basis.code import Builder, Code
from specgen.features.balance import balanced_order
from specgen.features.data import (
    device_count,
    plan_collate,
    plan_datasets,
    plan_val_batch_size,
)
from specgen.plan.plain.shape import Shape


@dataclass(frozen=True)
class Data:
    collate: str
    val_collate: str
    workers: str
    keeps_workers: str
    smoke_batches: str
    val_batch_size: str
    test_builder: str
    devices: str = ""
    global_batch: str = ""
    samples: str = ""  # in an epoch
    groups: str = ""  # the function that gives each sample's
    balanced_order: str = ""
    rank: str = "0"


def keeps_workers(has: Shape, code: Code) -> str:
    """Workers that stayed would not see what a hook does to the dataset."""
    has_any = f"{code.value('data.workers')} > 0"
    if has.spec["data.persistent_workers"]:
        return f"{code.value('data.persistent_workers')} and {has_any}"
    return "" if has.may_unfreeze else has_any


def plan_groups(has: Shape, code: Code) -> str:
    if has.spec["data.group_by"].is_call:
        return code.function("data.group_by", "group_by")
    return "aspect_ratio_groups" if has.groups else ""


def plan_sampler(has: Shape, code: Code) -> None:
    sampler = has.spec["data.sampler"]
    call = code.call(sampler, first="dataset")
    builder = Builder("build_sampler", "data.sampler", call, "Any", "dataset: Any")
    code.builder(builder, sampler)


def times(count: str, factor: str) -> str:
    return count if factor == "1" else f"{count} * {factor}"


def plan_data(has: Shape, code: Code) -> Data:
    spec = has.spec
    test_builder = plan_datasets(has, code)
    devices = "RANKS" if has.distributed else "1"
    workers = code.value("data.workers")
    if has.mode == "dp" and has.trains:
        devices = device_count(has, code)
        workers = times(workers, devices)
    samples = "order.samples" if has.groups else "len(train_set)"
    if has.trains and spec["data.sampler"]:
        plan_sampler(has, code)
        samples = "len(sampler)"
    val_key = "val_collate" if spec["data.val_collate"] else "collate"
    return Data(
        collate=plan_collate("collate" if has.trains else val_key, has, code),
        val_collate=plan_collate(val_key, has, code),
        workers=workers,
        keeps_workers=keeps_workers(has, code) if has.trains else "",
        smoke_batches=times(
            "3", code.value("accumulate") if has.trains and has.accumulates else "1"
        ),
        val_batch_size=plan_val_batch_size(has, code),
        test_builder=test_builder,
        devices=devices,
        global_batch=(
            times(code.value("data.batch_size"), devices) if has.trains else ""
        ),
        samples=samples,
        groups=plan_groups(has, code) if has.trains else "",
        balanced_order=balanced_order(code) if has.trains and has.balances else "",
        rank="RANK" if has.distributed else "0",
    )
