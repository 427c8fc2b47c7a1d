"""Devices, processes and precision."""

from dataclasses import dataclass

from specgen.basis.code import Code
from specgen.basis.literals import call, only_if
from specgen.basis.rule import Problems, conflict, idle, rule
from specgen.basis.switches import Switches
from specgen.basis.traits import Traits
from specgen.features.data import device_count
from specgen.features.fsdp import sharding
from specgen.language.nodes import Node
from specgen.language.schema import section


@dataclass(frozen=True)
class Devices:
    choice: str  # the arguments of `choose_device`
    joining: str  # those of `join_processes`
    planned_processes: str
    wrapper: str  # what the step calls in place of the model
    spreader: str  # the class that `dist: dp` wraps the model in
    gpu_ids: str
    scaler: str
    cudnn_benchmark: str
    tf32: str


def written(name: str, key: str, code: Code) -> str:
    """A keyword argument, if the spec sets the key."""
    return f"{name}={code.value(key, name.upper())}" if code.spec[key].written else ""


def wrapper(has: Switches, code: Code) -> str:
    module = "Apply(model)" if has.applies_functions else "model"
    if has.sharded:
        return sharding(has, code)
    if has.mode == "dp":
        return f"spread({module})"
    if not has.wraps_in_ddp:
        return ""
    names = ("broadcast_buffers", "find_unused_parameters")
    return call("distribute", module, *(written(n, f"dist.{n}", code) for n in names))


def scaler(has: Switches, code: Code) -> str:
    scale = has.spec["fp16.loss_scale"]
    if scale.value == "dynamic":
        return "LossScaler()"
    given = code.value("fp16.loss_scale", "LOSS_SCALE")
    if isinstance(scale.value, dict):
        return f"LossScaler(**{given})"
    return f"LossScaler({given}, is_fixed=True)"


def gpu_ids(has: Switches, code: Code) -> str:
    """Empty unless the spec says which devices one process uses."""
    if has.listed_gpus:
        return code.value("gpus")
    return f"range({code.value('gpus')})" if has.gpus and not has.distributed else ""


def joining(has: Switches, code: Code) -> str:
    arguments = [
        f"timeout={code.setting('dist.timeout', 'TIMEOUT_SECONDS')}",
        f"wait_timeout={code.setting('dist.wait_timeout', 'WAIT_TIMEOUT_SECONDS')}",
        written("backend", "dist.backend", code),
        only_if(has.multi_node, "meet=connect_nodes"),
    ]
    return ", ".join(filter(None, arguments))


def plan_devices(has: Switches, code: Code) -> Devices:
    def switch(key: str) -> str:
        return code.value(key) if has.spec[key] else ""

    choice = ["args.device", gpu_ids(has, code), only_if(not has.mps, "mps=False")]
    return Devices(
        choice=", ".join(filter(None, choice)),
        joining=joining(has, code),
        planned_processes=planned_processes(has, code),
        wrapper=wrapper(has, code),
        spreader="MeanParallel" if has.stacks_samples else "ListParallel",
        gpu_ids=gpu_ids(has, code),
        scaler=scaler(has, code) if has.fp16 else "",
        cudnn_benchmark=switch("cudnn_benchmark"),
        tf32=switch("tf32"),
    )


def planned_processes(has: Switches, code: Code) -> str:
    """How many the launcher should have started, where the spec says."""
    if not (has.distributed and has.trains):
        return ""
    per_node = device_count(has, code) if has.spec["gpus"] else ""
    if has.multi_node:
        return f"{code.value('dist.nodes', 'NODES')} * {per_node or 1}"
    return per_node


# They raise on sharded parameters in torch 2.14.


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


@rule
def devices_fit_the_mode(spec: Node, traits: Traits) -> Problems:
    gpus = spec["gpus"]
    count = traits.gpus_per_node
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
