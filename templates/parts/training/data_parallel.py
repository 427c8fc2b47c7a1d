"""`dist: dp`: one process over several devices."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from parts.base.devices import to_device


def batch_length(value: Any) -> int:
    if isinstance(value, list) or (isinstance(value, Tensor) and value.dim() > 0):
        return len(value)
    if not isinstance(value, (Mapping, tuple)):
        return 0
    fields = value.values() if isinstance(value, Mapping) else value
    return max(map(batch_length, fields), default=0)


def slice_batch(value: Any, part: slice) -> Any:
    """Lists and tensors hold one entry per sample; tuples and mappings hold fields."""
    if isinstance(value, Mapping):
        return {key: slice_batch(field, part) for key, field in value.items()}
    if isinstance(value, tuple):
        fields = [slice_batch(field, part) for field in value]
        return getattr(value, "_make", tuple)(fields)
    return value[part] if batch_length(value) else value


def merge_outputs(outputs: Sequence[Any], device: torch.device) -> Any:
    """Join the devices' outputs: scalars are averaged, and batches concatenated."""
    first = outputs[0]
    if isinstance(first, Tensor):
        tensors = [output.to(device) for output in outputs]
        return torch.cat(tensors) if first.dim() else sum(tensors) / len(tensors)
    if isinstance(first, Mapping):
        merged = {
            key: merge_outputs([o[key] for o in outputs], device) for key in first
        }
        if "num_samples" in first:
            merged["num_samples"] *= len(outputs)
        return merged
    if isinstance(first, (list, tuple)):
        joined = [merge_outputs(each, device) for each in zip(*outputs, strict=True)]
        return getattr(first, "_make", type(first))(joined)
    return sum(outputs) / len(outputs) if isinstance(first, (int, float)) else first


class MeanParallel(nn.DataParallel):  # type: ignore[type-arg]
    """A DataParallel whose devices may return losses."""

    def gather(self, outputs: Any, output_device: Any) -> Any:
        return merge_outputs(outputs, torch.device(output_device))


def autocast_in_bfloat16() -> None:
    torch.set_autocast_dtype("cuda", torch.bfloat16)


class InBfloat16(nn.Module):
    """DataParallel runs each replica in a new thread, where autocast would use fp16."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, *arguments: Any, **options: Any) -> Any:
        autocast_in_bfloat16()
        return self.model(*arguments, **options)


class ListParallel(MeanParallel):
    """Also splits lists by sample, where DataParallel would cut each member up."""

    def scatter(self, inputs: Any, kwargs: Any, device_ids: Any) -> Any:
        if inputs and callable(inputs[0]):
            # The function gets the whole batch, and a list of that holds its fields.
            inputs = tuple(tuple(i) if isinstance(i, list) else i for i in inputs)
        length = batch_length((inputs, kwargs))
        share = math.ceil(length / len(device_ids))
        parts = []
        for start, device in zip(range(0, length, share), device_ids, strict=False):
            part = slice_batch((inputs, kwargs), slice(start, start + share))
            parts.append(to_device(part, torch.device(device)))
        return tuple(zip(*parts, strict=True))
