"""Loss scaling for fp16."""

import sys
from typing import Any

import torch
from torch import Tensor
from torch.amp import GradScaler

from runtime.core.names import State, log
from runtime.core.world import world
from runtime.slots import has, spec


class LossScaler(GradScaler):
    """A GradScaler that counts the updates it skips, without waiting for the device."""

    def __init__(self, init_scale: float = 2**16, **options: Any) -> None:
        if has.scales_anywhere:
            super().__init__(world.device.type, float(init_scale), **options)
        else:
            if world.device.type != "cuda":
                sys.exit('`fp16` without a GPU needs `torch: "2.3"` or later.')
            super().__init__(init_scale=float(init_scale), **options)
        self.one = torch.ones((), device=world.device)
        self.skipped = torch.zeros((), dtype=torch.long, device=world.device)

    def update(self, new_scale: float | Tensor | None = None) -> None:
        if has.takes_turns:
            if not self._per_optimizer_states:  # No optimizer had its turn.
                return
        before = self.scale(self.one)
        super().update(new_scale)
        self.skipped += self.scale(self.one) < before  # Only an overflow lowers it.
        if has.fixed_scale:
            super().update(float(spec.loss_scale))

    def restore(self, saved: State | None) -> None:
        if not saved:
            return log.warning(
                "The checkpoint was not trained in fp16: the scale starts anew."
            )
        self.skipped += saved.get("skipped", 0)
        if has.fixed_scale:
            learnt = {"_growth_tracker": saved["_growth_tracker"]}
        else:
            learnt = {key: saved[key] for key in ("scale", "_growth_tracker")}
        self.load_state_dict(self.state_dict() | learnt)
