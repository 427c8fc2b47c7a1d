"""A machine with GPUs, as far as placement goes. It shows nothing of kernels or speed.

Tensors stay on the CPU, and their storage carries a tag. One mode answers for `.device`
and `.to`, and refuses to mix devices; another passes the tags on to results.
"""

import os
from types import SimpleNamespace

import torch
from torch import Tensor
from torch import distributed as dist
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

CPU = torch.device("cpu")
# CUDA lets these take a CPU tensor beside one of its own.
MIXING = {
    "copy_",
    "_foreach_copy_",
    "__set__",
    "__getitem__",
    "__setitem__",
    "backward",
}
MIXING |= {"_has_compatible_shallow_copy_type", "view_as", "expand_as", "is_same_size"}
current = [0]


def storage_of(value):
    with torch._C.DisableTorchFunction():
        is_real = isinstance(value, Tensor) and not torch.nn.parameter.is_lazy(value)
        has_one = is_real and value.layout == torch.strided and not value.is_meta
        return value.untyped_storage() if has_one else None


def gpu_of(value):
    return getattr(storage_of(value), "gpu", None)


def tagged(result, gpu):
    for storage in map(storage_of, tree_leaves(result)):
        if storage is not None:
            storage.gpu = gpu
    return result


def index_of(device):
    device = torch.device(device if not isinstance(device, int) else f"cuda:{device}")
    if device.type != "cuda":
        return None
    return current[0] if device.index is None else device.index


def moved(tensor, gpu, *arguments, **options):
    if gpu == gpu_of(tensor):
        return tensor.to(*arguments, **options)
    return tagged(tensor.to(*arguments, **options | {"copy": True}), gpu)


def to(tensor, *arguments, **options):
    gpu, first = gpu_of(tensor), arguments[0] if arguments else None
    if isinstance(first, Tensor):
        gpu, arguments = gpu_of(first), (first.dtype, *arguments[1:])
    elif isinstance(first, (str, int, torch.device)):
        gpu, arguments = index_of(first), (CPU, *arguments[1:])
    elif (device := options.pop("device", None)) is not None:
        gpu = index_of(device)
    return moved(tensor, gpu, *arguments, **options)


ANSWERS = {
    Tensor.device: lambda gpu: CPU if gpu is None else torch.device("cuda", gpu),
    Tensor.is_cuda: lambda gpu: gpu is not None,
    Tensor.is_cpu: lambda gpu: gpu is None,
}


class Placement(TorchFunctionMode):
    def __torch_function__(self, function, types, arguments=(), options=None):
        name, options = getattr(function, "__name__", ""), dict(options or {})
        owner = getattr(function, "__self__", None)
        if name == "__get__" and owner in ANSWERS and not arguments[0].is_meta:
            return ANSWERS[owner](gpu_of(arguments[0]))
        if name == "to":
            return to(*arguments, **options)
        if name in ("cpu", "cuda"):
            return moved(arguments[0], index_of(name), CPU)
        if name == "__deepcopy__":
            return tagged(function(*arguments), gpu_of(arguments[0]))
        if name == "pin_memory":
            return arguments[0].clone()
        if name in ("numpy", "__array__") and gpu_of(arguments[0]) is not None:
            if not options.get("force"):
                raise TypeError("Cannot convert a cuda tensor to numpy.")
            return moved(arguments[0], None, CPU).numpy(force=True)
        if (device := options.get("device")) is not None and name != "_parse_to":
            if name == "as_tensor" and isinstance(arguments[0], Tensor):
                return to(arguments[0], device, options.get("dtype"))
            gpu = index_of(device)
            options["device"] = device if gpu is None else CPU
            return tagged(function(*arguments, **options), gpu)
        tensors = [
            t for t in tree_leaves((arguments, options)) if isinstance(t, Tensor)
        ]
        if len(tensors) > 1 and name not in MIXING:
            # A CPU tensor without axes counts as a number.
            places = {gpu_of(t) for t in tensors if t.dim() or gpu_of(t) is not None}
            if len(places) > 1:
                raise RuntimeError(f"{name} expected all tensors on the same device.")
        return function(*arguments, **options)


class Tags(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        given = tree_leaves((arguments, options))
        known = {id(storage) for storage in map(storage_of, given)}
        gpu = next((g for g in map(gpu_of, given) if g is not None), None)
        result = function(*arguments, **options or {})
        for value in tree_leaves(result) if gpu is not None else ():
            if id(storage_of(value)) not in known:
                tagged(value, gpu)
        return result


def as_nccl_does(collective):
    def checked(tensor, *arguments, group=None, **options):
        if group is None and "nccl" in backends and gpu_of(tensor) is None:
            raise RuntimeError("NCCL takes no tensor on the CPU.")
        return collective(tensor, *arguments, group=group, **options)

    return checked


backends = []


def fake_processes():
    join = dist.init_process_group

    def join_by_gloo(backend=None, *arguments, **options):
        backends.append(backend)
        join("gloo", *arguments, **options)

    dist.init_process_group = join_by_gloo
    dist.all_reduce, dist.broadcast = map(
        as_nccl_does, (dist.all_reduce, dist.broadcast)
    )


def fake_files():
    def location(storage):
        return (
            f"cuda:{storage.gpu}" if getattr(storage, "gpu", None) is not None else None
        )

    def restore(storage, location):
        if location.startswith("cuda"):
            storage.gpu = index_of(location)
            return storage
        return None

    torch.serialization.register_package(0, location, restore)


def fake_loaders():
    """Pinning takes a thread that talks to the driver."""
    build = torch.utils.data.DataLoader.__init__

    def without_pinning(self, *arguments, **options):
        build(self, *arguments, **options | {"pin_memory": False})

    torch.utils.data.DataLoader.__init__ = without_pinning


def fake_data_parallel():
    """For one device, where torch's own neither splits the batch nor copies the model."""

    def build(self, module, device_ids):
        torch.nn.Module.__init__(self)
        (gpu,) = self.device_ids = device_ids
        self.module, self.src_device_obj = module, torch.device("cuda", gpu)

    torch.nn.DataParallel.__init__ = build
    torch.nn.DataParallel.scatter = lambda _, inputs, options, __: ([inputs], [options])


def gradients_beside_the_buckets():
    """DDP makes its buckets in C++, where they get no tag."""
    kind = torch.nn.parallel.DistributedDataParallel
    build = kind.__init__

    def without_views(self, *arguments, **options):
        build(self, *arguments, **options | {"gradient_as_bucket_view": False})

    kind.__init__ = without_views


def install():
    gradients_beside_the_buckets()
    count = int(os.getenv("GPUS", "2"))
    answers = {"is_available": True, "is_initialized": True, "is_bf16_supported": True}
    answers |= {"device_count": count, "max_memory_allocated": 2**20}
    answers |= dict.fromkeys(
        ("manual_seed", "manual_seed_all", "empty_cache", "synchronize")
    )
    for name, answer in (answers | {"is_current_stream_capturing": False}).items():
        setattr(torch.cuda, name, lambda *_, answer=answer, **__: answer)
    torch.cuda.set_device = lambda device: current.insert(0, index_of(device))
    torch.cuda.current_device = lambda: current[0]
    torch.cuda.get_device_properties = lambda _: SimpleNamespace(total_memory=2**30)
    torch.optim.Optimizer._accelerator_graph_capture_health_check = lambda _: None
    fake_processes()
    fake_files()
    fake_loaders()
    fake_data_parallel()
    Tags().__enter__()
    Placement().__enter__()
