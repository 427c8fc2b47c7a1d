"""Loss scaling for fp16."""

from typing import Any

import torch
from torch import Tensor
from torch.amp import GradScaler

from runtime.aliases import State
from runtime.errors import log
from runtime.world import world


class LossScaler(GradScaler):
    """A GradScaler that counts the updates it skips, without waiting for the device."""

    def __init__(self, fixed: float | None = None, **options: Any) -> None:
        if fixed:
            options["init_scale"] = fixed
        super().__init__(world.device.type, **options)
        self.fixed = fixed and float(fixed)
        self.one = torch.ones((), device=world.device)
        self.skipped = torch.zeros((), dtype=torch.long, device=world.device)

    def update(self, new_scale: float | Tensor | None = None) -> None:
        if not self._per_optimizer_states:  # No optimizer had its turn.
            return
        before = self.scale(self.one)
        super().update(new_scale)
        self.skipped += self.scale(self.one) < before  # Only an overflow lowers it.
        if self.fixed:
            super().update(self.fixed)

    def save(self) -> State:
        return {"scaler": self.state_dict() | {"skipped": int(self.skipped)}}

    def restore(self, checkpoint: State) -> None:
        saved = checkpoint.get("scaler")
        if not saved:
            log.warning(
                "The checkpoint was not trained in fp16: the scale starts anew."
            )
            return
        self.skipped += saved.get("skipped", 0)
        learnt = {key: saved[key] for key in ("scale", "_growth_tracker")}
        learnt["scale"] = self.fixed or learnt["scale"]
        self.load_state_dict(self.state_dict() | learnt)
