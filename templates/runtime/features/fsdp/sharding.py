"""`dist: fsdp`: a model whose parameters are spread over the ranks."""

import sys
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch import distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor

from parts.training.parallel import Apply
from parts.training.recomputing import layers_of
from runtime.checkpoints.optimizer_state import each_optimizer
from runtime.core.names import State
from runtime.core.world import copy_from_main, world


def compile_layers(model: nn.Module, classes: Sequence[str], **options: Any) -> None:
    """`model.compile()` stops at FSDP's hooks, and then skips torch.nn's own modules."""
    for module in dict.fromkeys([*layers_of(model, classes), model]):
        module.forward = torch.compile(module.forward, **options)


def parameter_uses(module: nn.Module) -> Counter[int]:
    return Counter(id(p) for _, p in module.named_parameters(remove_duplicate=False))


def shard(
    model: nn.Module,
    classes: Sequence[str],
    shard_layer: Callable[..., Any] = fully_shard,
    find_unused_parameters: bool = False,
) -> Any:
    """Shard each module of `classes` by itself, and the rest of the model as one."""
    if not dist.is_initialized():
        dist.init_process_group(store=dist.HashStore(), rank=0, world_size=1)
    if name := next((k for k, b in model.named_buffers() if b.is_meta), None):
        sys.exit(f"`dist.meta_init` cannot compute {name} from the weights.")
    built = [parameter for parameter in model.parameters() if not parameter.is_meta]
    copy_from_main([*built, *model.buffers()])
    mesh = init_device_mesh(world.device.type, (world.size,))
    uses = parameter_uses(model)
    # A layer whose weight is tied to one outside of it has to stay with the rest.
    layers = layers_of(model, classes)
    for layer in [m for m in layers if parameter_uses(m).items() <= uses.items()]:
        shard_layer(layer, mesh=mesh)
    root: Any = fully_shard(Apply(model), mesh=mesh, reshard_after_forward=True)
    root.set_reduce_scatter_unused_params(find_unused_parameters)
    return root


def shard_in_low_precision(
    dtype: torch.dtype, layer: nn.Module, **options: Any
) -> None:
    """The layer computes in `dtype`, in evaluation too, and gives its output in fp32."""
    for module in layer.modules():
        # Running statistics are in fp32, and want their layer's weights to match.
        if hasattr(module, "running_mean") and not isinstance(module, FSDPModule):
            fully_shard(module, **options)
    if not isinstance(layer, FSDPModule):
        layer.forward = torch.autocast(world.device.type, dtype)(layer.forward)
        policy = MixedPrecisionPolicy(
            dtype, reduce_dtype=torch.float32, output_dtype=torch.float32
        )
        fully_shard(layer, mp_policy=policy, **options)


def whole(tensor: Tensor) -> Tensor:
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def shard_like(parameter: Any, value: Any) -> Any:
    is_whole = isinstance(value, Tensor) and not isinstance(value, DTensor)
    if is_whole and isinstance(parameter, DTensor) and value.shape == parameter.shape:
        return distribute_tensor(
            value, parameter.device_mesh, parameter.placements, src_data_rank=None
        )
    return value


def shard_weights(model: nn.Module, weights: State) -> State:
    for name, parameter in model.named_parameters(remove_duplicate=False):
        if name in weights:
            weights[name] = shard_like(parameter, weights[name])
    return weights


def shard_checkpoint(model: nn.Module, checkpoint: State) -> State:
    """Cut this rank's shards out of a checkpoint of whole tensors."""
    shard_weights(model, checkpoint.get("state_dict", {}))
    shard_weights(model, checkpoint.get("ema", {}).get("raw", {}))
    parameters = dict(model.named_parameters())
    for saved in each_optimizer(checkpoint.get("optimizer", {})):
        if "names" in saved:
            for place, state in saved["state"].items():
                parameter = parameters.get(saved["names"][place])
                state.update({k: shard_like(parameter, v) for k, v in state.items()})
    return checkpoint
