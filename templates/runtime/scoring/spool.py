"""Writing a test's predictions, in memory that does not grow with them."""

import heapq
import json
import pickle
import sys
from collections.abc import Callable, Generator, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any

from runtime.core.names import log
from runtime.core.world import on_main, world
from runtime.folder.files import write_file


class Spool:
    """Predictions wait on the disk, and an error with them waits for the metrics."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.batches = 0
        self.error = ""

    def file_of(self, rank: int) -> Path:
        return self.folder / f".predictions{rank}.tmp"

    @contextmanager
    def batch(self) -> Iterator[dict[int, Any]]:
        """The block fills in a record for each index."""
        records: dict[int, Any] = {}
        try:
            yield records
            with self.file_of(world.rank).open("ab" if self.batches else "wb") as file:
                pickle.dump(records, file)
            self.batches += 1
        except Exception as error:
            if not self.error:
                log.exception("Cannot keep a prediction:")
                self.error = repr(error)

    def read(self, rank: int, batches: int) -> Generator[Any, None, None]:
        if batches:
            with self.file_of(rank).open("rb") as file:
                for _ in range(batches):
                    yield from pickle.load(file).items()

    def write(self, convert: Callable[[Any], Any] = iter) -> None:
        """`convert` turns the records, in the dataset's order, into the file's entries."""
        counts, errors = zip(*world.gather((self.batches, self.error)), strict=True)

        def write_entries(file: Any) -> None:
            pairs = heapq.merge(*map(self.read, range(world.size), counts))
            separator = ""
            file.write(b"[")
            for entry in convert(record for _, record in pairs):
                file.write(f"{separator}{json.dumps(entry, default=float)}".encode())
                separator = ", "
            file.write(b"]\n")

        try:
            if any(errors):
                sys.exit(f"The metrics are written, but no predictions: {max(errors)}")
            on_main(lambda: write_file(self.folder / "predictions.json", write_entries))
        finally:
            self.file_of(world.rank).unlink(missing_ok=True)


def batch_of(spool: Spool | None) -> AbstractContextManager[dict[int, Any]]:
    """Without a spool, records are made for the sake of their images, and dropped."""
    return spool.batch() if spool else nullcontext({})
