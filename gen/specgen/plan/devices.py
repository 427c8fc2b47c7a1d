"""Devices, processes and precision."""

from dataclasses import dataclass

from specgen.checks.traits import Traits, is_on
from specgen.plan.code import Code
from specgen.plan.data import device_count


@dataclass(frozen=True)
class Devices:
    join: str  # the arguments of world.join
    planned_processes: str
    wrapper: str  # what the step calls in place of the model
    applies_functions: bool  # whether that takes `(function, batch)`
    scaler: str
    reopens_window: bool


def join_arguments(traits: Traits, code: Code) -> str:
    spec = traits.spec
    ids = f", {code.value('gpus')}" if isinstance(spec["gpus"].value, list) else ""
    if not ids and spec["gpus"] and not traits.distributed:
        ids = f", range({code.value('gpus')})"
    arguments = [f"pick_device(args.device{ids})"]
    if traits.distributed:
        arguments += [
            code.value(f"dist.{key}", f"{key.upper()}_SECONDS")
            for key in ("timeout", "wait_timeout")
        ]
        if spec["dist.backend"]:
            arguments.append(code.value("dist.backend", "BACKEND"))
        if traits.multi_node:
            arguments.append("connect=connect_nodes")
    return ", ".join(arguments)


def sharding(traits: Traits, code: Code) -> str:
    options = ""
    if traits.half_type and traits.spec["dist.low_precision_params"].value:
        options = f", partial(shard_in_low_precision, {traits.half_type})"
    if traits.trains and is_on(traits.spec["dist.find_unused_parameters"]):
        unused = code.value("dist.find_unused_parameters", "FIND_UNUSED_PARAMETERS")
        options += f", find_unused_parameters={unused}"
    return f"shard(model, {code.value('dist.shard', 'SHARD', default=[])}{options})"


def wrapper(traits: Traits, code: Code, module: str, collate: str) -> str:
    if traits.sharded:
        return sharding(traits, code)
    if traits.wraps_in_ddp:
        unused = code.value("dist.find_unused_parameters", "FIND_UNUSED_PARAMETERS")
        buffers = code.value("dist.broadcast_buffers", "BROADCAST_BUFFERS")
        return f"distribute({module}, find_unused_parameters={unused}, forward_sync_buffers={buffers})"
    if traits.mode == "dp" and traits.trains:
        gpus = code.value("gpus")
        ids = gpus if isinstance(traits.spec["gpus"].value, list) else f"range({gpus})"
        return f"spread({module}, {'MeanParallel' if collate == 'default_collate' else 'ListParallel'}, {ids})"
    return ""


def scaler(traits: Traits, code: Code) -> str:
    scale = traits.spec["fp16.loss_scale"]
    if not traits.fp16 or scale.value == "dynamic":
        return "LossScaler()" if traits.fp16 else ""
    given = code.value("fp16.loss_scale", "LOSS_SCALE")
    return (
        f"LossScaler(**{given})"
        if isinstance(scale.value, dict)
        else f"LossScaler(fixed={given})"
    )


def planned_processes(traits: Traits, code: Code) -> str:
    """How many the launcher should have started, where the spec says."""
    if not (traits.distributed and traits.trains):
        return ""
    per_node = device_count(traits, code) if traits.spec["gpus"] else ""
    if traits.multi_node:
        return f"{code.value('dist.nodes', 'NODES')} * {per_node or 1}"
    return per_node


def plan_devices(traits: Traits, code: Code, collate: str) -> Devices:
    calls_model_only = (
        traits.forward in ("supervised", "loss_dict") and not traits.takes_turns
    )
    applies = traits.sharded or not calls_model_only
    wrapped = wrapper(traits, code, "Apply(model)" if applies else "model", collate)
    finds_unused = is_on(traits.spec["dist.find_unused_parameters"])
    minds_windows = finds_unused or traits.broadcasts_buffers
    return Devices(
        join=join_arguments(traits, code),
        planned_processes=planned_processes(traits, code),
        wrapper=wrapped,
        applies_functions=applies and bool(wrapped),
        scaler=scaler(traits, code),
        reopens_window=traits.wraps_in_ddp and traits.accumulates and minds_windows,
    )
