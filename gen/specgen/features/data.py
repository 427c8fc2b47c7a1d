"""Datasets, their order and their batches."""

from dataclasses import dataclass, replace

from specgen.basis.code import Builder, Code
from specgen.basis.literals import call, only_if
from specgen.basis.switches import Switches
from specgen.features.balance import balanced_order
from specgen.features.datasets import plan_dataset
from specgen.features.further_sets import plan_further_sets
from specgen.features.holdout import plan_holdout
from specgen.features.streams import Streams
from specgen.language.nodes import Node


@dataclass(frozen=True)
class Data:
    collate: str
    val_collate: str
    test_builder: str
    test_key: str
    held_out_reader: str
    held_out_options: str  # the arguments of a loader, after the reader
    # Of a script that trains:
    global_batch: str = ""
    samples: str = ""  # in the dataset
    order: str = ""
    progress: str = ""
    reader: str = ""
    workers: str = ""
    loader: str = ""


def plan_datasets(has: Switches, code: Code) -> str:
    """Gives the builder of the dataset that a test scores."""
    if has.holds_out:
        plan_holdout(has, code)
    elif has.trains:
        plan_dataset("train", has, code)
        if has.validates:
            plan_dataset("val", has, code)
    if has.further_sets:
        plan_further_sets(has, code)
    return plan_dataset("test", has, code) if has.spec["data.test"] else "build_val_set"


def device_count(has: Switches, code: Code) -> str:
    """Devices per process under `dp`, and per node elsewhere."""
    gpus = code.value("gpus")
    return f"len({gpus})" if isinstance(has.spec["gpus"].value, list) else gpus


def plan_order(has: Switches, code: Code, devices: str) -> str:
    """A function from an epoch to its indices."""
    spec = has.spec
    if has.balances:
        return balanced_order(code)
    if sampler := spec["data.sampler"]:
        made = code.call(sampler, first="dataset")
        builder = Builder("build_sampler", "data.sampler", made, "Any", "dataset: Any")
        build = code.builder(builder, sampler)
        if spec["default_scope"] and has.distributed:
            return f"SampledOrder(unshared({build}, train_set), args.seed)"
        return f"SampledOrder({build}(train_set), args.seed)"
    code.setting("data.shuffle")
    if not spec["data.group_by"]:
        return "partial(sample_order, progress.samples)"
    code.note("data.group_by")
    groups = f"{spec['data.group_by'].value}_groups"
    if spec["data.group_by"].is_call:
        groups = code.function("data.group_by", "group_by")
    sizes = f"count_samples(train_set), {code.value('data.batch_size')}, {devices}"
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


def persistence(has: Switches, code: Code, hooks_see_it: bool) -> str:
    """Workers that stayed would not see what a hook does to the dataset."""
    if has.spec["data.persistent_workers"]:
        return f"persistent={code.value('data.persistent_workers')}"
    return only_if(hooks_see_it, "persistent=False")


def reader_options(has: Switches, code: Code) -> list[str]:
    options = []
    if has.spec["data.reseed"]:
        roles = ("train", "val", "test")
        sets = [has.spec[f"data.{role}"] for role in roles]
        sets += [node for _, node in has.spec["data.val_sets"].items()]
        joins = any(len(list(node)) > 1 for node in sets)
        wrapper = "reseed_each" if joins else "reseed_dataset"
        if has.holds_out:
            wrapper = "reseed_whole"
        options.append(f"partial({wrapper}, {code.function('data.reseed', 'reseed')})")
    # Whether all that `__getitems__` gives goes to a function of the user's.
    if has.own_val_collate and not (has.trains and has.collate_name):
        options.append("takes_batches=True")
    return options


def held_out_options(has: Switches, code: Code) -> str:
    options = [
        plan_val_batch_size(has, code),
        "args.seed",
        code.value("data.workers"),
        persistence(has, code, has.user_hooks and has.val_phases),
        only_if(has.lockstep, "in_lockstep=True"),
        only_if(not has.scores_whole_set, "is_trial=args.smoke"),
    ]
    return ", ".join(filter(None, options))


def epoch_spanning(has: Switches, code: Code) -> str:
    """Workers wait for each epoch where something may change the dataset before it."""
    if has.user_hooks or has.tells_epoch:
        return "spans_epochs=False"
    if has.spec["data.persistent_workers"]:
        return f"spans_epochs={code.value('data.persistent_workers')}"
    return ""


def with_training(
    data: Data, has: Switches, code: Code, streams: Streams | None
) -> Data:
    workers = code.value("data.workers")
    devices = "world.size" if has.distributed else "1"
    if has.mode == "dp":
        devices = device_count(has, code)
        workers += f" * {devices}"
    global_batch = f"{code.value('data.batch_size')} * {devices}".removesuffix(" * 1")
    samples = "count_samples(train_set)"
    if streams and streams.trains:
        samples = streams.epoch_length
        if streams.is_split:
            parts = f"split_among(train_set, {workers})"
            code.guard("ranks and workers of data.split", parts)
    length = (
        f"epochs={code.value('epochs')}"
        if has.by_epoch
        else f"iterations={code.value('iters')}"
    )
    drop_last = only_if(has.drop_last, f"drop_last={code.setting('data.drop_last')}")
    in_epoch = "order.samples" if has.own_order else samples
    reader = "EpochReader" if has.tells_epoch else "Reader"
    options = [persistence(has, code, has.user_hooks), epoch_spanning(has, code)]
    return replace(
        data,
        global_batch=global_batch,
        samples=samples,
        order=plan_order(has, code, devices),
        progress=call(
            "Progress", in_epoch, global_batch, length, drop_last, "is_trial=args.smoke"
        ),
        reader=call(reader, "train_set", data.collate, *reader_options(has, code)),
        workers=workers,
        loader=call(
            "TrainLoader", "reader, progress, order, args.seed", workers, *options
        ),
    )


def plan_data(has: Switches, code: Code, streams: Streams | None) -> Data:
    spec = has.spec
    test_builder = plan_datasets(has, code)
    val_key = "val_collate" if spec["data.val_collate"] else "collate"
    val_collate = plan_collate(val_key, has, code)
    reader = "TolerantReader" if has.own_val_collate else "HeldOutReader"
    data = Data(
        collate=plan_collate("collate", has, code),
        val_collate=val_collate,
        test_key='"data.test"' if spec["data.test"] else '"data.val"',
        test_builder=test_builder,
        held_out_reader=call(
            reader, "dataset", val_collate, *reader_options(has, code)
        ),
        held_out_options=held_out_options(has, code),
    )
    return with_training(data, has, code, streams) if has.trains else data
