"""A model's weights: in checkpoints, and from other files."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from runtime.devices import to_cpu
from runtime.errors import Refusal, RunError, log
from runtime.parameters import matches
from runtime.progress import State
from runtime.world import gather_on_main, world


def saved_buffers(model: nn.Module) -> dict[str, Tensor]:
    state = model.state_dict()
    return {name: buffer for name, buffer in model.named_buffers() if name in state}


@dataclass
class Weights:
    """The model's state. Each rank also has buffers, such as BatchNorm's, of its own."""

    model: nn.Module

    def save(self) -> State:
        bad = [
            n
            for n, p in self.model.named_parameters()
            if p.requires_grad and not p.isfinite().all()
        ]
        if bad := max(world.gather(bad)):
            raise RunError(f"Not saving: an update has made {bad[0]} non-finite.")
        ranks = gather_on_main(to_cpu(saved_buffers(self.model)))
        differing = [
            {k: v for k, v in own.items() if not torch.equal(v, ranks[0][k])}
            for own in ranks
        ]
        return {"state_dict": self.model.state_dict(), "rank_buffers": differing}

    def restore(self, checkpoint: State) -> None:
        state, ranks = checkpoint["state_dict"], checkpoint.get("rank_buffers") or [{}]
        state.update(ranks[world.rank % len(ranks)])
        try:
            self.model.load_state_dict(state)
        except RuntimeError as error:
            raise Refusal(f"The checkpoint does not fit this model. {error}") from None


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
    return {
        name: value for name, value in weights.items() if not matches(name, *patterns)
    }


def load_weights(
    model: nn.Module, weights: State, path: str, strict: bool = False
) -> None:
    own = model.state_dict()
    if not own.keys() & weights.keys() and own:
        raise Refusal(
            f"No weight in {path} fits the model; it starts with {list(weights)[:3]}."
        )
    misfits = [
        f"\n  {name}: {list(value.shape)} in the file, {list(own[name].shape)} in the model"
        for name, value in weights.items()
        if isinstance(own.get(name), Tensor) and value.shape != own[name].shape
    ]
    if misfits:
        raise Refusal(
            f"Shapes differ in {path}; `load_from.skip` leaves weights out:{''.join(misfits)}"
        )
    missing, unexpected = model.load_state_dict(weights, strict=False)
    if missing and strict:
        raise Refusal(f"{path} lacks the weights {missing}.")
    report = log.warning if missing or unexpected else log.info
    report(f"Loaded {path}. Missing keys: {missing}. Unexpected keys: {unexpected}.")


@dataclass
class LossState:
    """What a loss that is a module keeps, such as running class counts, by rank."""

    loss: Any
    call: str  # A loss that the spec has changed keeps its new values.

    def save(self) -> State:
        own = self.loss.state_dict() if isinstance(self.loss, nn.Module) else {}
        return {"loss": gather_on_main(to_cpu(own))}

    def restore(self, checkpoint: State) -> None:
        ranks = checkpoint.get("loss", [{}])
        own = ranks[world.rank % len(ranks)]
        if own and checkpoint["run"]["settings"]["loss"] == self.call:
            self.loss.load_state_dict(own)
