"""One real call of the model, against which each exported file is checked."""

import copy
import itertools
import sys
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from parts.base.devices import to_device
from runtime.core.names import State
from runtime.core.world import world


def first_batch(dataset: Any, collate: Callable[[Any], Any]) -> Any:
    """Three samples: for fewer than two, a tracer would fix the batch size."""
    present = (sample for sample in dataset if sample is not None)
    samples = list(itertools.islice(present, 3))
    if not samples:
        sys.exit("There is no sample to check an export on.")
    three = list(itertools.islice(itertools.cycle(samples), 3))
    return to_device(collate(three), world.device)


def named_tensors(value: Any, name: str = "") -> dict[str, Tensor]:
    """Those in any nesting of lists and mappings."""
    if isinstance(value, Tensor):
        return {name or "output": value}
    if isinstance(value, (list, tuple)):
        value = dict(enumerate(value))
    found: dict[str, Tensor] = {}
    if isinstance(value, Mapping):
        for key, item in value.items():
            found |= named_tensors(item, f"{name}_{key}" if name else str(key))
    return found


class Example(nn.Module):
    """The model as `predict` calls it: tensors in, and a tensor or a dict of them out."""

    def __init__(
        self,
        model: nn.Module,
        predict: Callable[..., Any],
        batch: Any,
        rebuild: Callable[[], Any],
        select: Callable[[Any], Any] = lambda output: output,
    ) -> None:
        """`rebuild` builds the model again, and `select` picks what a graph gives."""
        super().__init__()
        self.model = model.eval()
        self.predict = predict
        self.batch = batch
        self.rebuild = rebuild
        self.select = select
        try:
            self.expected = self.predictions_of(model)
        except (TypeError, NotImplementedError) as error:
            remedy = "`select` or `eval.predict` says how to call it"
            sys.exit(f"An export is checked on the model's outputs; {remedy}. {error}")

    def predictions_of(self, model: nn.Module) -> State:
        batch = copy.deepcopy(self.batch)  # A model may change its input in place.
        with torch.no_grad():
            return named_tensors(self.predict(model.eval(), batch)[0])

    def record_call(self) -> None:
        """Find out with which arguments `predict` calls the model."""
        calls: list[Any] = []
        with self.model.register_forward_pre_hook(
            lambda _, *call: calls.append(copy.deepcopy(call)), with_kwargs=True
        ):
            self.predictions_of(self.model)
        self.arguments = calls[0][0] if calls else ()
        self.keywords = calls[0][1] if calls else {}
        given = dict(enumerate(self.arguments)) | self.keywords
        self.inputs = {k: v for k, v in given.items() if isinstance(v, Tensor)}

    def forward(self, *tensors: Tensor) -> Any:
        given = dict(zip(self.inputs, tensors, strict=True))
        arguments = [given.get(i, value) for i, value in enumerate(self.arguments)]
        keywords = {key: given.get(key, value) for key, value in self.keywords.items()}
        output = self.select(self.model(*arguments, **keywords))
        return output if isinstance(output, Tensor) else named_tensors(output)


def largest_gap(found: State, expected: State) -> float:
    """Between two sets of outputs, as a share of each output's greatest value."""
    shapes = [{k: list(v.shape) for k, v in each.items()} for each in (found, expected)]
    if shapes[0] != shapes[1] or not expected:
        raise ValueError(f"the export gives {shapes[0]}, and the model {shapes[1]}")
    gaps = [0.0]
    for name in (name for name in expected if expected[name].numel()):
        own = found[name].double().cpu()
        true = expected[name].double().cpu()
        # A masked score, such as -1e9, must not set the scale for the others.
        sizes = true.nan_to_num(0, 0, 0).abs()
        greatest = float(torch.where(sizes < 1e4, sizes, 0).max())
        differences = torch.where(own == true, 0, own - true).abs()
        gap = float(differences.max())
        gaps.append(float((differences / sizes.clamp(min=max(greatest, 1e-6))).max()))
        if not gaps[-1] <= 1e-3:
            raise ValueError(f"its `{name}` is off by {gap:.3g} from the model's")
    return max(gaps)
