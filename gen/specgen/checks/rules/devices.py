"""Rules for devices and distribution."""

import re

from specgen.checks.rules.rule import Problems, conflict, idle, rule
from specgen.checks.traits import Traits, is_on
from specgen.language.nodes import Node
from specgen.language.schema import section

# They raise on sharded parameters in torch 2.14.
UNSHARDABLE = ("Adafactor", "LBFGS", "Rprop", "SparseAdam")
UNSHARDABLE_WHEN_FUSED = ("Adagrad", "SGD")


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
    if spec["dist.meta_init"].value and spec["checkpoint.async"].value:
        yield conflict(
            "`checkpoint.async` copies the whole model, which `dist.meta_init` avoids",
            spec["checkpoint.async"],
            spec["dist.meta_init"],
        )
    if traits.sharded and spec["device"].value == "mps":
        yield conflict(
            "`dist: fsdp` does not run on `mps`", spec["device"], spec["dist.mode"]
        )


@rule
def devices_fit_the_mode(spec: Node, traits: Traits) -> Problems:
    gpus, count = spec["gpus"], traits.gpus_per_node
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
def graphs_can_be_replayed(spec: Node, traits: Traits) -> Problems:
    is_on_gpus = spec["device"].value == "cuda" or (
        spec["gpus"] and spec["device"].value == "auto"
    )
    is_fixed = not spec["compile"].parts and spec["accumulate"].value != 1
    if traits.trains and traits.cuda_graphs and is_on_gpus and is_fixed:
        yield conflict(
            "this mode's CUDA graphs overwrite the gradients that `accumulate` keeps",
            spec["compile"],
            spec["accumulate"],
            "use `compile: true` or `max-autotune-no-cudagraphs`",
        )
