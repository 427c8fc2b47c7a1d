"""Rules for devices and distribution."""

import re

from specgen.diagnostics import Problem
from specgen.nodes import Node
from specgen.rules.rule import Problems, conflict, idle, rule
from specgen.sbatch import further_options, seconds_in
from specgen.schema import section
from specgen.traits import Traits, is_on

# They raise on sharded parameters in torch 2.14.
UNSHARDABLE = ("Adafactor", "LBFGS", "Rprop", "SparseAdam")
UNSHARDABLE_WHEN_FUSED = ("Adagrad", "SGD")
SET_BY_KEY = {
    "nodes": "dist.nodes",
    "signal": "slurm.warn_seconds",
    "partition": "slurm.partition",
    "account": "slurm.account",
    "time": "slurm.time",
    "cpus-per-task": "slurm.cpus",
    "mem": "slurm.memory",
}
EARLY_WARNING = 60  # Slurm may signal this many seconds sooner than it was asked to.


@rule
def options_fit_the_mode(spec: Node, traits: Traits) -> Problems:
    dist = spec["dist"]
    for key, rules in section("dist").items():
        if traits.mode not in rules.get("x-modes", [traits.mode]):
            yield from idle(dist, key, f"under `dist: {traits.mode}`", "dist.")
    if not traits.trains:
        keys = "find_unused_parameters broadcast_buffers sync_bn activation_checkpointing low_precision_params"
        yield from idle(dist, keys, "in a spec that only tests", "dist.")
    elif traits.mode == "ddp" and not traits.wraps_in_ddp:
        yield from idle(
            dist,
            "find_unused_parameters",
            "here: optimizers that take turns allow unused parameters",
            "dist.",
        )
    elif traits.sharded:
        if traits.takes_turns:
            hint = "use `dist: ddp`, or one loss for all optimizers"
            yield conflict(
                "under `fsdp`, optimizers cannot have their own `loss` or `every`",
                spec["optimizers"],
                dist["mode"],
                hint,
            )
        if dist["activation_checkpointing"].value is True and not dist["shard"]:
            yield conflict(
                "`activation_checkpointing: true` needs the classes in `shard`",
                dist["activation_checkpointing"],
                dist["mode"],
            )
        if not traits.half_type:
            yield from idle(
                dist, "low_precision_params", "without `fp16` or `bf16`", "dist."
            )
        elif dist["low_precision_params"].value and not dist["shard"]:
            yield conflict(
                "`low_precision_params` needs the classes in `shard`",
                dist["low_precision_params"],
                dist["mode"],
            )


@rule
def optimizers_can_be_sharded(spec: Node, traits: Traits) -> Problems:
    for node in traits.optimizers if traits.sharded and traits.trains else ():
        source = node["_target_"] if node.is_call else node["type"]
        name = re.sub(r"^torch\.optim(\.\w+)?[.:]", "", str(source.value))
        if name in UNSHARDABLE:
            yield conflict(
                f"{name} cannot update the sharded parameters of `dist: fsdp`",
                source,
                spec["dist.mode"],
                "use another optimizer, or `dist: ddp`",
            )
        elif name in UNSHARDABLE_WHEN_FUSED and is_on(node["fused"]):
            yield conflict(
                f"fused {name} cannot update the sharded parameters of `dist: fsdp`",
                node["fused"],
                spec["dist.mode"],
                "remove `fused`",
            )


@rule
def model_can_be_sharded(spec: Node, traits: Traits) -> Problems:
    if traits.sharded and spec["channels_last"].value:
        yield conflict(
            "`dist: fsdp` cannot shard weights that are laid out `channels_last`",
            spec["channels_last"],
            spec["dist.mode"],
        )
    if traits.sharded and spec["device"].value == "mps":
        yield conflict(
            "`dist: fsdp` does not run on `mps`", spec["device"], spec["dist.mode"]
        )


@rule
def devices_fit_the_mode(spec: Node, traits: Traits) -> Problems:
    gpus = spec["gpus"]
    count = len(gpus.value) if isinstance(gpus.value, list) else gpus.value or 1
    if traits.mode == "none" and count > 1:
        yield conflict(
            "`dist: none` uses one device, but `gpus` names several",
            gpus,
            spec["dist.mode"],
            "use `dist: ddp` or `dist: dp`",
        )
    if traits.mode == "dp" and not gpus:
        yield conflict("`dist: dp` needs `gpus`", spec["dist.mode"], gpus)
    # Each replica would call the compiled original, whose weights are on the first GPU.
    if traits.mode == "dp" and (count > 1 or gpus.parts) and spec["compile"].value:
        yield conflict(
            "`dist: dp` cannot copy a compiled model to several devices",
            spec["compile"],
            spec["dist.mode"],
            "use `dist: ddp`",
        )


@rule
def kernels_can_be_fixed(spec: Node, _: Traits) -> Problems:
    if spec["deterministic"].value and spec["cudnn_benchmark"].value:
        yield conflict(
            "`cudnn_benchmark` picks kernels by timing, which `deterministic` rules out",
            spec["cudnn_benchmark"],
            spec["deterministic"],
        )


@rule
def sbatch_can_read_the_options(spec: Node, _: Traits) -> Problems:
    further = further_options(spec)
    for name, node in further.items():
        key = SET_BY_KEY.get(name)
        if not re.fullmatch(r"[a-z][a-z0-9-]+", name):
            yield Problem(
                f"{name!r} is not the long name of an sbatch option",
                node.key_place,
                "write it as in `mail-type: END`, or `exclusive: true`",
            )
        elif key:
            yield Problem(
                f"`--{name}` has a key of its own", node.key_place, f"use `{key}`"
            )
    own = [spec[key] for key in SET_BY_KEY.values()]
    for node in (*own, *further.values()):
        if str(node.value).endswith("\n"):
            yield Problem(
                "an sbatch option must be one line of text",
                node.where,
                "after `|` or `>`, add `-` to drop the final line break",
            )


@rule
def the_warning_leaves_time_to_train(spec: Node, traits: Traits) -> Problems:
    slurm = spec["slurm"]
    if not traits.trains:
        yield from idle(slurm, "warn_seconds", "in a spec that only tests", "slurm.")
    elif slurm["time"]:
        limit, warning = seconds_in(str(slurm["time"].value)), slurm["warn_seconds"]
        if 0 < limit <= warning.value + EARLY_WARNING:
            yield conflict(
                f"a job of {limit} seconds would be told to stop as soon as it starts",
                slurm["time"],
                warning,
                f"make `time` over a minute longer than `warn_seconds` ({warning.value})",
            )


@rule
def slurm_picks_the_devices(spec: Node, _: Traits) -> Problems:
    ids = spec["gpus"].plain()
    if spec["slurm"] and isinstance(ids, list) and max(ids) >= len(ids):
        yield conflict(
            "Slurm picks a job's GPUs and numbers them from 0",
            spec["gpus"],
            spec["slurm"],
            f"write `gpus: {len(ids)}`",
        )
