"""Reading an iterable dataset, and finding a place in it again."""

import copy
import sys
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

from torch.utils.data import IterableDataset, get_worker_info

from runtime.core.names import State
from runtime.core.randomness import reseed
from runtime.core.world import world
from runtime.data.reading import Reader
from runtime.features.streams.fingerprints import fingerprint
from runtime.features.streams.hugging_face import forget_loaded_state, shuffle_buffers

ENDLESS = sys.maxsize  # the length of an epoch, in a run that counts none
END_OF_PASS = object()
NOT_REPEATED = "data.train gave other samples when read again: the resume is not exact."


def epoch_length(dataset: Any, has_epochs: bool, is_split: bool = False) -> int:
    """`is_split` says that a stream's length is that of this rank's part."""
    if not isinstance(dataset, IterableDataset):
        return len(dataset)
    if not has_epochs:
        return ENDLESS
    if not hasattr(dataset, "__len__"):
        sys.exit("data.train is a stream without a length, so count in `iters`.")
    return sum(world.gather(len(dataset))) if is_split else len(dataset)


def start_of_pass(passes: int) -> State:
    return {"read": 0, "passes": passes, "pass_start": 0, "state": None}


def private_copy(dataset: Any) -> Any:
    """Hugging Face's streams share their epoch among workers, and keep a loaded state."""
    with suppress(Exception):
        return copy.deepcopy(dataset) if get_worker_info() else dataset
    return dataset


class Cursor:
    """Reads an iterable dataset pass after pass. It goes into a worker, if there is one.

    A place is a mark before the latest batch, with the dataset's state there, and the
    way `until` that batch's end. So a resume can check the state on that batch.
    """

    at: State
    mark: State

    def __init__(self, reader: Reader, batch: int, seed: Any) -> None:
        self.dataset = reader.dataset
        self.collate = reader.collate
        self.seed_dataset = reader.seed_dataset
        self.batch = batch
        self.seed = seed
        self.samples: Iterator[Any] | None = None
        self.length = 0  # of the latest whole pass

    def seed_own_generators(self, *position: int) -> None:
        if self.seed_dataset:
            self.seed_dataset(self.dataset, self.seed, *position)

    def seed_sample(self, number: int) -> None:
        """`number` counts within the pass."""
        reseed(self.seed, "stream", self.at["read"])
        self.seed_own_generators(self.at["read"])

    def state(self) -> Any:
        has_state = hasattr(self.dataset, "state_dict")
        return copy.deepcopy(self.dataset.state_dict()) if has_state else None

    def open_pass(self, state: Any = None) -> Any:
        forget_loaded_state(self.dataset)
        reseed(self.seed, "pass", self.at["passes"])
        self.seed_own_generators(-1 - self.at["passes"])
        if hasattr(self.dataset, "set_epoch"):
            self.dataset.set_epoch(self.at["passes"])
        if state is not None:
            self.dataset.load_state_dict(copy.deepcopy(state))
        return iter(self.dataset)

    def read(self) -> Any:
        number = self.at["read"] - self.at["pass_start"]
        if self.samples is None:
            self.samples = self.open_pass()
        self.seed_sample(number)
        try:
            sample = next(self.samples, END_OF_PASS)
        except Exception as error:
            source = f"sample {number} of data.train"
            raise RuntimeError(f"Cannot load {source}: {error!r}") from error
        if sample is END_OF_PASS:
            self.samples = None
            self.length = number
            self.at["passes"] += 1
            self.at["pass_start"] = self.at["read"]
        else:
            self.at["read"] += 1
        return sample

    def place_after(self, batch: Sequence[Any]) -> State:
        until = [self.at["passes"], self.at["read"], len(batch)]
        place = self.mark | {"until": until, "check": fingerprint(batch)}
        if batch and self.samples is not None:  # A state at a pass's end is ambiguous.
            self.mark = self.at | {"state": self.state()}
        return place

    def replay(self, place: State, state: Any) -> bool:
        """From `state`, or else from the start of the pass. True if the batch recurs."""
        self.at = {key: place[key] for key in ("read", "passes", "pass_start")}
        self.mark = self.at | {"state": place["state"]}
        passes, read, size = place.get("until", [place["passes"], place["read"], 0])
        if state is None:
            self.at["read"] = self.at["pass_start"]
        self.samples = self.open_pass(state)
        batch = deque[Any](maxlen=size)
        while (self.at["passes"], self.at["read"]) < (passes, read):
            sample = self.read()
            if sample is not END_OF_PASS:
                batch.append(sample)
            if self.at["read"] > read:
                break
        return bool(self.place_after(list(batch))["check"] == place.get("check", []))

    def go_to(self, place: State) -> bool:
        """Tells whether the dataset has given the same samples as before."""
        original = self.dataset
        untouched = self.state()
        if untouched is not None and "until" in place:
            self.dataset = private_copy(original)
        if place["state"] is not None and not shuffle_buffers(original):
            # Another library's state may lack a buffer too, or fail to load in a worker.
            with suppress(Exception):
                if self.replay(place, place["state"]):
                    return True
            self.dataset = private_copy(original)
            if self.dataset is original:
                original.load_state_dict(untouched)
        elif untouched is None and not hasattr(original, "set_epoch"):
            for _ in range(place["passes"]):
                next(iter(original), None)  # It may count its passes to shuffle.
        return self.replay(place, None)
