"""Datasets, their order and their batches."""

from dataclasses import dataclass, replace

from specgen.checks.traits import Traits, unit_of
from specgen.language.calls import arguments
from specgen.language.nodes import Node
from specgen.plan.code import Builder, Code


@dataclass(frozen=True)
class Data:
    collate: str
    workers: str
    val_batch_size: str
    test_builder: str
    global_batch: str = ""
    order: str = ""
    has_own_order: bool = False
    may_stream: bool = False
    persistent: str = ""


def dataset_call(node: Node, role: str, traits: Traits, code: Code) -> str:
    if node.is_call:
        return code.call(node)
    has_masks = node["masks"].value if node["masks"] else traits.scores_masks
    coco = "CocoMaskDataset" if has_masks else "CocoDataset"
    name = "VocDataset" if node["type"].value == "voc" else coco
    purpose = "training=True," if role == "train" else ""
    return f"{name}({code.keywords(arguments(node, ('type', 'masks')))}{purpose})"


def plan_dataset(role: str, traits: Traits, code: Code) -> str:
    node = traits.spec[f"data.{role}"]
    calls = [dataset_call(part, role, traits, code) for part in node]
    expression = (
        calls[0] if len(calls) == 1 else f"ConcatDataset([{', '.join(calls)},])"
    )
    return code.builder(
        Builder(f"build_{role}_set", f"data.{role}", expression, "Any"), node
    )


def device_count(traits: Traits, code: Code) -> str:
    """Devices per process under `dp`, and per node elsewhere."""
    gpus = code.value("gpus")
    return f"len({gpus})" if isinstance(traits.spec["gpus"].value, list) else gpus


def counts_epochs(spec: Node) -> bool:
    intervals = [spec[f"{key}.every"] for key in ("eval", "checkpoint", "log")]
    intervals += [hook["every"] for hook in spec["hooks"] if not hook.is_call]
    warm_ups = any(node["warmup_by_epoch"].value for node in spec.walk())
    warm_ups |= any(
        phase["smooth"].value
        for key in ("lr", "momentum")
        for phase in spec[f"{key}_schedule"]
    )
    return warm_ups or any(unit_of(node) == "epochs" for node in intervals)


def plan_order(traits: Traits, code: Code, devices: str) -> str:
    spec = traits.spec
    if sampler := spec["data.sampler"]:
        builder = Builder(
            "build_sampler",
            "data.sampler",
            code.call(sampler, first="dataset"),
            "Any",
            "dataset: Any",
        )
        return f"SampledOrder({code.builder(builder, sampler)}(train_set), args.seed)"
    shuffle = code.value("data.shuffle")
    if not spec["data.group_by"]:
        return f"partial(sample_order, samples, {shuffle}, args.seed)"
    code.note("data.group_by")
    groups = (
        code.function("data.group_by", "group_by")
        if spec["data.group_by"].is_call
        else f"{spec['data.group_by'].value}_groups"
    )
    batch = code.value("data.batch_size")
    return f"GroupedOrder({groups}(train_set), samples, {batch}, {devices}, {shuffle}, args.seed)"


def plan_collate(traits: Traits, code: Code) -> str:
    node = traits.spec["data.collate"]
    if node.is_call:
        return code.function("data.collate", "collate")
    name = node.value or ("list" if traits.detects else "stack")
    code.note("data.collate", Node(name))
    return {
        "list": "collate_lists",
        "stack": "default_collate",
        "mmcv": "collate_containers",
    }[name]


def plan_val_batch_size(traits: Traits, code: Code) -> str:
    if not (traits.validates or traits.tests):
        return ""
    if traits.spec["data.batch_size"] and not traits.spec["data.val_batch_size"]:
        return code.value("data.batch_size")
    return code.value("data.val_batch_size", default=1)


def plan_persistence(traits: Traits, code: Code) -> str:
    """Workers that stayed would not see what a hook does to the dataset."""
    if traits.spec["data.persistent_workers"]:
        return code.value("data.persistent_workers")
    return "False" if traits.user_hooks else ""


def plan_data(traits: Traits, code: Code) -> Data:
    spec = traits.spec
    used = {"train": traits.trains, "val": traits.validates, "test": spec["data.test"]}
    builders = {role: plan_dataset(role, traits, code) for role in used if used[role]}
    for_any_run = Data(
        workers=code.value("data.workers"),
        val_batch_size=plan_val_batch_size(traits, code),
        collate=plan_collate(traits, code),
        test_builder=builders.get("test", "build_val_set"),
    )
    if not traits.trains:
        return for_any_run
    workers, devices = for_any_run.workers, "world.size" if traits.distributed else "1"
    if traits.mode == "dp":
        devices = device_count(traits, code)
        workers += f" * {devices}"
    has_own_order = spec["data.sampler"].exists or spec["data.group_by"].exists
    train = list(spec["data.train"])
    may_be_iterable = len(train) == 1 and train[0].is_call and not has_own_order
    global_batch = f"{code.value('data.batch_size')} * {devices}"
    return replace(
        for_any_run,
        workers=workers,
        global_batch=global_batch.removesuffix(" * 1"),
        order=plan_order(traits, code, devices),
        has_own_order=has_own_order,
        may_stream=may_be_iterable and not traits.by_epoch and not counts_epochs(spec),
        persistent=plan_persistence(traits, code),
    )
