"""From what a model returns to named losses."""

from collections.abc import Mapping
from numbers import Real
from typing import Any

from torch import Tensor

from parts.base.warning import warn_once


def scalars(values: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name: value
        for name, value in values.items()
        if isinstance(value, Real) or (isinstance(value, Tensor) and value.numel() == 1)
    }


def call_with_batch(model: Any, batch: Any) -> Any:
    if isinstance(batch, Mapping):
        return model(**batch)
    return model(*batch) if isinstance(batch, (list, tuple)) else model(batch)


def reduced_term(value: Any) -> Any:
    if isinstance(value, (list, tuple)):
        return sum(reduced_term(member) for member in value)
    return value.mean() if isinstance(value, Tensor) else value


def unnested(outputs: Mapping[str, Any]) -> dict[str, Any]:
    """With the entries of a mapping such as `loss_dict` in its place."""
    values: dict[str, Any] = {}
    for name, value in outputs.items():
        is_nested = "loss" in name and isinstance(value, Mapping)
        values |= dict(value) if is_nested else {name: value}
    return values | {name: outputs[name] for name in values if name in outputs}


def sum_losses(outputs: Any) -> dict[str, Any]:
    """The scalars in `outputs`. Unless it has a `loss`, that is the sum of its terms."""
    if isinstance(outputs, Tensor):
        return {"loss": outputs.mean()}
    values = unnested(outputs) if isinstance(outputs, Mapping) else {}
    terms = {
        name: reduced_term(value) for name, value in values.items() if "loss" in name
    }
    if not terms:
        found = list(values) or type(outputs).__name__
        raise ValueError(f"Expected a value with `loss` in its name, but got {found}.")
    if "loss" not in terms:
        terms["loss"] = sum(terms.values())
        for name in values:
            if "loss" in name.lower() and name not in terms:
                warn_once(
                    f"`{name}` is not in the total: that takes a lower-case `loss`."
                )
    return scalars(values) | terms


def step_losses(outputs: Any) -> dict[str, Any]:
    """The scalars of mmcv's step result: `loss`, `log_vars` and `num_samples`."""
    if not isinstance(outputs, Mapping) or "log_vars" not in outputs:
        return sum_losses(outputs)
    return scalars(outputs["log_vars"]) | scalars(outputs)


def with_outputs(losses: dict[str, Any], outputs: Any) -> dict[str, Any]:
    """The losses together with all else that the step returned, for hooks to see."""
    return {**outputs, **losses} if isinstance(outputs, Mapping) else losses


def add_turn(losses: dict[str, Any], name: str, turn: dict[str, Any]) -> None:
    """File one optimizer's loss as `loss_<name>`, and add it to the total."""
    loss = turn.pop("loss").detach()
    for key, value in turn.items():
        is_taken = key in losses and key != "num_samples"
        losses[f"{name}_{key}" if is_taken else key] = value
    losses[f"loss_{name}"] = loss
    losses["loss"] = losses.get("loss", 0) + loss
