"""Weights from a file that need not be a checkpoint of this run."""

from collections.abc import Sequence

from torch import Tensor, nn

from runtime.aliases import State
from runtime.errors import Refusal, log
from runtime.parameters import matches


def bare_weights(model: nn.Module, checkpoint: State) -> State:
    """The weights in `checkpoint`, without the prefixes of DDP and torch.compile."""
    own, weights = model.state_dict(), {}
    found = checkpoint.get("state_dict", checkpoint.get("model"))
    for name, value in (found if isinstance(found, dict) else checkpoint).items():
        while name not in own and name.startswith(("module.", "_orig_mod.")):
            name = name.partition(".")[2]
        weights[name] = value
    return weights


def without(weights: State, patterns: Sequence[str]) -> State:
    return {k: v for k, v in weights.items() if not matches(k, *patterns)}


def load_weights(
    model: nn.Module, checkpoint: State, path: str, strict: bool = False
) -> None:
    own, weights = model.state_dict(), bare_weights(model, checkpoint)
    if own and not own.keys() & weights.keys():
        first = list(weights)[:3]
        raise Refusal(f"No weight in {path} fits the model; it starts with {first}.")
    misfits = "".join(
        f"\n  {k}: {list(v.shape)} in the file, {list(own[k].shape)} in the model"
        for k, v in weights.items()
        if isinstance(own.get(k), Tensor) and v.shape != own[k].shape
    )
    if misfits:
        remedy = "" if strict else "; `load_from.skip` leaves weights out"
        raise Refusal(f"Shapes differ in {path}{remedy}:{misfits}")
    missing, unexpected = model.load_state_dict(weights, strict=False)
    if missing and strict:
        raise Refusal(f"{path} lacks the weights {missing}.")
    report = log.warning if missing or unexpected else log.info
    report(f"Loaded {path}. Missing keys: {missing}. Unexpected keys: {unexpected}.")
