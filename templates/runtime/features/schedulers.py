"""The state of schedulers"""

from dataclasses import dataclass

from parts.schedules.schedulers import Scheduler
from runtime.core.names import State


@dataclass
class SchedulerStates:
    schedulers: list[Scheduler]

    def is_outdated_by(self, key: str) -> bool:
        """With any new setting, they are stepped from their start to the position."""
        return True

    def state_dict(self) -> list[State]:
        return [
            {
                "steps": each.steps,
                "rates": each.rates,
                "groups": [g | {"params": []} for g in each.optimizer.param_groups],
                "inner": each.inner.state_dict(),
            }
            for each in self.schedulers
        ]

    def load_state_dict(self, states: list[State]) -> None:
        for scheduler, state in zip(self.schedulers, states):
            scheduler.inner.load_state_dict(state["inner"])
            scheduler.steps = state["steps"]
            scheduler.rates = state["rates"]
            for group, values in zip(scheduler.optimizer.param_groups, state["groups"]):
                group.update(values, params=group["params"])
