"""Devices, processes and precision."""

from dataclasses import dataclass

from specgen.checks.traits import is_on
from specgen.plan.code import Code
from specgen.plan.data import device_count
from specgen.plan.switches import Switches


@dataclass(frozen=True)
class Devices:
    planned_processes: str
    wrapper: str  # what the step calls in place of the model
    remark: str
    scaler: str
    cudnn_benchmark: str
    tf32: str


def sharding(has: Switches, code: Code) -> str:
    options = ""
    if has.half_type and has.spec["dist.low_precision_params"].value:
        options = f", partial(shard_in_low_precision, {has.half_type})"
    if has.trains and is_on(has.spec["dist.find_unused_parameters"]):
        unused = code.value("dist.find_unused_parameters", "FIND_UNUSED_PARAMETERS")
        options += f", find_unused_parameters={unused}"
    return f"shard(model, {code.value('dist.shard', 'SHARD', default=[])}{options})"


def wrapper(has: Switches, code: Code) -> str:
    module = "Apply(model)" if has.applies_functions else "model"
    if has.sharded:
        return sharding(has, code)
    if has.mode != "dp":
        return f"distribute({module})"
    gpus = code.value("gpus")
    return f"spread({module}, {gpus if has.listed_gpus else f'range({gpus})'})"


def scaler(has: Switches, code: Code) -> str:
    scale = has.spec["fp16.loss_scale"]
    if not has.fp16 or scale.value == "dynamic":
        return "LossScaler()" if has.fp16 else ""
    given = code.value("fp16.loss_scale", "LOSS_SCALE")
    return (
        f"LossScaler(**{given})"
        if isinstance(scale.value, dict)
        else f"LossScaler(init_scale={given})"
    )


def planned_processes(has: Switches, code: Code) -> str:
    """How many the launcher should have started, where the spec says."""
    if not (has.distributed and has.trains):
        return ""
    per_node = device_count(has, code) if has.spec["gpus"] else ""
    if has.multi_node:
        return f"{code.value('dist.nodes', 'NODES')} * {per_node or 1}"
    return per_node


def plan_devices(has: Switches, code: Code) -> Devices:
    def switch(key: str) -> str:
        return code.value(key) if has.spec[key] else ""

    wrapping = "DataParallel, on GPUs" if has.mode == "dp" else "DDP, under torchrun"
    return Devices(
        planned_processes=planned_processes(has, code),
        wrapper=wrapper(has, code),
        remark=f"  # {wrapping}",
        scaler=scaler(has, code),
        cudnn_benchmark=switch("cudnn_benchmark"),
        tf32=switch("tf32"),
    )
