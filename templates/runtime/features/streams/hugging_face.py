"""What the state of a Hugging Face stream leaves out, and what it keeps for too long."""

import sys
from typing import Any

from runtime.core.world import world


def hub_streams(dataset: Any) -> list[Any]:
    """The dataset itself, or those that it wraps."""
    parts = [dataset, *getattr(dataset, "__dict__", {}).values()]
    return [part for part in parts if "_ex_iterable" in getattr(part, "__dict__", {})]


def shuffle_buffers(dataset: Any) -> list[Any]:
    """A state has none of the samples that wait in these."""
    pending = [stream._ex_iterable for stream in hub_streams(dataset)]
    found = []
    while pending:
        stage = pending.pop()
        if "BufferShuffled" in type(stage).__name__:
            found.append(stage)
        pending += getattr(stage, "ex_iterables", [])
        if hasattr(stage, "ex_iterable"):
            pending.append(stage.ex_iterable)
    return found


def forget_loaded_state(dataset: Any) -> None:
    """Or each later pass would start where the run has resumed."""
    for stream in hub_streams(dataset):
        stream._starting_state_dict = None


def require_one_shuffle(dataset: Any) -> None:
    """Shards are shuffled before they are dealt out, so all ranks need the same order."""
    states = [each.generator.bit_generator.state for each in shuffle_buffers(dataset)]
    is_dealt_out = any(stream._distributed for stream in hub_streams(dataset))
    if len(set(world.gather(str(states)))) > 1 and is_dealt_out:
        sys.exit(
            "The ranks would read the same shards. Give `shuffle` one `seed` on all."
        )
