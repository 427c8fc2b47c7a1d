"""`dist: fsdp`: a model whose parameters are spread over the processes."""

import re

from specgen.basis.code import Code
from specgen.basis.literals import call
from specgen.basis.rule import Problems, conflict, idle, rule
from specgen.basis.switches import Switches
from specgen.basis.traits import Traits, is_on
from specgen.language.nodes import Node

UNSHARDABLE = ("Adafactor", "LBFGS", "Rprop", "SparseAdam")


UNSHARDABLE_WHEN_FUSED = ("Adagrad", "SGD")


@rule
def optimizers_can_be_sharded(spec: Node, traits: Traits) -> Problems:
    if not (traits.sharded and traits.trains):
        return
    for node in traits.optimizers:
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
def sharding_options_apply(spec: Node, traits: Traits) -> Problems:
    if not (traits.sharded and traits.trains):
        return
    dist = spec["dist"]
    if traits.takes_turns:
        hint = "use `dist: ddp`, or one loss for all optimizers"
        yield conflict(
            "under `fsdp`, optimizers cannot have their own `loss` or `every`",
            spec["optimizers"],
            dist["mode"],
            hint,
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


def sharding(has: Switches, code: Code) -> str:
    options = ""
    if has.half_type and has.spec["dist.low_precision_params"].value:
        options = f", partial(shard_in_low_precision, {has.half_type})"
    if has.trains and is_on(has.spec["dist.find_unused_parameters"]):
        unused = code.value("dist.find_unused_parameters", "FIND_UNUSED_PARAMETERS")
        options += f", find_unused_parameters={unused}"
    return f"shard(model, {code.value('dist.shard', 'SHARD', default=[])}{options})"


def room_for_whole_tensors(has: Switches) -> str:
    """An argument for what gathers or reads them."""
    return "allocate=partial(empty_on_disk, args.work_dir)" if has.meta_init else ""


def sharded_files(has: Switches, code: Code, options: list[str]) -> str:
    arguments = ["folder", "model", *options, room_for_whole_tensors(has)]
    if not has.saves_in_background:
        return call("ShardedFiles", *arguments)
    timeout = code.setting("dist.wait_timeout", "WAIT_TIMEOUT_SECONDS")
    return call("BackgroundShardedFiles", *arguments, f"timeout={timeout}")
