"""Reading an iterable dataset, and finding a place in it again."""

import copy
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

from torch.utils.data import get_worker_info

from runtime.core.names import State
from runtime.core.randomness import reseed
from runtime.data.fingerprints import fingerprint
from runtime.data.loading import reseed_dataset
from runtime.slots import args, has, spec

END_OF_PASS = object()
NOT_REPEATED = "data.train gave other samples when read again: the resume is not exact."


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

    def __init__(self, dataset: Any, batch: int) -> None:
        # A worker that is spawned knows neither the flags nor the world.
        self.dataset, self.batch, self.collate = dataset, batch, spec.collate
        self.seed: Any = args.seed
        if has.reseeds:
            self.reseed = spec.reseed
        self.samples: Iterator[Any] | None = None
        self.length = 0  # of the latest whole pass

    def state(self) -> Any:
        has_state = hasattr(self.dataset, "state_dict")
        return copy.deepcopy(self.dataset.state_dict()) if has_state else None

    def open_pass(self, state: Any = None) -> Any:
        reseed(self.seed, "pass", self.at["passes"])
        if has.reseeds:
            reseed_dataset(self.reseed, self.dataset, self.seed, -1 - self.at["passes"])
        if hasattr(self.dataset, "set_epoch"):
            self.dataset.set_epoch(self.at["passes"])
        if state is not None:
            self.dataset.load_state_dict(copy.deepcopy(state))
        return iter(self.dataset)

    def read(self) -> Any:
        at, number = self.at, self.at["read"] - self.at["pass_start"]
        if self.samples is None:
            self.samples = self.open_pass()
        if has.splits_itself:
            if number % self.batch == 0:
                reseed(self.seed, at["passes"], number)
                if has.reseeds:
                    position = self.seed, at["passes"], number
                    reseed_dataset(self.reseed, self.dataset, *position)
        else:
            reseed(self.seed, "stream", at["read"])
            if has.reseeds:
                reseed_dataset(self.reseed, self.dataset, self.seed, at["read"])
        try:
            sample = next(self.samples, END_OF_PASS)
        except Exception as error:
            source = f"sample {number} of data.train"
            raise RuntimeError(f"Cannot load {source}: {error!r}") from error
        if sample is END_OF_PASS:
            self.samples, self.length = None, number
            at.update(passes=at["passes"] + 1, pass_start=at["read"])
        else:
            at["read"] += 1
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
        passes, read, last = place.get("until", [place["passes"], place["read"], 0])
        if state is None:
            self.at["read"] = self.at["pass_start"]
        self.samples, batch = self.open_pass(state), deque[Any](maxlen=last)
        while (self.at["passes"], self.at["read"]) < (passes, read):
            if (sample := self.read()) is not END_OF_PASS:
                batch.append(sample)
            if self.at["read"] > read:
                break
        return bool(self.place_after(list(batch))["check"] == place.get("check", []))

    def go_to(self, place: State) -> bool:
        original, untouched = self.dataset, self.state()
        if untouched is not None and "until" in place:
            self.dataset = private_copy(original)
        if place["state"] is not None:
            # A state may lack a shuffle buffer, or fail to load in a worker.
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
