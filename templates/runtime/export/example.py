"""One real call of the model, against which each exported file is checked."""

import itertools
import sys
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from parts.base.devices import to_device
from runtime.core.names import State
from runtime.core.world import world
from runtime.slots import has, spec


def first_batch(dataset: Any) -> Any:
    """Three samples: for fewer than two, a tracer would fix the batch size."""
    samples = list(itertools.islice(filter(lambda s: s is not None, dataset), 3))
    if not samples:
        sys.exit("There is no sample to check an export on.")
    return to_device(spec.export_collate((samples * 3)[:3]), world.device)


def named_tensors(value: Any, name: str = "") -> dict[str, Tensor]:
    """Those in any nesting of lists and mappings."""
    if isinstance(value, Tensor):
        return {name or "output": value}
    listed = enumerate(value) if isinstance(value, (list, tuple)) else ()
    entries = value.items() if isinstance(value, Mapping) else listed
    found = [named_tensors(v, f"{name}_{k}" if name else str(k)) for k, v in entries]
    return {name: tensor for part in found for name, tensor in part.items()}


class Example(nn.Module):
    """The model as `predict` calls it: tensors in, and a tensor or a dict of them out."""

    def __init__(
        self, model: nn.Module, predict: Callable[..., Any], batch: Any
    ) -> None:
        super().__init__()
        self.model, self.predict, self.batch = model.eval(), predict, batch
        if has.exports_graphs:
            calls: list[Any] = []
            hook = model.register_forward_pre_hook(
                lambda _, *call: calls.append(call), with_kwargs=True
            )
        try:
            self.expected = self.predictions_of(model)
        except (TypeError, NotImplementedError) as error:
            remedy = "`select` or `eval.predict` says how to call it"
            sys.exit(f"An export is checked on the model's outputs; {remedy}. {error}")
        if has.exports_graphs:
            hook.remove()
            call: Any = calls[0] if calls else ((), {})
            self.arguments, self.keywords = call
            given = dict(enumerate(self.arguments)) | self.keywords
            self.inputs = {k: v for k, v in given.items() if isinstance(v, Tensor)}

    def predictions_of(self, model: nn.Module) -> State:
        with torch.no_grad():
            return named_tensors(self.predict(model.eval(), self.batch)[0])

    if has.exports_graphs:

        def forward(self, *tensors: Tensor) -> Any:
            given = dict(zip(self.inputs, tensors, strict=True))
            arguments = [given.get(i, value) for i, value in enumerate(self.arguments)]
            keywords = {
                key: given.get(key, value) for key, value in self.keywords.items()
            }
            output = self.model(*arguments, **keywords)
            if has.selects_output:
                output = output[spec.output_key]
            if has.detects_by_adapter:
                output = {key: output[key] for key in ("logits", "pred_boxes")}
            return output if isinstance(output, Tensor) else named_tensors(output)


def largest_gap(found: State, expected: State) -> float:
    """Between two sets of outputs, as a share of each output's greatest value."""
    shapes = [{k: list(v.shape) for k, v in each.items()} for each in (found, expected)]
    if shapes[0] != shapes[1] or not expected:
        raise ValueError(f"the export gives {shapes[0]}, and the model {shapes[1]}")
    gaps = [0.0]
    for name in (name for name in expected if expected[name].numel()):
        own, true = found[name].double().cpu(), expected[name].double().cpu()
        gap = torch.where(own == true, 0, own - true).abs().max()
        gaps.append(float(gap / true.nan_to_num(0, 0, 0).abs().max().clamp(min=1e-6)))
        if not gaps[-1] <= 1e-3:
            raise ValueError(
                f"its `{name}` is off by {float(gap):.3g} from the model's"
            )
    return max(gaps)
