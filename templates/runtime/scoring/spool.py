"""Writing a test's predictions, in memory that does not grow with them."""

import heapq
import itertools
import json
import pickle
import sys
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from typing import Any

from runtime.core.names import log
from runtime.core.world import on_main, world
from runtime.slots import args, has, spec
from runtime.storage.files import write_file


class Spool:
    """Predictions wait on the disk, and an error with them waits for the metrics."""

    batches, error = 0, ""

    @contextmanager
    def batch(self) -> Iterator[dict[int, Any]]:
        path = args.work_dir / f".predictions{world.rank}.tmp"
        try:
            yield (records := dict[int, Any]())  # by index
            if has.may_drop_records:
                if not spec.keeps_predictions:
                    return
            with path.open("ab" if self.batches else "wb") as file:
                pickle.dump(records, file)
            self.batches += 1
        except Exception as error:
            if has.draws_in_training:
                if not args.test:
                    raise
            if not self.error:
                log.exception("Cannot keep a prediction:")
                self.error = repr(error)

    def read(self, rank: int, batches: int) -> Generator[Any, None, None]:
        with (path := args.work_dir / f".predictions{rank}.tmp").open("a+b") as file:
            file.seek(0)
            for _ in range(batches):
                yield from pickle.load(file).items()
        path.unlink()

    def write(self, convert: Any = iter) -> None:
        """`convert` gets the records in order. It must be lazy: rank 0 alone reads."""
        (args.work_dir / "predictions.json").unlink(missing_ok=True)
        if has.optional_predictions:
            if not spec.keeps_predictions:
                return
        if has.distributed:
            counts, errors = zip(*world.gather((self.batches, self.error)))
            self.error = max(errors)
            pairs = heapq.merge(*map(self.read, range(world.size), counts))
        else:
            pairs = self.read(0, self.batches)
        if self.error:
            sys.exit(f"The metrics are written, but no predictions: {self.error}")
        texts = (json.dumps(e, default=float) for e in convert(r for _, r in pairs))
        entries = (f"{', ' * bool(n)}{text}".encode() for n, text in enumerate(texts))
        parts = itertools.chain([b"["], entries, [b"]\n"])
        on_main(lambda: write_file("predictions.json", lambda f: f.writelines(parts)))


spool = Spool()
