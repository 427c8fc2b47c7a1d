"""Loss scaling for fp16"""

from typing import Any

import torch
from torch import Tensor
from torch.amp import GradScaler

from runtime.core.names import State
from runtime.core.world import world


class LossScaler(GradScaler):
    """A GradScaler that counts the updates it skips, without waiting for the device."""

    def __init__(
        self, init_scale: float = 2**16, is_fixed: bool = False, **options: Any
    ) -> None:
        super().__init__(world.device.type, float(init_scale), **options)
        self.fixed_scale = float(init_scale) if is_fixed else None
        self.one = torch.ones((), device=world.device)
        self.skipped = torch.zeros((), dtype=torch.long, device=world.device)

    def update(self, new_scale: float | Tensor | None = None) -> None:
        if not self._per_optimizer_states:  # No optimizer had its turn.
            return
        before = self.scale(self.one)
        super().update(new_scale)
        self.skipped += self.scale(self.one) < before  # Only an overflow lowers it.
        if self.fixed_scale:
            super().update(self.fixed_scale)

    def state_dict(self) -> State:
        return super().state_dict() | {"skipped": int(self.skipped)}

    def load_state_dict(self, state_dict: State) -> None:
        """Only what it has learnt. Its settings stay this script's."""
        self.skipped.fill_(state_dict.get("skipped", 0))
        own = super().state_dict()
        own["_growth_tracker"] = state_dict["_growth_tracker"]
        own["scale"] = self.fixed_scale or state_dict["scale"]
        super().load_state_dict(own)
