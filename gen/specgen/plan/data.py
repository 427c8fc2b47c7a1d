"""Datasets, their order and their batches."""

from dataclasses import dataclass, replace

from specgen.checks.traits import is_pictures
from specgen.language.calls import arguments
from specgen.language.nodes import Node
from specgen.plan.code import Builder, Code
from specgen.plan.switches import Switches


@dataclass(frozen=True)
class Data:
    collate: str
    val_collate: str
    workers: str
    keeps_val_workers: str
    reseed: str
    val_batch_size: str
    test_builder: str
    test_key: str
    global_batch: str = ""
    samples: str = ""  # in the dataset
    epoch_length: str = ""
    run_length: str = ""
    order: str = ""
    loader: str = ""
    stream: str = ""  # its class
    source: str = ""  # of the loop's batches


def pictures_call(node: Node, has: Switches, code: Code) -> str:
    options = code.keywords(arguments(node, ("type",)))
    if has.selects_inputs:
        key = code.value("select.inputs")
        first_key = f"{key}[0]" if has.named_inputs else key
        return f"NamedPictures({first_key}, {options})"
    return f"{'DetectorPictures' if has.may_find_boxes else 'PictureFolder'}({options})"


def dataset_call(node: Node, role: str, has: Switches, code: Code) -> str:
    if node.is_call:
        return code.call(node)
    if is_pictures(node):
        return pictures_call(node, has, code)
    has_masks = node["masks"].value if node["masks"] else has.scores_masks
    coco = "CocoMaskDataset" if has_masks else "CocoDataset"
    name = "VocDataset" if node["type"].value == "voc" else coco
    purpose = "training=True," if role == "train" else ""
    return f"{name}({code.keywords(arguments(node, ('type', 'masks')))}{purpose})"


def plan_dataset(role: str, has: Switches, code: Code) -> str:
    node = has.spec[f"data.{role}"]
    calls = [dataset_call(part, role, has, code) for part in node]
    expression = (
        calls[0] if len(calls) == 1 else f"ConcatDataset([{', '.join(calls)},])"
    )
    return code.builder(
        Builder(f"build_{role}_set", f"data.{role}", expression, "Any"), node
    )


def device_count(has: Switches, code: Code) -> str:
    """Devices per process under `dp`, and per node elsewhere."""
    gpus = code.value("gpus")
    return f"len({gpus})" if isinstance(has.spec["gpus"].value, list) else gpus


def count_samples(has: Switches) -> str:
    if has.may_stream:
        return "epoch_length(train_set)"
    return "count_samples(train_set)"


def plan_order(has: Switches, code: Code, devices: str) -> str:
    spec = has.spec
    if sampler := spec["data.sampler"]:
        builder = Builder(
            "build_sampler",
            "data.sampler",
            code.call(sampler, first="dataset"),
            "Any",
            "dataset: Any",
        )
        build = code.builder(builder, sampler)
        if has.default_scope and has.distributed:
            return f"SampledOrder(unshared({build}, train_set))"
        return f"SampledOrder({build}(train_set))"
    if not spec["data.group_by"]:
        return ""
    code.note("data.group_by")
    groups = (
        code.function("data.group_by", "group_by")
        if spec["data.group_by"].is_call
        else f"{spec['data.group_by'].value}_groups"
    )
    batch = code.value("data.batch_size")
    sizes = f"{count_samples(has)}, {batch}, {devices}"
    return f"GroupedOrder({groups}(train_set), {sizes}, sample_order)"


def plan_collate(key: str, has: Switches, code: Code) -> str:
    node = has.spec[f"data.{key}"]
    if node.is_call:
        return code.function(f"data.{key}", key)
    name = node.value or has.collate_name
    code.note(f"data.{key}", Node(name))
    return {
        "list": "collate_lists",
        "stack": "default_collate",
        "mmcv": "collate_containers",
        "pictures": "collate_pictures",
    }[name]


def plan_val_batch_size(has: Switches, code: Code) -> str:
    if not (has.validates or has.tests):
        return ""
    if has.spec["data.batch_size"] and not has.spec["data.val_batch_size"]:
        return code.value("data.batch_size")
    return code.value("data.val_batch_size", default=1)


def plan_persistence(has: Switches, code: Code, hooks_see_it: bool) -> str:
    """Workers that stayed would not see what a hook does to the dataset."""
    if has.spec["data.persistent_workers"]:
        return code.value("data.persistent_workers")
    return str(not hooks_see_it)


def plan_reseed(has: Switches, code: Code) -> str:
    return code.function("data.reseed", "reseed") if has.reseeds else ""


def plan_loader(has: Switches, code: Code, collate: str, workers: str) -> str:
    reader = "EpochReader" if has.tells_epoch else "Reader"
    jobs = "Jobs(progress, order)" if has.own_order else "Jobs(progress)"
    given = f"{reader}(train_set), {jobs}, {collate}, {workers}"
    if has.loads_ahead:
        return f"load_ahead(make_loader({given}))"
    if has.workers:
        given += f", persistent={plan_persistence(has, code, has.user_hooks)}"
    return f"make_loader({given})"


def plan_data(has: Switches, code: Code) -> Data:
    spec = has.spec
    used = {"train": has.trains, "val": has.validates, "test": spec["data.test"]}
    builders = {role: plan_dataset(role, has, code) for role in used if used[role]}
    for_any_run = Data(
        workers=code.value("data.workers") if has.workers else "0",
        keeps_val_workers=plan_persistence(
            has, code, has.user_hooks and has.val_phases
        ),
        reseed=plan_reseed(has, code),
        val_batch_size=plan_val_batch_size(has, code),
        collate=plan_collate("collate", has, code),
        val_collate=plan_collate(
            "val_collate" if spec["data.val_collate"] else "collate", has, code
        ),
        test_key='"data.test"' if spec["data.test"] else '"data.val"',
        test_builder=builders.get("test", "build_val_set"),
    )
    if not has.trains:
        return for_any_run
    workers, devices = for_any_run.workers, "world.size" if has.distributed else "1"
    if has.mode == "dp":
        devices = device_count(has, code)
        workers += f" * {devices}" * has.workers
    global_batch = f"{code.value('data.batch_size')} * {devices}"
    if has.may_stream and has.splits_itself:
        parts = f"split_among(train_set, {workers})"
        code.guarded["ranks and workers of data.split"] = parts
    source = "loader" if has.loader else "train_set"
    return replace(
        for_any_run,
        workers=workers,
        global_batch=global_batch.removesuffix(" * 1"),
        samples=count_samples(has),
        epoch_length="order.samples" if has.own_order else count_samples(has),
        run_length=code.value("epochs" if has.by_epoch else "iters"),
        order=plan_order(has, code, devices),
        loader=plan_loader(has, code, for_any_run.collate, workers),
        stream="SplitStream" if has.splits_itself else "Stream",
        source=f"stream or {source}" if has.may_stream else source,
    )
